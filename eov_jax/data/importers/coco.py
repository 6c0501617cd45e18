"""COCO: boxes, polygons, run-length masks and captions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.text import expecting, read_json
from eov_jax.data.records import Object, Record, RunLengths
from eov_jax.errors import EovError

_FILE = 'a COCO file, with "images" (id, file_name), "annotations" (image_id) and "categories" (id, name)'
_ANNOTATION = '"category_id" with "bbox": [x, y, width, height] or "segmentation"; or "caption"'


def read_coco(job: Job) -> Iterator[Record]:
    if job.path.is_dir():
        raise EovError(f"{job.path} is a folder; give one COCO file, such as annotations/train.json")
    content = read_json(job.path)
    with expecting(_FILE, job.path):
        names = {_id(entry["id"]): entry["name"].strip() for entry in content.get("categories", ())}
        entries = {_id(entry["id"]): entry for entry in content["images"]}
        if len(entries) < len(content["images"]):
            raise ValueError("two images have one id")
        annotations, by_image = content["annotations"], defaultdict(list)
        for number, annotation in enumerate(annotations):
            by_image[_id(annotation["image_id"])].append(number)
        images = job.find_images([entry["file_name"] for entry in entries.values()])
    if not annotations:
        raise EovError(f"nothing was imported: {job.path} has no annotations")
    has_objects = any("category_id" in annotation for annotation in annotations)
    classes = tuple(dict.fromkeys(names.values())) if has_objects else None

    for image_id, entry in entries.items():
        numbers, where = by_image.pop(image_id, ()), f"{job.path}: image {image_id}"
        with expecting(_FILE, where):
            declared = int(entry.get("width") or 0), int(entry.get("height") or 0)
        if not (media := job.image(images, entry["file_name"], where, declared)):
            continue
        objects, captions = [], []
        for number in numbers:
            annotation, place = annotations[number], f"{job.path}: annotations[{number}]"
            with expecting(_ANNOTATION, place):
                if "category_id" in annotation:
                    objects.append(_object(annotation, names, job, place))
                elif caption := annotation["caption"].strip():
                    captions.append(caption)
                else:
                    job.notes.add("skipped, empty caption", place)
        yield Record(
            id=image_id, media=(media,), objects=tuple(objects), classes=classes, captions=tuple(captions)
        )
    for image_id, numbers in by_image.items():
        for number in numbers:
            job.notes.add("skipped, annotation of an unlisted image", f"annotations[{number}]: {image_id}")
    job.note_unlabelled(images)


def _id(value: object) -> str:
    """7, 7.0 and "7" are one id, as table exports mix them."""
    return str(value).removesuffix(".0")


def _object(annotation: dict[str, Any], names: dict[str, str], job: Job, place: str) -> Object:
    if not names.get(category := _id(annotation["category_id"])):
        raise ValueError(f'category {category} has no name in "categories"')
    fields: dict[str, Any] = {"label": names[category], "crowd": annotation.get("iscrowd") or False}
    outline = annotation.get("segmentation")
    if annotation.get("bbox") or not outline:
        x, y, width, height = map(float, annotation["bbox"])
        fields["box"] = x, y, x + width, y + height
    if isinstance(outline, dict):
        fields["rle"] = _run_lengths(outline)
    elif outline:
        fields["polygons"] = [polygon for polygon in outline if len(polygon) >= 6]
        if len(fields["polygons"]) < len(outline):
            job.notes.add("skipped, polygon of under three corners", place)
    return Object(**fields)


def _run_lengths(mask: dict[str, Any]) -> RunLengths:
    (height, width), counts = mask["size"], mask["counts"]
    if not isinstance(counts, str):
        from pycocotools.mask import frPyObjects

        counts = frPyObjects(mask, height, width)["counts"].decode()
    runs = RunLengths(size=(height, width), counts=counts)
    if runs.pixels != height * width:
        raise ValueError(f"the runs do not cover a mask of {width} x {height} pixels")
    return runs
