"""The importers of boxes, masks and scene labels, on made-up files with worked answers."""

import math
import unicodedata

import numpy as np
import pyarrow
import pytest
import shapely
from PIL import Image
from pyarrow import parquet

from eov_jax.data.facts import shape_of
from eov_jax.data.importers import FORMATS
from eov_jax.errors import EovError
from tests.label_files import eov_data, imported, picture, write

BOX = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>40</ymax></bndbox>"
CORNERS = (10, 20, 50, 20, 50, 40, 10, 40)


def tags(names, values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in zip(names.split(), values, strict=True))


def voc(*objects):
    body = "".join(f"<object>{one}</object>\n" for one in objects)
    return f'<?xml version="1.0"?>\n<annotation>\n{body}</annotation>\n'


def coco(*annotations):
    return {
        "images": [{"id": 7, "file_name": "a.png"}, {"id": 9, "file_name": "b.png"}],
        "categories": [{"id": 3, "name": "ship"}, {"id": 5, "name": "oil tank"}],
        "annotations": [{"image_id": 7, "category_id": 3, **fields} for fields in annotations],
    }


@pytest.fixture
def root(tmp_path):
    for name in "ab":
        picture(tmp_path / f"harbours/images/{name}.png")
    return tmp_path / "harbours"


def test_the_help_names_every_format():
    words = eov_data("import", "--help").output.replace(",", " ").replace(".", " ").split()
    assert set(FORMATS) <= set(words)


def test_coco_boxes_runs_and_negatives(root):
    runs = {"size": [100, 200], "counts": [3 * 100 + 10, 5, 20000 - 315]}  # column 3, rows 10 to 14
    labels = coco({"bbox": [10, 20, 40, 20], "image_id": 7.0}, {"segmentation": runs, "iscrowd": 1})
    a, b = imported(root, "coco", write(root / "annotations/train.json", labels), "--sensor", "sar")
    assert (a.dataset, a.media[0].size, a.media[0].sensor) == ("harbours", (200, 100), "sar")
    assert a.objects[0].box == (10, 20, 50, 40)
    assert a.objects[1].crowd and shape_of(a.objects[1], "box", (200, 100)).coordinates == (3, 10, 4, 15)
    assert (b.objects, b.classes) == ((), ("ship", "oil tank"))


def test_what_is_clipped_skipped_or_orphaned_is_counted_and_listed(root, caplog):
    (root / "images/b.png").unlink()
    picture(root / "images/stray.png")
    over_the_edge = {"bbox": [190, -0.5, 20, 30.5], "segmentation": [[190, 0, 210, 0, 190, 30]]}
    beyond = [{"bbox": [300 + n, 0, 5, 5]} for n in range(7)]
    (record,) = imported(root, "coco", write(root / "x.json", coco(over_the_edge, *beyond, {"image_id": 1})))
    (ship,) = record.objects
    assert ship.box == (190, 0, 200, 30)
    assert shapely.Polygon(np.reshape(ship.polygons[0], (-1, 2))).area == 10 * (30 + 15) / 2
    for note in (
        "clipped to the image: 1",
        "inside the image: 7",
        "no b.png",
        "stray.png",
        "unlisted image: 1",
    ):
        assert note in caplog.text
    assert (root / "out.jsonl.notes.txt").read_text().count("a.png: ship") == 8


@pytest.mark.parametrize(
    ("format_name", "file", "content", "message"),
    [
        ("yolo", "labels/a.txt", "0 .5 .5 .1 .1\n\n0 .5 .5 .1", r"a.txt:3: .*4 fields; expected \"class cx"),
        ("yolo", "labels/a.txt", "0 100 50 20 10", "a.txt:1: .*far outside"),
        ("yolo", "labels/a.txt", "0 0,5 0,5 0,1 0,1", "a.txt:1: .*ambiguous"),
        ("yolo", "labels/a.txt", "0 nan .5 .1 .1", "a.txt:1"),
        ("yolo", "labels/c.txt", "0 .5 .5 .1 .1", "nothing was imported(.|\n)*no c in"),
        ("dota", "labelTxt/a.txt", "gsd:null\n1 2 3 4 5 6 7 8", 'a.txt:2: .*expected "x1 y1'),
        ("voc", "Annotations/a.xml", voc(f"<name>a</name>{BOX}", "<name>b</name>"), "a.xml:4: .*no box"),
        ("voc", "Annotations/a.xml", "<annotation>\n<object></annotation>", "a.xml: .*line 2"),
        ("voc", "Annotations/a.xml", "", "a.xml: .*expected XML"),
        ("coco", "x.json", '{"images":\n[,]}', "x.json: .*line 2"),
        ("coco", "x.json", "[" * 100_000, "x.json: .*expected JSON"),
        ("coco", "x.json", [], "x.json: .*expected a COCO file"),
        ("coco", "x.json", coco({"bbox": [1, 2, 3]}), r"annotations\[0\]: .*expected .*bbox"),
        ("coco", "x.json", coco({"segmentation": {"size": [100, 200], "counts": "4353L"}}), "do not cover"),
        ("coco", "x.json", coco(), "nothing was imported"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_labels_name_their_place_and_write_nothing(root, format_name, file, content, message):
    labels = write(root / file, content)
    with pytest.raises(EovError, match=message):
        imported(root, format_name, labels if format_name == "coco" else labels.parent)
    assert not list(root.glob("*out.jsonl*"))


def test_a_file_that_holds_no_records_is_not_replaced(root):
    labels = write(root / "x.json", coco({"bbox": [1, 2, 3, 4]}))
    with pytest.raises(EovError, match="not replaced"):
        eov_data("import", "coco", labels, "--out", labels)


def test_images_are_guessed_only_if_one_folder_stands_out(tmp_path):
    for split in ("train", "val"):
        picture(tmp_path / f"set/images/{split}/a.png")
    labels = coco({"bbox": [1, 2, 3, 4]})
    (record,) = imported(tmp_path, "coco", write(tmp_path / "set/annotations/instances_val2017.json", labels))
    assert record.media[0].path.endswith("images/val/a.png")
    with pytest.raises(EovError, match="choose with --images"):
        imported(tmp_path, "coco", write(tmp_path / "set/annotations/all.json", labels))
    with pytest.raises(EovError, match="narrow --images"):
        imported(tmp_path, "coco", tmp_path / "set/annotations/all.json", "--images", tmp_path / "set/images")


CLEAN = {
    "yolo": ("labels", "txt", "1 0.15 0.3 0.2 0.2\n1 0.5 0.5 0.1 0.1\n"),
    "dota": ("labelTxt", "txt", "gsd:0.3\n10 20 50 20 50 40 10 40 船 0\n1 1 9 1 9 9 1 9 tank\n"),
    "voc": ("Annotations", "xml", voc(f"<name>船</name>{BOX}")),
}
SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "title": lambda text: text if "<" in text else "class x1 y1 w h\n" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text if "<" in text else text.replace(" ", ","),
    "commas and spaces": lambda text: text if "<" in text else text.replace(" ", ", "),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("format_name", CLEAN)
def test_files_as_people_save_them_import_as_clean_ones_do(tmp_path, format_name, way):
    folder, suffix, text = CLEAN[format_name]
    picture(tmp_path / "clean/images/a.png")
    write(tmp_path / f"clean/{folder}/a.{suffix}", text)
    picture(tmp_path / "saved/images" / unicodedata.normalize("NFD", "Ré 港.v2.PNG"))
    write(tmp_path / f"saved/{folder}/ré 港.v2.{suffix.upper()}", SAVED[way](text))
    (clean,), (saved,) = (imported(tmp_path, format_name, tmp_path / name) for name in ("clean", "saved"))
    assert (saved.objects, saved.classes) == (clean.objects, clean.classes)
    assert shape_of(clean.objects[0], "box", (200, 100)).coordinates == (10, 20, 50, 40)


def test_yolo_tells_rotated_boxes_from_polygons_and_reads_its_yaml(tmp_path):
    for name in "abc":
        picture(tmp_path / f"set/valid/images/{name}.jpg")
    write(tmp_path / "set/valid/labels/a.txt", "1 .05 .2 .25 .2 .25 .4 .05 .4")
    settings = write(tmp_path / "set/data.yaml", "val: ../valid/images\nnames: [plane, ship]")
    a, b, _ = imported(tmp_path, "yolo", settings, "--split", "val")
    assert (a.objects[0].label, a.objects[0].rotated_box) == ("ship", CORNERS)
    assert (b.objects, b.classes) == ((), ("plane", "ship"))
    write(tmp_path / "set/valid/labels/b.txt", "0 .1 .1 .2 .1 .2 .2")
    a, *_ = imported(tmp_path, "yolo", tmp_path / "set", "--split", "valid")
    assert (a.objects[0].label, a.objects[0].polygons, a.objects[0].rotated_box) == ("ship", (CORNERS,), None)
    with pytest.raises(EovError, match=r"a.txt:1: 1 is not among"):
        imported(tmp_path, "yolo", tmp_path / "set/valid/labels", "--classes", "plane")


def test_vocs_rotated_variants_parts_and_splits(root):
    dior = " ".join(
        f"{a}_{at}" for at in ("left_top", "right_top", "right_bottom", "left_bottom") for a in "xy"
    )
    objects = [
        f"<name>a</name><difficult>1</difficult>{BOX}<part><name>head</name>{BOX.replace('10', '30')}</part>",
        f"<name>b</name><robndbox>{tags(dior, CORNERS)}</robndbox>",
        f"<name>b</name><rotated_bndbox>{tags('x1 y1 x2 y2 x3 y3 x4 y4', CORNERS)}</rotated_bndbox>",
        f"<name>b</name><robndbox>{tags('cx cy w h angle', (50, 50, 10, 1e-4, math.atan2(3, 4)))}</robndbox>",
        f"<name>DontCare</name>{BOX}",
    ]
    write(root / "Annotations/a.xml", voc(*objects))
    write(root / "Annotations/b.xml", voc())
    write(root / "ImageSets/Main/val.txt", "\ufeffa\r\n\r\n")
    (record,) = imported(root, "voc", root, "--split", "val", "--without", "DontCare")
    whole, *same, turned = record.objects
    assert (whole.label, whole.box, whole.difficult, record.classes) == (
        "a",
        (10, 20, 50, 40),
        True,
        ("a", "b"),
    )
    assert [one.rotated_box for one in same] == [CORNERS, CORNERS]
    assert turned.rotated_box[:4] == (46, 47, 54, 53)  # down to the right: clockwise on screen


def test_rsvg_splits_count_objects_and_notice_a_missing_file(root):
    for name, phrases in {"a": ["first", "second"], "b": ["third"]}.items():
        objects = (f"<name>ship</name><pose/>{BOX}<description>{text}</description>" for text in phrases)
        write(root / f"Annotations/{name}.xml", voc(*objects))
    write(root / "train.txt", "0\n")
    write(root / "test.txt", "2\n1\n")
    records = imported(root, "rsvg", root, "--split", "test")
    assert [[one.phrases for one in record.objects] for record in records] == [[("second",)], [("third",)]]
    assert records[0].classes == ()
    (root / "Annotations/a.xml").unlink()
    with pytest.raises(EovError, match="wrong split"):
        imported(root, "rsvg", root, "--split", "train")


def mask(path, value, size=(200, 100)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.eye(size[1], size[0], dtype=np.uint8) * value).save(path)


def test_masks_need_names_that_match_their_values(root, caplog):
    mask(root / "water/a_mask.png", 255)
    mask(root / "water/b_mask.png", 255, size=(20, 10))
    with pytest.raises(EovError, match=r"values \[0, 255\]"):
        imported(root, "masks", root / "water")
    with pytest.raises(EovError, match="no mask has a value"):
        imported(root, "masks", root / "water", "--classes", "1=water")
    (record,) = imported(root, "masks", root / "water", "--classes", "255=water")
    assert record.media[0].path.endswith("a.png") and record.label_map.classes == {255: "water"}
    assert "differ in size" in caplog.text


@pytest.mark.parametrize("value", [1, 255])
def test_change_pairs_keep_their_order_and_take_any_value_as_change(tmp_path, value):
    for name in ("train_1.png", "test_1.png"):
        picture(tmp_path / "set/A" / name), picture(tmp_path / "set/B" / name)
        mask(tmp_path / "set/label" / name, value)
    (record,) = imported(tmp_path, "change", tmp_path / "set", "--split", "test")
    assert [media.path[-12:] for media in record.media] == ["A/test_1.png", "B/test_1.png"]
    assert record.change_map.classes == {value: "change"}


def test_class_folders_of_videos_and_the_refusal_to_take_splits_for_classes(tmp_path):
    import av

    (tmp_path / "era/Test/Fire").mkdir(parents=True)
    with av.open(tmp_path / "era/Test/Fire/Fire_001 .MP4", "w", "mp4") as video:
        stream = video.add_stream("mpeg4", 2, width=32, height=16)
        for frame in [av.VideoFrame.from_ndarray(np.zeros((16, 32, 3), np.uint8)) for _ in range(4)] + [None]:
            video.mux(stream.encode(frame))
    picture(tmp_path / "era/Test/Flood/1.jpg"), write(tmp_path / "era/Test/Flood/._1.jpg", "")
    with pytest.raises(EovError, match="--split"):
        imported(tmp_path, "folder", tmp_path / "era")
    fire, _ = imported(tmp_path, "folder", tmp_path / "era", "--split", "test")
    assert (fire.dataset, fire.labels, fire.label_choices) == ("era", ("Fire",), ("Fire", "Flood"))
    assert fire.media[0].size == (32, 16)


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_bigearthnet_2_reads_its_table(tmp_path):
    rows = [
        {"patch_id": f"S2A_x_{n}", "s1_name": f"S1A_x_{n}", "labels": labels, "split": split}
        for n, (labels, split) in enumerate(
            [(["Beaches, dunes, sands"], "validation"), (["Pastures"], "train")]
        )
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "metadata.parquet")
    for name, bands in {"S2A_x_0": ("B02", "B03", "B04"), "S1A_x_0": ("VV", "VH")}.items():
        (folder := tmp_path / f"BigEarthNet-{name[:2]}/{name[:5]}/{name}").mkdir(parents=True)
        for band in bands:
            Image.fromarray(np.ones((12, 12), np.float32)).save(folder / f"{name}_{band}.tif")
    (record,) = imported(tmp_path, "bigearthnet", tmp_path, "--split", "val")
    assert [media.sensor for media in record.media] == ["multispectral", "sar"]
    assert (
        record.multi_label and record.labels == ("Beaches, dunes, sands",) and len(record.label_choices) == 2
    )
