import base64
import io
import json
import re

import numpy as np
from PIL import Image

from tests.label_files import eov_data, picture, write, write_lines


def record(name, **fields):
    return {"media": [{"path": name, "sensor": "sar"}], "labels": ["port"], **fields}


def ship(**geometry):
    return [{"label": "ship", **geometry}]


def checked(*arguments):
    result = eov_data("check", *arguments, "--json")
    return result.exit_code, json.loads(result.stdout)


def test_every_problem_is_found_in_one_pass(tmp_path):
    for name in "abcdef":
        picture(tmp_path / f"{name}.png")
    picture(tmp_path / "copy/a.bmp")
    write(tmp_path / "text.png", "not a picture")
    (tmp_path / "cut.png").write_bytes(picture(tmp_path / "cut.png").read_bytes()[:5000])
    rows = [
        record("a.png", objects=ship(box=[0, 0, 200.5, 100])),
        "{not json",
        record("absent.png"),
        record("text.png"),
        record("cut.png"),
        record("b.png", objects=ship(box=[150, 20, 260, 41])),
        record("c.png", objects=ship(box=[5, 5, 5, 41])),
        record("d.png", objects=ship(rle={"size": [100, 200], "counts": "4353L"})),
        record("e.png", captions=["word " * 5000]),
        record("f.png", labels=[]),
    ]
    train, val = (
        write_lines(tmp_path / "train.jsonl", rows),
        write_lines(tmp_path / "val.jsonl", [record("copy/a.bmp")]),
    )
    status, report = checked(val, tmp_path / "none.jsonl", train)
    lines = {
        kind: [int(line) for line in re.findall(r"train\.jsonl:(\d+)", " ".join(places))]
        for kind, places in report["problems"].items()
    }
    assert status == 1 and lines == {
        "unreadable file": [],
        "malformed record": [2],
        "unreadable media": [3, 4, 5],
        "shape outside the image": [6],
        "shape with no area": [7],
        "malformed mask": [8],
        "overlong example": [9],
        "nothing to ask": [10],
        "same image in training and validation": [1],
    }


def test_sound_records_are_counted_and_measured_by_a_config(tmp_path):
    picture(tmp_path / "a.png"), picture(tmp_path / "b.png")
    rows = [
        record("a.png", objects=ship(box=[1, 2, 30, 40]) * 2),
        record("b.png", captions=["a ship " * 400]),
    ]
    file = write_lines(tmp_path / "set.jsonl", [*rows, record("a.png")])
    status, report = checked(file)
    counts = report["counts"]
    assert status == 0 and len(report["warnings"]["duplicate image"]) == 1
    assert (counts["Records by sensor"], counts["Objects by class"]) == ({"sar": 3}, {"ship": 2})
    assert (counts["Records by task"]["classify"], counts["Records by task"]["detect"]) == (3, 1)
    assert "Problems: 0" in eov_data("check", file).stdout

    (overlong,) = checked(file, "--config", "tiny", "--set", "batch.row_tokens=500")[1]["problems"][
        "overlong example"
    ]
    assert "set.jsonl:2" in overlong
    assert checked(file, "--config", "tiny", "--set", "batch.row_tokens=2000")[0] == 0


def test_show_draws_labels_where_they_lie_and_keeps_text_as_text(tmp_path):
    Image.new("RGB", (800, 400)).save(tmp_path / "a.png")
    rows = [record("a.png", objects=ship(box=[500, 200, 700, 300]), captions=["<script>alert(1)</script>"])]
    eov_data("show", write_lines(tmp_path / "set.jsonl", rows), "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page
    drawn = np.asarray(Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', page)[1])))).max(2)
    assert drawn[250, 698:702].max() > 100 and drawn[:, :450].max() < 30
