"""Pascal VOC's XML, its rotated variants, and the referring sets that use it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from eov_jax.data.importers.geometry import turned_box
from eov_jax.data.importers.job import Job, with_all_classes
from eov_jax.data.importers.layout import Images, walk
from eov_jax.data.importers.text import expecting, read_lines, read_text
from eov_jax.data.records import Object, Record
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media

_OBJECT = "<name> with <bndbox> (xmin, ymin, xmax, ymax), <robndbox> or <rotated_bndbox>"
_BOX = ("xmin", "ymin", "xmax", "ymax")
_CORNER_TAGS = (
    [f"{axis}{corner}" for corner in "1234" for axis in "xy"],  # SSDD
    [
        f"{axis}_{at}" for at in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
    ],  # DIOR-R
)
_TURNED_TAGS = (
    ("cx", "cy", "w", "h", "angle"),  # roLabelImg
    ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"),  # HRSC2016
)


def read_voc(job: Job) -> Iterator[Record]:
    return with_all_classes(_voc_records(job))


def _voc_records(job: Job) -> Iterator[Record]:
    folder = job.label_folder("annotations")
    files = job.label_files(folder, {".xml"})
    stems = [Path(file).stem for file in files]
    if len(set(stems)) < len(stems):
        raise EovError(f"{folder} has several label files of one name; give the folder of one kind or split")
    images = job.find_images(stems, folder)
    for file in files:
        root, elements = _parse(file)
        if media := _image(job, images, file, root):
            objects = tuple(_object(element, where, job) for where, element in elements)
            yield Record(id=Path(file).stem, media=(media,), objects=objects)
    job.note_unlabelled(images)


def read_rsvg(job: Job) -> Iterator[Record]:
    """DIOR-RSVG and OPT-RSVG. Their splits list objects, counted from 0 through the files in name order."""
    folder = job.label_folder("annotations")
    files = list(walk(folder, {".xml"}))
    images = job.find_images([Path(file).stem for file in files], folder)
    listing = job.split_list() if job.split else None
    wanted, count = _indices(listing) if listing else None, 0
    for file in files:
        root, elements = _parse(file)
        chosen = [entry for index, entry in enumerate(elements, count) if wanted is None or index in wanted]
        count += len(elements)
        if chosen and (media := _image(job, images, file, root)):
            objects = tuple(_referred(element, where) for where, element in chosen)
            yield Record(id=Path(file).stem, media=(media,), objects=objects, classes=())
    if listing:
        lists = {listing, *(listing.with_name(f"{name}.txt") for name in ("train", "val", "test"))}
        listed = 1 + max(max(_indices(file), default=-1) for file in lists if file.is_file())
        if listed != count:
            raise EovError(
                f"{folder} has {count:,} objects, but the lists beside {listing} count {listed:,}; "
                "a missing or extra file would give every later object to the wrong split"
            )


def _indices(file: Path) -> set[int]:
    with expecting("one object's number a line", file):
        return set(map(int, read_lines(file)))


def _parse(file: str) -> tuple[Element, list[tuple[str, Element]]]:
    """The document, and its objects with their lines."""
    parser: Any = ElementTree.XMLPullParser(["start"])
    elements: list[tuple[str, Element]] = []
    try:
        for number, line in enumerate(read_text(file).split("\n"), 1):
            if elements or line.strip():  # XML allows no blank line before its declaration
                parser.feed(line + "\n")
                elements += [(f"{file}:{number}", element) for _, element in parser.read_events()]
        parser.close()
    except ElementTree.ParseError as error:
        raise EovError(f"{file}: {error}; expected XML") from None
    root = elements[0][1]
    if root.tag.lower() not in ("annotation", "hrsc_image"):
        raise EovError(f"{file}: it starts with <{root.tag}>; expected VOC's <annotation>")
    return root, [(where, element) for where, element in elements if element.tag in ("object", "HRSC_Object")]


def _image(job: Job, images: Images, file: str, root: Element) -> Media | None:
    name = Path(file).stem  # <filename> is often stale, so it comes second
    if not images.find(name):
        name = os.path.basename((root.findtext("filename") or "").strip()) or name
    with expecting("<size> with a <width> and a <height>", file):
        width, height = (int(float(root.findtext(f"size/{side}") or 0)) for side in ("width", "height"))
    return job.image(images, name, file, (width, height))


def _object(element: Element, where: str, job: Job) -> Object:
    # A <part>, such as a person's head, has a box of its own.
    own = (node for child in element if child.tag != "part" for node in child.iter())
    values = {node.tag: (node.text or "").strip() for node in own}
    with expecting(_OBJECT, where):
        fields: dict[str, Any] = {}
        if not values.keys().isdisjoint(_BOX):
            fields["box"] = [float(values[tag]) for tag in _BOX]
        for tags in (*_TURNED_TAGS, *_CORNER_TAGS):
            if tags[0] in values:
                numbers = [float(values[tag]) for tag in tags]
                fields["rotated_box"] = numbers if len(numbers) == 8 else turned_box(*numbers)
        if not fields:
            raise ValueError("the object has no box")
        label = values.get("name") or values.get("Class_ID")
        if not label:
            raise ValueError("the object has no name")
        if label.isdigit():
            label = job.classes.get(int(label), label)
        return Object(label=label, difficult=values.get("difficult", "").lower() in ("1", "true"), **fields)


def _referred(element: Element, where: str) -> Object:
    """The sets' own readers go by position, so tags of other names are read that way too."""
    with expecting("<name>, <pose>, <bndbox> and <description>", where):
        label = element.findtext("name") or element[0].text or ""
        phrase = element.findtext("description") or element[3].text or ""
        sides = [element.findtext(f"bndbox/{tag}") for tag in _BOX]
        box: Any = [
            float(side or "") for side in (sides if all(sides) else (node.text for node in element[2]))
        ]
        return Object(label=label.strip(), box=box, phrases=(phrase.strip(),))
