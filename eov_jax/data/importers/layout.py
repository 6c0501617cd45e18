"""How data sets lie on disk: where a set starts, and which image a label means."""

import functools
import itertools
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from eov_jax.errors import EovError
from eov_jax.sensors.media import PICTURE_SUFFIXES, VIDEO_SUFFIXES

log = logging.getLogger(__name__)

MEDIA_SUFFIXES = frozenset({*PICTURE_SUFFIXES, *VIDEO_SUFFIXES, ".tif", ".tiff", ".jp2"})
MAX_GUESSED_FOLDERS = 2000
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(r"(trainval|train|tra|val|test)(ing|id|idation)?[\d_-]*", re.IGNORECASE)
_PART_OF_A_SET = re.compile(
    r"(annotations?|label(s|txt)?|masks?|images|imagesets|main|text|vqa|captions?|videos|json|(\w+_)?xml"
    r"|\w+ bounding boxes|bigearthnet-s[12])",
    re.IGNORECASE,
)


def set_root(path: Path) -> Path:
    """The nearest folder at or above `path` that is not named like a part of a set, as `labels/train` is."""
    folder = Path(os.path.abspath(path if path.is_dir() else path.parent))
    while _PART_OF_A_SET.fullmatch(folder.name) or is_split(folder.name):
        folder = folder.parent
    return folder


def is_split(name: str) -> bool:
    return bool(_SPLIT_FOLDER.fullmatch(name))


def splits_in(text: object) -> set[str]:
    return {name.lower() for name in _SPLIT.findall(str(text))}


def walk(folder: str | Path, suffixes: Collection[str] | None = MEDIA_SUFFIXES) -> Iterator[str]:
    """The files with these suffixes in any letter case, or all files; in order, and none hidden."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            yield from walk(entry.path, suffixes)
        elif suffixes is None or os.path.splitext(entry.name)[1].lower() in suffixes:
            yield entry.path


def key_of(name: str) -> str:
    """A name without what varies between copies of a set: extension, letter case, Unicode form, slashes."""
    name = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    stem, suffix = os.path.splitext(name)
    return (stem if suffix in MEDIA_SUFFIXES else name).strip()


class Images:
    """The media under a folder, found by the names that labels use."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise EovError(f"{folder} is not a folder of images")
        self.folder, self._used = os.path.abspath(folder), set[str]()

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in walk(self.folder):
            files[key_of(os.path.basename(file))].append(file)
        return files

    def find(self, name: str) -> str | None:
        file = os.path.normpath(os.path.join(self.folder, name))
        if not os.path.isfile(file):
            key = key_of(name)
            found = self._by_stem.get(os.path.basename(key), [])
            found = [file for file in found if key_of(file).endswith(f"/{key}")] or found
            found = [file for file in found if file.casefold().endswith(name.casefold())] or found
            if len(found) > 1:
                raise EovError(f"{name} could be {found[0]} or {found[1]}: narrow --images to one of them")
            if not found:
                return None
            file = found[0]
        self._used.add(file)
        return file

    def unused(self) -> Iterator[str]:
        return (file for file in walk(self.folder) if file not in self._used)


def guess_image_folder(labels: Path, names: Sequence[str], are_masks: bool = False) -> Path:
    """The one folder of the set that holds these images.

    Exact names beat other extensions, then a folder of the labels' split wins, then one named for images.
    """
    root, sample = set_root(labels), names[:: len(names) // 50 + 1]
    if are_masks and root.name == (labels.parent if is_split(labels.name) else labels).name:
        root = root.parent  # a mask folder may have any name
    keys = {os.path.basename(key_of(name)) for name in sample}
    split = splits_in(os.path.relpath(labels, root))
    nearby = itertools.chain.from_iterable(root.glob("*/" * depth) for depth in (1, 2, 3))
    ranks = defaultdict(list)
    for folder in (root, *itertools.islice(nearby, MAX_GUESSED_FOLDERS)):
        if not os.access(folder, os.R_OK) or (are_masks and folder.is_relative_to(os.path.abspath(labels))):
            continue
        exact = any((folder / name).is_file() for name in sample)
        files = (file for file in os.listdir(folder) if os.path.splitext(file)[1].lower() in MEDIA_SUFFIXES)
        if exact or not keys.isdisjoint(map(key_of, files)):
            inner = str(folder.relative_to(root)).lower()
            ranks[exact, bool(split & splits_in(inner)), "image" in inner or "img" in inner].append(folder)
    if not ranks:
        raise EovError(f"{labels}: found none of its images under {root}; give their folder with --images")
    best, *rivals = ranks[max(ranks)]
    if rivals:
        raise EovError(f"{labels}: the images could be in {best} or {rivals[0]}; choose with --images")
    log.info("Images: %s", best)
    return best
