import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pycocotools import mask as coco

from eov_jax.data.records import Record, RunLengths, parse_record, write_records
from eov_jax.data.sources import iter_records, open_source
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media
from tests.label_files import picture, write, write_lines

MEDIA = [{"path": "a.png"}]
USER, ANSWER = {"role": "user", "content": "Is it moored?"}, {"role": "assistant", "content": "No."}
EXAMPLE = {
    "id": "17",
    "dataset": "ssdd",
    "media": [{"path": "images/17.jpg", "sensor": "sar", "size": [416, 323]}],
    "labels": ["harbour"],
    "objects": [{"label": "ship", "box": [10, 20, 58, 41], "polygons": [[10, 22, 55, 20, 58, 41]]}],
    "captions": ["One ship."],
    "conversations": [[USER, ANSWER]],
}


def test_a_record_is_written_as_it_was_read_with_its_version():
    assert json.loads(parse_record(json.dumps(EXAMPLE), "x").to_json()) == {"version": 1, **EXAMPLE}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lables": ["a"]}, "lables: unknown key"),
        ({"objects": [{"label": "a", "box": [50, 5, 10, 10]}]}, "x1 <= x2"),
        ({"objects": [{"label": "a", "box": [0, 0, float("nan"), 1]}]}, "finite"),
        ({"objects": [{"label": "a", "polygons": [[1, 2, 3, 4]]}]}, "3 corners"),
        ({"objects": [{"label": " "}]}, "needs a label"),
        ({"captions": [" "]}, "captions.0: .*blank"),
        ({"conversations": [[USER, ANSWER, USER]]}, "end in an answer"),
        ({"conversations": [[ANSWER]]}, "end in an answer"),
        ({"labels": ["a"], "label_choices": ["b"]}, "label_choices"),
        ({"change_map": {"media": MEDIA[0], "classes": {"1": "a"}}}, "two dates"),
        ({"version": 2, "later": 1}, "upgrade"),
    ],
)
def test_a_bad_record_is_refused_with_its_file_line_and_cause(tmp_path, fields, cause):
    file = write_lines(tmp_path / "set.jsonl", [EXAMPLE, "", {"media": MEDIA, **fields}, EXAMPLE])
    with pytest.raises(EovError, match=f"set.jsonl:3: .*{cause}"):
        open_source(file)
    assert [isinstance(record, Record) for _, record in iter_records(file)] == [True, False, True]


def test_a_last_question_may_be_left_for_prediction(tmp_path):
    rows = [{"media": MEDIA, "conversations": [turns]} for turns in ([USER, ANSWER, USER], [USER, USER])]
    read = iter_records(write_lines(tmp_path / "set.jsonl", rows), unanswered=True)
    assert [isinstance(record, Record) for _, record in read] == [True, False]


def test_bom_crlf_and_blank_lines_change_neither_records_nor_fingerprint(tmp_path):
    lines = [
        json.dumps({"media": MEDIA, "captions": [text]}, ensure_ascii=False) for text in ("é\u2028港", "b")
    ]
    clean = open_source(write_lines(tmp_path / "set.jsonl", lines))
    records = list(clean)
    saved = open_source(write(tmp_path / "set.jsonl", "\ufeff" + "\r\n\r\n  ".join(lines)))
    assert (list(saved), saved.fingerprint) == (records, clean.fingerprint)
    assert [(record.id, record.dataset) for record in saved] == [("0", "set"), ("1", "set")]
    assert saved.describe(1).endswith("set.jsonl:3")
    with pytest.raises(EovError, match="changed since"):
        clean[1]
    assert open_source(write_lines(tmp_path / "set.jsonl", lines[::-1])).fingerprint != clean.fingerprint


def test_stages_follow_the_sensors(tmp_path):
    kinds = [["natural"], ["optical"], [None], ["sar"], ["optical", "optical"]]
    rows = [{"media": [{"path": "a.png", "sensor": sensor} for sensor in kind]} for kind in kinds]
    source = open_source(write_lines(tmp_path / "set.jsonl", [*rows, {"media": [{"path": "a.mp4"}]}]))
    assert (list(source.indices(1)), list(source.indices(2))) == ([0, 1, 2], [1, 2, 3, 4, 5])


def test_threads_and_pickled_copies_read_the_right_records(tmp_path):
    rows = [{"media": MEDIA, "captions": ["x" * (1 + n)]} for n in range(200)]
    source = pickle.loads(pickle.dumps(open_source(write_lines(tmp_path / "set.jsonl", rows))))
    order = np.random.default_rng(0).permutation(200)
    with ThreadPoolExecutor(4) as pool:
        assert [len(record.captions[0]) - 1 for record in pool.map(source.__getitem__, order)] == list(order)


def test_records_move_with_their_images_and_survive_a_linked_folder(tmp_path):
    image = picture(tmp_path / "old/images/a.png")
    (tmp_path / "old/deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "old/deep/er")
    write_records(tmp_path / "link/set.jsonl", [Record(media=(Media(path=str(image)),))])
    assert os.path.samefile(open_source(tmp_path / "link/set.jsonl")[0].media[0].path, image)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert os.path.isfile(open_source(tmp_path / "new/deep/er/set.jsonl")[0].media[0].path)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    file = write(tmp_path / "set.jsonl", "old")
    with pytest.raises(EovError, match="pixels in memory"):
        write_records(file, [Record(media=(Media(path="a.png"),)), Record(media=(Media(content=b"x"),))])
    assert (os.listdir(tmp_path), file.read_text()) == (["set.jsonl"], "old")


def test_run_lengths_from_pycocotools_cover_their_mask_and_cut_ones_do_not():
    rng = np.random.default_rng(0)
    for _ in range(50):
        size = tuple(rng.integers(5, 300, 2).tolist())
        counts = coco.encode(np.asfortranarray(rng.random(size) < rng.random() ** 4, np.uint8))[
            "counts"
        ].decode()
        assert RunLengths(size=size, counts=counts).pixels == size[0] * size[1]
        assert RunLengths(size=size, counts=counts[:-1]).pixels != size[0] * size[1]
