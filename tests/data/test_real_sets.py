"""The importers on real files, against the counts that their sets state and against each other."""

import json

import numpy as np
import pytest

from eov_jax.data.facts import extent_of
from eov_jax.data.sources import open_source
from eov_jax.sensors.labels import read_label_map
from eov_jax.sensors.scene import open_scene
from tests.label_files import eov_data, imported

FLOODS = "--images sen1floods11/S2 --sensor multispectral --images sen1floods11/S1 --sensor sar"
MESH = "--images terramesh/S2L2A --bands sentinel2-l2a --images terramesh/S1RTC --bands VV,VH"
SETS = {  # the command, and its records and their objects, captions and conversations
    "folder eurosat_rgb --split train": (1400, 0),
    "folder eurosat_rgb/val": (200, 0),
    "folder eurosat_ms --bands eurosat": (6, 0),
    "bigearthnet bigearthnet_mm": (5, 0),
    "coco nwpu_vhr10/train.json": (281, 1740),
    "coco nwpu_vhr10/val.json": (44, 257),
    "coco ssdd/annotations/train.json": (406, 871),
    "coco ssdd/annotations/val.json": (58, 112),
    "masks ssdd/sea_land/val --classes 0=land,255=sea": (58, 0),
    "voc hit_uav/normal_xml --split train": (269, 2237),
    "voc hit_uav/rotate_xml --split train": (269, 2237),
    "voc hit_uav/rotate_xml/Annotations --split val": (36, 326),
    "dota dota": (2, 600),
    "yolo dota8 --split train": (4, 125),
    "change levir_cd": (9, 0),
    "change dsifn_cd": (8, 0),
    f"masks sen1floods11/Labels {FLOODS} --classes 1=water --unlabelled -1": (1, 0),
    f"masks terramesh/LULC {MESH} --classes 1=one": (4, 0),
    "coco ucm_captions/captions.json": (84, 420),
    "rsvqa rsvqa_lr --split train": (42, 4201),
    "rsvqa rsvqa_lr/LR_split_val_questions.json": (13, 1300),
}


@pytest.fixture
def load(sample_data, tmp_path, monkeypatch):
    monkeypatch.chdir(sample_data)
    return lambda command: imported(tmp_path, *command.split())


@pytest.mark.parametrize("command", SETS)
def test_counts(load, command):
    records = load(command)
    facts = sum(len(record.objects + record.captions + record.conversations) for record in records)
    assert (len(records), facts) == SETS[command]


def test_ssdds_coco_and_yolo_boxes_agree(load):
    offsets, unequal = [], 0
    for one, other in zip(load("coco ssdd/annotations/val.json"), load("yolo ssdd/labels/val"), strict=True):
        assert one.media == other.media
        a, b = (np.reshape([ship.box for ship in r.objects], (-1, 2, 2)).mean(1) for r in (one, other))
        unequal += len(a) != len(b)
        offsets += np.linalg.norm(a[:, None] - b, axis=-1).min(1).tolist()
    assert unequal == 1 and 1 < np.median(offsets) < 2.5


def test_hit_uavs_rotated_boxes_run_along_their_cars(load):
    """Its upright boxes cannot tell the angle's sign, but pixels can: a car's outline is an edge."""
    upright = load("voc hit_uav/normal_xml --split train")
    gaps, wins = [], []
    for record, plain in zip(load("voc hit_uav/rotate_xml --split train"), upright, strict=True):
        for car, twin in zip(record.objects, plain.objects, strict=True):
            gaps.append(np.abs(np.subtract(extent_of(car, (640, 512)), twin.box)).max())
            corners = np.reshape(car.rotated_box, (4, 2))
            if car.label == "Car" and min(abs(corners[1] - corners[0])) > 10:
                edges = np.hypot(*np.gradient(open_scene(record.media).read()[0][..., 0].astype(float)))
                mirrored = corners * (-1, 1) + (2 * corners[:, 0].mean(), 0)
                wins.append(along(corners, edges) > along(mirrored, edges))
    assert np.median(gaps) < 3 and len(wins) > 20 and np.mean(wins) > 0.85


def along(corners, values):
    """The mean just inside an outline."""
    inner = corners.mean(0) + 0.8 * (corners - corners.mean(0))
    x, y = np.linspace(inner, np.roll(inner, 1, 0), 30).reshape(-1, 2).astype(int).T
    return values[y.clip(0, 511), x.clip(0, 639)].mean()


def test_check_finds_ssdds_two_duplicates(load, tmp_path):
    load("coco ssdd/annotations/train.json")
    report = json.loads(eov_data("check", tmp_path / "out.jsonl", "--json").stdout)
    first, second = report["warnings"]["duplicate image"]
    assert all(name in first for name in ("000240", "000640")) and not report["problems"]
    assert all(name in second for name in ("000420", "000644"))


@pytest.mark.parametrize("command", ["bigearthnet bigearthnet_mm", *(one for one in SETS if FLOODS in one)])
def test_packed_products_and_rasters_give_the_same_pixels(load, tmp_path, command):
    record = load(command)[0]
    eov_data("pack", tmp_path / "out.jsonl", "--out", tmp_path / "packed")
    packed = open_source(tmp_path / "packed")[0]
    packed = packed.map_media(lambda media: media.model_copy(update={"path": f"/gone{media.path}"}))
    scenes = open_scene(record.media), open_scene(packed.media)
    assert scenes[0].panels == scenes[1].panels
    np.testing.assert_array_equal(scenes[0].read(), scenes[1].read())
    if record.label_map:
        maps = map(read_label_map, (record.label_map.media, packed.label_map.media), scenes)
        np.testing.assert_array_equal(*maps)
