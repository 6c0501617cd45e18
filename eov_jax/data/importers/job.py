"""What an importer is given: the user's options, and the means to report what it meets."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from eov_jax.config import Sensor
from eov_jax.data.findings import Findings
from eov_jax.data.importers.layout import Images, guess_image_folder
from eov_jax.data.records import Record
from eov_jax.errors import EovError, explain
from eov_jax.sensors.media import Media
from eov_jax.slis.shapes import Size


@dataclass
class Job:
    path: Path  # the label file or folder
    sensor: Sensor | None = None
    images: Sequence[Path] = ()
    classes: dict[int, str] = field(default_factory=dict)  # the names of class numbers or mask values
    split: str | None = None
    boxes: str | None = None  # the convention of boxes in text
    ignore: tuple[int, ...] = ()  # mask values that mean "not labelled"
    label_property: str | None = None  # of a GeoJSON feature
    notes: Findings = field(default_factory=Findings)

    def find_images(self, names: Sequence[str]) -> Images:
        """The folder that the user gave, or else the one near the labels that holds these names."""
        if len(self.images) > 1:
            raise EovError("this format takes one --images folder")
        return Images(self.images[0] if self.images else guess_image_folder(self.path, names))

    def media(self, file: str | Path, declared: Size = (0, 0), **details: Any) -> Media | None:
        """A file with the size that its header gives; None, with a note, if that cannot be read."""
        from PIL import Image

        media = Media(**{"path": os.path.abspath(file), "sensor": self.sensor, **details})
        try:
            with Image.open(file) as image:
                size = image.size
        except OSError as error:
            self.notes.add("skipped, unreadable image", error)
            return None
        if all(declared) and declared != size:
            self.notes.add(
                "size differs from the label's; coordinates kept", f"{file}: {size}, not {declared}"
            )
        return media.model_copy(update={"size": size})

    def image(self, images: Images, name: str, where: object, declared: Size = (0, 0)) -> Media | None:
        """The medium that a label names; None, with a note, if there is none."""
        if file := images.find(name):
            return self.media(file, declared)
        self.notes.add("skipped, label without an image", f"{where}: no {name} in {images.folder}")
        return None

    def note_unlabelled(self, images: Images) -> None:
        for file in images.unused():
            self.notes.add("skipped, image without a label", file)


@contextlib.contextmanager
def expecting(form: str, where: object) -> Iterator[None]:
    """Turns a failure to read some input into a message with its place and the expected form."""
    try:
        yield
    except ValidationError as error:
        raise EovError(f"{where}: {explain(error)}; expected {form}") from None
    except KeyError as error:
        raise EovError(f"{where}: {error} is missing; expected {form}") from None
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise EovError(f"{where}: {error}; expected {form}") from None


def read_text(file: str | Path) -> str:
    with expecting("UTF-8 text", file):
        return Path(file).read_text(encoding="utf-8-sig")


def read_json(file: str | Path) -> Any:
    with expecting("JSON", file):
        return json.loads(read_text(file))


def with_all_classes(records: Iterable[Record]) -> Iterator[Record]:
    """For sets that label exhaustively but list no classes: each record gets those seen anywhere."""
    lines, classes = [], set[str]()
    for record in records:
        lines.append(record.to_json())  # a tenth of the memory of the record
        classes.update(thing.label for thing in record.objects)
    update = {"classes": tuple(sorted(classes))}
    return (Record.model_validate_json(line).model_copy(update=update) for line in lines)
