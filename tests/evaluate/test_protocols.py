import re
import shutil

import pytest

from eov_jax.evaluate.protocols import PROTOCOLS, find_protocol
from eov_jax.evaluate.run import Scoring, evaluate, import_benchmark
from eov_jax.evaluate.scores import format_scores
from tests.label_files import picture, write, write_lines
from tests.parrot import Parrot


def run(name, files, out, **options):
    protocol = find_protocol(name)
    paths = import_benchmark(list(map(str, files)), protocol, out)
    assert import_benchmark(paths, protocol, out) == paths
    return evaluate(Parrot(paths, protocol.tasks), paths, out, scoring=Scoring(protocol), **options)


def rsvg(root):
    picture(root / "JPEGImages/1.jpg")
    sides = "<xmin>10</xmin><ymin>20</ymin><xmax>60</xmax><ymax>50</ymax>"
    thing = (
        f"<object><name>ship</name><bndbox>{sides}</bndbox><description>The %s ship</description></object>"
    )
    objects = "".join(thing % word for word in ("red", "big", "old"))
    write(root / "Annotations/1.xml", f"<annotation><filename>1.jpg</filename>{objects}</annotation>")
    write_lines(root / "train.txt", ["1"])
    write_lines(root / "test.txt", ["0", "2"])
    return [root], {"ground": 2}


def vrsbench(root):
    picture(root / "Images_val/1.png")
    rows = {
        "Cap": ("Describe the image", "A ship lies in a port.", "caption"),
        "referring": ("the ship", "{<10><20><30><50>}", "ref"),
        "vqa": ("What is it?", "ship", "object category"),
    }
    keys = "image_id", "question", "ground_truth", "type"
    files = [
        write(root / f"VRSBench_EVAL_{kind}.json", [dict(zip(keys, ("1.png", *row), strict=True))])
        for kind, row in rows.items()
    ]
    return files, {"caption": 1, "ground": 1, "vqa": 1}


def rsvqa(root):
    picture(root / "Data/1.tif")
    asked = [
        {"id": n, "img_id": 1, "type": kind, "question": f"{kind}?", "answers_ids": [n]}
        for n, kind in enumerate(("presence", "area"))
    ]
    write(root / "USGS_split_test_questions.json", {"questions": asked})
    write(
        root / "USGS_split_test_answers.json",
        {"answers": [{"id": 0, "answer": "no"}, {"id": 1, "answer": "12m2"}]},
    )
    return [root], {"vqa": 2}


def sarlang(root):
    picture(root / "SARimages/1.png")
    return [
        write(
            root / "SARVQA1_test.csv", "Image Name,Application,Question,Answer\n1.png,Counting,How many?,3\n"
        )
    ], {"vqa": 1}


def earthmind(root):
    for sensor in "rgb", "sar":
        picture(root / sensor / "img/1.png")
    row = {"file_name": "1.json", "question": "What is it?", "answer": "a port", "task_type": "scene"}
    choice = write(root / "scene_classification_unmatched.json", [row | {"candidate": ["a farm", "a port"]}])
    return [choice, write(root / "urban_all_unmatched.json", [row])], {"choose": 1, "vqa": 1}


LAYOUTS = {layout.__name__: layout for layout in (rsvg, vrsbench, rsvqa, sarlang, earthmind)}


@pytest.mark.parametrize(
    "protocol", [each for each in PROTOCOLS if each.name != "bigearthnet"], ids=lambda p: p.name
)
def test_a_benchmark_runs_from_its_published_layout(tmp_path, protocol):
    files, counts = LAYOUTS[protocol.format](tmp_path / "published")
    scores = run(protocol.name, files, tmp_path / "out")
    assert {name: entry["count"] for name, entry in scores.items()} == {
        f"{protocol.name}/{task}": count for task, count in counts.items()
    }
    figure = protocol.figures[0]
    assert re.search(rf"{figure.metric} +1.000 +paper {figure.value:.4f}", format_scores(scores))
    assert all(entry.get("grid_p@0.7", 1) == 1 for entry in scores.values())


def test_real_rsvqa_questions(sample_data, tmp_path):
    scores = run("RSVQA-LR", [sample_data / "rsvqa_lr/LR_split_val_questions.json"], tmp_path, limit=1)
    entry = scores["rsvqa-lr/vqa"]
    assert (entry["count"], entry["rsvqa_accuracy"], entry["rsvqa_average"]) == (100, 1, 1)


def test_real_bigearthnet_patches(sample_data, tmp_path):
    root = shutil.copytree(
        sample_data / "bigearthnet_mm", tmp_path / "published", copy_function=shutil.copyfile
    )
    root.chmod(0o755)
    write_lines(root / "test.txt", sorted(patch.name for patch in (root / "BigEarthNet-S2").iterdir())[:3])
    entry = run("bigearthnet", [root], tmp_path / "out")["bigearthnet/classify_multi"]
    assert (entry["count"], entry["f1"], entry["token_recall_paper"]) == (3, 1, 0.7574)
