"""Folders of label rasters: semantic masks, and change between two dates."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import MEDIA_SUFFIXES, Images, guess_image_folder, walk
from eov_jax.data.records import LabelMap, Record
from eov_jax.errors import EovError
from eov_jax.sensors.labels import read_label_map
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import open_scene

_MASK_FOLDERS = ("label", "labels", "mask", "masks", "out", "gt")
_DATE_FOLDERS = (("a", "b"), ("t1", "t2"), ("im1", "im2"), ("time1", "time2"), ("before", "after"))


def read_masks(job: Job) -> Iterator[Record]:
    """A mask for each scene. Several --images folders give each scene several sensors."""
    folder = job.label_folder(*_MASK_FOLDERS)
    files = job.label_files(folder, MEDIA_SUFFIXES)
    names = _names(files, folder)
    sources = job.images or ([guess_image_folder(folder, names, are_masks=True)] if names else [])
    for name, media, mask, values in _scenes(job, files, names, sources):
        if not job.classes:
            raise EovError(
                f"{mask.path} has the values {values[:20]}; name those that are classes, "
                f'as in --classes "{values[-1] if values else 1}=water"'
            )
        label_map = LabelMap(media=mask, classes=job.classes, ignore=job.unlabelled)
        yield Record(id=name, media=media, label_map=label_map)


def read_change_pairs(job: Job) -> Iterator[Record]:
    """PATH/{A,B,label}/<name>. Unless classes are named, every value but 0 is change."""
    folder = job.label_folder(*_MASK_FOLDERS)
    inner = {child.name.lower(): child for child in folder.parent.glob("*/")}
    usual = ([inner[name] for name in pair] for pair in _DATE_FOLDERS if inner.keys() >= set(pair))
    sources = job.images or next(usual, [])
    if len(sources) < 2:
        raise EovError(
            f"found no folders A and B beside the masks in {folder}; give --images for each date, in order"
        )
    files = job.label_files(folder, MEDIA_SUFFIXES)
    for name, media, mask, values in _scenes(job, files, _names(files, folder), sources):
        classes = job.classes or dict.fromkeys([value for value in values if value] or [255], "change")
        yield Record(
            id=name, media=media, change_map=LabelMap(media=mask, classes=classes, ignore=job.unlabelled)
        )


def _scenes(
    job: Job, files: Sequence[str], names: Sequence[str], sources: Sequence[Path]
) -> Iterator[tuple[str, tuple[Media, ...], Media, list[int]]]:
    """The name, media, mask and labelled values of each scene that is whole."""
    folders = [Images(source) for source in sources]
    tags = [_shared_tag(list(walk(source))) for source in sources]
    described = job.described if len(job.described) > 1 else [job.described[0]] * len(sources)
    seen = set[int]()
    for file, name in zip(files, names, strict=True):
        found = [
            job.image(images, name if images.find(name) else name + tag, file, **details)
            for images, tag, details in zip(folders, tags, described, strict=True)
        ]
        media, mask = tuple(filter(None, found)), Media(path=os.path.abspath(file))
        if len(media) < len(found):
            continue
        try:
            present = np.unique(read_label_map(mask, open_scene(media))).tolist()
        except EovError as error:
            job.notes.add("skipped, unusable mask or pair", error)
            continue
        values = [value for value in present if value not in job.unlabelled]
        seen.update(values)
        if job.classes and (unnamed := [value for value in values if value and value not in job.classes]):
            job.notes.add("mask with unnamed values, taken as background", f"{file}: {unnamed[:20]}")
        yield name, media, mask, values
    if seen and job.classes and seen.isdisjoint(job.classes):
        raise EovError(f"no mask has a value that --classes names; their values are {sorted(seen)[:20]}")
    for images in folders:
        job.note_unlabelled(images)


def _names(files: Sequence[str], folder: Path) -> list[str]:
    tag = _shared_tag(files)
    return [os.path.splitext(os.path.relpath(file, folder))[0].removesuffix(tag) for file in files]


def _shared_tag(files: Sequence[str]) -> str:
    """The ending that marks every file of a folder, as "_mask" or "_S2Hand" does; else nothing."""
    endings = {
        match and match[0] for file in files for match in [re.search(r"[_-][A-Za-z][^_-]*$", Path(file).stem)]
    }
    return (endings.pop() or "") if len(endings) == 1 else ""
