import pickle
import sys

import pytest
import tensorflow_datasets as tfds

from eov_jax.data.shards import pack
from eov_jax.data.sources import open_source
from eov_jax.errors import EovError
from eov_jax.sensors.scene import open_scene
from tests.label_files import picture

F = tfds.features


def prepare(folder, features, examples, file_format="array_record"):
    """Written by TFDS itself."""
    folder.mkdir()
    identity = tfds.core.DatasetIdentity("ports", tfds.core.Version("1.0.0"), str(folder), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=F.FeaturesDict({"image": F.Image(), **features}))
    writer = tfds.core.SequentialWriter(info, 2, file_format=file_format)
    writer.initialize_splits(["train"])
    image = picture(folder.parent / "a.png").read_bytes()
    writer.add_examples({"train": [{"image": image, **example} for example in examples]})
    writer.close_all()
    return folder


def test_labels_boxes_and_conversations(tmp_path):
    features = {
        "label": F.ClassLabel(names=["farm", "port"]),
        "objects": F.Sequence({"bbox": F.BBoxFeature(), "label": F.ClassLabel(names=["tank", "ship"])}),
        "conversations": F.Sequence({"from": F.Text(), "value": F.Text()}),
    }
    ship = {"bbox": F.BBox(ymin=0.25, xmin=0.125, ymax=0.5, xmax=0.75), "label": "ship"}
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Ships."}]
    examples = [{"label": "farm", "objects": [], "conversations": []}] * 2
    folder = prepare(
        tmp_path / "set", features, [*examples, {"label": "port", "objects": [ship], "conversations": turns}]
    )

    source = pickle.loads(pickle.dumps(open_source(f"{folder}:split=train,sensor=natural")))
    record = source[2]
    assert (record.dataset, record.labels, record.label_choices) == ("ports", ("port",), ("farm", "port"))
    assert [(one.label, one.box) for one in record.objects] == [("ship", (25, 25, 150, 50))]
    assert [(turn.role, turn.content) for turn in record.conversations[0]] == [
        ("user", "What?"),
        ("assistant", "Ships."),
    ]
    assert open_scene(record.media).read()[0].shape == (100, 200, 3)
    assert (len(source.indices(1)), len(source.indices(2)), len(open_source(folder).indices(2))) == (3, 0, 3)
    assert len(open_source(f"{folder}:split=train[:2]")) == 2
    pack(source, tmp_path / "packed")
    assert open_source(tmp_path / "packed")[2] == record
    assert "tensorflow" not in sys.modules
    with pytest.raises(EovError, match="test"):
        open_source(f"{folder}:split=test")


def test_a_set_with_nothing_to_learn_says_which_features_count(tmp_path):
    with pytest.raises(EovError, match=r"only the features \['image', 'note'\]; expected"):
        open_source(prepare(tmp_path / "set", {"note": F.Text()}, [{"note": "x"}]))
