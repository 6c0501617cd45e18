"""What an importer is given: the user's options, and the means to find files and report what it meets."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eov_jax.config import Sensor
from eov_jax.data.findings import Findings
from eov_jax.data.importers.layout import Images, guess_image_folder, is_split, key_of, set_root, walk
from eov_jax.data.importers.text import read_lines
from eov_jax.data.records import Record
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import open_scene
from eov_jax.slis.shapes import Size


@dataclass
class Job:
    path: Path  # the label file or folder
    described: Sequence[dict[str, Any]] = ({},)  # fields of `Media`: for all images, or for each of `images`
    images: Sequence[Path] = ()
    classes: dict[int, str] = field(default_factory=dict)  # the names of class numbers or mask values
    split: str | None = None  # a name, or a file that lists its members
    boxes: str | None = None  # the convention of boxes in text
    unlabelled: tuple[int, ...] = ()  # mask values
    label_property: str | None = None  # of a GeoJSON feature
    notes: Findings = field(default_factory=Findings)

    @property
    def sensor(self) -> Sensor | None:
        return self.described[0].get("sensor")

    def media(self, file: str | Path, declared: Size = (0, 0), **details: Any) -> Media | None:
        """A file with the size that its header gives; None, with a note, if that cannot be read."""
        media = Media(path=os.path.abspath(file), **self.described[0] | details)
        try:
            size = open_scene([media]).size
        except EovError as error:
            self.notes.add("skipped, unreadable image", error)
            return None
        if all(declared) and declared != size:
            self.notes.add(
                "size differs from the label's, coordinates kept", f"{file}: {size}, not {declared}"
            )
        return media.model_copy(update={"size": size})

    def image(
        self, images: Images, name: str, where: object, declared: Size = (0, 0), **details: Any
    ) -> Media | None:
        """The medium that a label names; None, with a note, if there is none."""
        if file := images.find(name):
            return self.media(file, declared, **details)
        self.notes.add("skipped, label without an image", f"{where}: no {name} in {images.folder}")
        return None

    def find_images(self, names: Sequence[str], labels: Path | None = None) -> Images:
        """The folder that the user gave, or else the one near the labels that holds these names."""
        labels = labels or self.path
        if len(self.images) > 1:
            raise EovError("this format takes one --images folder")
        if not names:
            raise EovError(f"nothing was imported: {labels} holds no labels of this format")
        if not self.images:
            return Images(guess_image_folder(labels, names))
        of_split = self.images[0] / labels.stem
        return Images(of_split if is_split(labels.stem) and of_split.is_dir() else self.images[0])

    def note_unlabelled(self, images: Images) -> None:
        if not self.split:
            for file in images.unused():
                self.notes.add("skipped, image without a label", file)

    def label_folder(self, *usual_names: str) -> Path:
        """PATH, narrowed to the split's subfolder and to a subfolder of a usual name, if there are such."""
        if not self.path.is_dir():
            raise EovError(f"{self.path} is a file; this format takes the folder of the labels")
        folder = self.path
        while True:
            inner = {child.name.lower(): child for child in sorted(folder.glob("*/"))}
            splits = [name for name in inner if is_split(name)]
            wanted = [name for name in ((self.split or "").lower(), *usual_names) if name in inner]
            if wanted:
                folder = inner[wanted[0]]
            elif len(splits) > 1 or 0 < len(splits) == len(inner):  # one class may be called "train"
                raise EovError(f"{folder} holds the splits {', '.join(splits)}; choose one with --split")
            else:
                return folder

    def split_list(self) -> Path:
        """The file that lists the members of the split."""
        assert self.split
        if Path(self.split).is_file():
            return Path(self.split)
        root = set_root(self.path)
        for place in (".", "list", "ImageSets/Main", "ImageSets", "*/ImageSets/Main"):
            if len(found := list(root.glob(f"{place}/{os.path.basename(self.split)}.txt"))) == 1:
                return found[0]
        raise EovError(f"found no folder or list of the split {self.split!r} under {root}")

    def label_files(self, folder: Path, suffixes: Collection[str]) -> list[str]:
        """The label files of the split, which is a folder, a list or the start of their names."""
        files = list(walk(folder, suffixes))
        if not self.split or self.split.lower() in (part.lower() for part in folder.parts[-2:]):
            return files
        if prefixed := [file for file in files if os.path.basename(file).startswith(f"{self.split}_")]:
            return prefixed
        listing = self.split_list()
        members = dict.fromkeys(os.path.basename(key_of(name)) for name in read_lines(listing))
        present = {key_of(Path(file).stem) for file in files}
        for name in members:
            if name not in present:
                self.notes.add("skipped, listed in the split but not labelled", f"{listing}: {name}")
        return [file for file in files if key_of(Path(file).stem) in members]


def with_all_classes(records: Iterable[Record]) -> Iterator[Record]:
    """For sets that label exhaustively but list no classes: each record gets those seen anywhere."""
    lines, classes = [], set[str]()
    for record in records:
        lines.append(record.to_json())  # far smaller than the record itself
        classes.update(thing.label for thing in record.objects)
    update = {"classes": tuple(sorted(classes))}
    return (Record.model_validate_json(line).model_copy(update=update) for line in lines)
