"""YOLO and DOTA: a text file for each image, with a row for each object."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eov_jax.data.importers.geometry import in_pixels
from eov_jax.data.importers.job import Job, with_all_classes
from eov_jax.data.importers.layout import Images, set_root
from eov_jax.data.importers.text import expecting, parse_classes, read_text
from eov_jax.data.records import Object, Record
from eov_jax.errors import EovError
from eov_jax.slis.shapes import Size

log = logging.getLogger(__name__)

_YOLO = '"class cx cy w h" or "class x1 y1 x2 y2 x3 y3 ...", with coordinates from 0 to 1'
_DOTA = '"x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]", in pixels'
_YAML = 'a YOLO data.yaml, with "names" and a folder of images for each split'
_NAME_FILES = ("classes.txt", "obj.names", "classes.names")


def read_dota(job: Job) -> Iterator[Record]:
    return with_all_classes(_dota_records(job))


def _dota_records(job: Job) -> Iterator[Record]:
    folder = job.label_folder("labeltxt", "labels", "annfiles")
    files = job.label_files(folder, {".txt"})
    images = job.find_images([Path(file).stem for file in files], folder)
    for file in files:
        if not (media := job.image(images, _name(file, folder), file)):
            continue
        objects = []
        for where, fields in _rows(file):
            with expecting(_DOTA, where):
                has_flag = len(fields) > 9 and fields[-1].isdigit()
                words = fields[8 : -1 if has_flag else None]
                if not words or words[0].replace(".", "").isdigit():
                    raise ValueError("the ninth field is not a class name")
                corners: Any = tuple(map(float, fields[:8]))
                difficult = has_flag and int(fields[-1]) > 0
                objects.append(Object(label=" ".join(words), rotated_box=corners, difficult=difficult))
        yield Record(id=_name(file, folder), media=(media,), objects=tuple(objects))
    job.note_unlabelled(images)


def read_yolo(job: Job) -> Iterator[Record]:
    if job.path.suffix.lower() in (".yaml", ".yml"):
        folder = _yaml_label_folder(job)
        job.split = None  # the folder is the split, whatever it is called
    else:
        folder = job.label_folder("labels")
    files = [file for file in job.label_files(folder, {".txt"}) if Path(file).name.lower() not in _NAME_FILES]
    beside = _swap(folder, "labels", "images")
    stems = [Path(file).stem for file in files]
    images = (
        Images(beside) if beside and beside.is_dir() and not job.images else job.find_images(stems, folder)
    )
    names = job.classes or _yolo_names(job.path, folder)
    if not names:
        log.warning('No class names were found, so they are "class 0" and so on; name them with --classes')
        return with_all_classes(_yolo_records(job, folder, files, images, names))
    return _yolo_records(job, folder, files, images, names)


def _yolo_records(
    job: Job, folder: Path, files: list[str], images: Images, names: dict[int, str]
) -> Iterator[Record]:
    # A row of four corners is a rotated box, unless the set has polygons of other lengths.
    rotated = all(len(fields) in (5, 9) for file in files for _, fields in _rows(file))
    classes, labelled = tuple(dict.fromkeys(names.values())), False
    for file in files:
        if (media := job.image(images, _name(file, folder), file)) and media.size:
            objects = []
            for where, fields in _rows(file):
                with expecting(_YOLO, where):
                    objects.append(_yolo_object(fields, names, media.size, rotated))
            labelled = True
            yield Record(id=_name(file, folder), media=(media,), objects=tuple(objects), classes=classes)
    if labelled and (not job.split or job.split.lower() in Path(images.folder.lower()).parts):
        for file in images.unused():
            if media := job.media(file):
                job.notes.add("image without a label file, kept as having no objects", file)
                yield Record(id=_name(file, images.folder), media=(media,), classes=classes)


def _yolo_object(fields: list[str], names: dict[int, str], size: Size, rotated: bool) -> Object:
    number, *values = map(float, fields)
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"the row has {len(fields)} fields")
    if not number.is_integer() or number < 0 or (names and int(number) not in names):
        raise ValueError(f"{fields[0]} is not among the numbers of the classes {list(names.values())}")
    if not all(-1 <= value <= 2 for value in values):
        raise ValueError("a coordinate is far outside 0 to 1")
    label = names.get(int(number), f"class {int(number)}")
    points: Any = in_pixels(values, size)
    if len(points) == 4:
        x, y, width, height = points
        return Object(label=label, box=(x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return Object(label=label, rotated_box=points) if rotated else Object(label=label, polygons=(points,))


def _rows(file: str) -> list[tuple[str, list[str]]]:
    """The fields of each row. Comments, "gsd:0.3" and a title above the rows are not rows."""
    rows = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        fields = re.findall(r'[^\s,;"]+', line)
        if fields and not re.match(r"\s*(#|[A-Za-z][\w ]*:)", line):
            if re.search(r"\d,\d", line) and re.search(r"\d[\s;]+-?\d", line):
                raise EovError(f"{file}:{number}: commas between digits are ambiguous here; write 0,5 as 0.5")
            rows.append((f"{file}:{number}", fields))
    has_title = len(rows) > 1 and all(field[0].isalpha() for field in rows[0][1])
    return rows[has_title:]


def _name(file: str, folder: str | Path) -> str:
    return os.path.splitext(os.path.relpath(file, folder))[0]


def _swap(folder: Path, old: str, new: str) -> Path | None:
    """YOLO keeps labels and images in twin trees, which differ in the last folder so named."""
    head, found, tail = f"{os.path.abspath(folder)}/".rpartition(f"/{old}/")
    return Path(head, new, tail) if found else None


def _read_yaml(file: Path) -> dict[str, Any]:
    import yaml

    try:
        return yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise EovError(f"{file}: {' '.join(str(error).split())}") from None


def _yaml_label_folder(job: Job) -> Path:
    if not job.split:
        raise EovError(f"{job.path} describes several splits; choose one with --split")
    with expecting(_YAML, job.path):
        content = _read_yaml(job.path)
        entry = os.fspath(content[job.split])
        # `path` often names the author's own disk, and Roboflow's entries start one folder too high.
        for images in (Path(content.get("path") or "", entry), entry, entry.removeprefix("../")):
            if (folder := _swap(job.path.parent / images, "images", "labels")) and folder.is_dir():
                return folder
        raise ValueError(f"found no labels folder beside {entry}")


def _yolo_names(path: Path, folder: Path) -> dict[int, str]:
    root = set_root(folder)
    for file in [path] if path.is_file() else sorted(root.glob("*.y*ml")):
        with expecting(_YAML, file):
            if names := _read_yaml(file).get("names"):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): str(name).strip() for number, name in pairs if name is not None}
    lists = (place / name for place in (folder, folder.parent, root) for name in _NAME_FILES)
    return next((parse_classes(file) for file in lists if file.is_file()), {})
