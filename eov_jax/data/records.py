"""A record: one scene and the facts known about it, in pixels of its first medium."""

import os
from collections.abc import Callable, Iterable
from typing import Annotated, Literal, Self

from etils import epath
from pydantic import (
    AfterValidator,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from eov_jax.config import Settings
from eov_jax.data.files import folder_of, staged
from eov_jax.errors import EovError, check_version, explain
from eov_jax.sensors.media import Media

RECORD_VERSION = 1


def _check_text(text: str) -> str:
    if not text.strip():
        raise ValueError("the text is blank")
    return text


Text = Annotated[str, AfterValidator(_check_text)]


class RunLengths(Settings):
    """A mask in COCO's compressed form."""

    size: tuple[PositiveInt, PositiveInt]  # height, width
    counts: str

    @property
    def pixels(self) -> int:
        """How many the runs cover, or -1 if one is impossible. COCO's decoder does not check."""
        runs: list[int] = []
        value = shift = 0
        for character in self.counts:
            bits = ord(character) - 48
            value, shift = value | (bits & 31) << shift, shift + 5
            if not 0 <= bits < 64 or shift > 35:
                return -1
            if not bits & 32:  # the number's last character, which holds its sign
                runs.append(value - (1 << shift if bits & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
                value = shift = 0
        return sum(runs) if min(runs, default=0) >= 0 else -1


class Object(Settings):
    """One thing on the ground, with whichever geometry is known."""

    label: str
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2
    rotated_box: tuple[float, float, float, float, float, float, float, float] | None = None
    point: tuple[float, float] | None = None
    polygons: tuple[tuple[float, ...], ...] = ()  # flat outlines; the mask is their union, less `holes`
    holes: tuple[tuple[float, ...], ...] = ()
    rle: RunLengths | None = None
    phrases: tuple[Text, ...] = ()  # given referring phrases, each true of this object alone
    crowd: bool = False  # a region of uncounted objects of this class
    difficult: bool = False  # marked so by the set; DOTA's and VOC's scorers neither count nor punish it

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.box and (self.box[0] > self.box[2] or self.box[1] > self.box[3]):
            raise ValueError(f"box {list(self.box)} must be [x1, y1, x2, y2] with x1 <= x2 and y1 <= y2")
        for outline in self.polygons + self.holes:
            if len(outline) < 6 or len(outline) % 2:
                raise ValueError("a polygon must be [x1, y1, x2, y2, x3, y3, ...], with 3 corners or more")
        return self


class LabelMap(Settings):
    """A raster of class values on the scene's grid."""

    media: Media
    classes: dict[int, Text]  # values not listed are background
    ignore: tuple[int, ...] = ()  # values that mean "not labelled"


class Turn(Settings):
    role: Literal["system", "user", "assistant"]
    content: str | tuple[str | Object, ...]
    task: str | None = None  # on an assistant turn: how it is scored; "vqa" by default
    group: str | None = None  # on an assistant turn: the benchmark's own question type


def check_turns(turns: tuple[Turn, ...], unanswered: bool = False) -> tuple[Turn, ...]:
    roles = [turn.role for turn in turns]
    spoken = roles[1:] if roles[:1] == ["system"] else roles
    if unanswered and spoken[-1:] == ["user"]:
        spoken = [*spoken, "assistant"]
    if not spoken or spoken != ["user", "assistant"] * (len(spoken) // 2):
        raise ValueError(
            f"the roles are {roles}, but after an optional system turn, "
            "user and assistant must alternate and end in an answer"
        )
    return turns


# The context of a validation says whether a last question may go unanswered.
Turns = Annotated[
    tuple[Turn, ...], AfterValidator(lambda turns, info: check_turns(turns, bool(info.context)))
]


class Record(Settings):
    version: int = RECORD_VERSION
    id: str = ""
    dataset: str = ""
    media: tuple[Media, ...]
    labels: tuple[Text, ...] = ()  # of the whole scene
    multi_label: bool = False  # the set gives scenes several labels, even if this one has one
    label_choices: tuple[str, ...] = ()  # every scene label that the set uses
    objects: tuple[Object, ...] = ()
    classes: tuple[str, ...] | None = None  # labelled exhaustively here; by default those of `objects`
    label_map: LabelMap | None = None
    change_map: LabelMap | None = None  # what differs between the first date and the last
    captions: tuple[Text, ...] = ()
    conversations: tuple[Turns, ...] = ()
    written_by: str | None = None  # the model that wrote the text, if one did

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        check_version("the record", version, RECORD_VERSION)
        return version

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.media and (self.labels or self.objects or self.captions or self.label_map):
            raise ValueError("labels, objects and captions need media to describe")
        if self.change_map and len(self.media) < 2:
            raise ValueError("a change map needs media of two dates or more")
        if not all(thing.label.strip() for thing in self.objects):
            raise ValueError("every object needs a label")
        if self.label_choices and not set(self.labels) <= set(self.label_choices):
            raise ValueError(f"the labels {list(self.labels)} are not all among `label_choices`")
        return self

    @property
    def all_media(self) -> list[Media]:
        """The scene's media, then the rasters of its maps."""
        return [*self.media, *(raster.media for raster in (self.label_map, self.change_map) if raster)]

    def map_media(self, change: Callable[[Media], Media]) -> "Record":
        """A copy with `change` applied to each of `all_media`, in that order."""
        update: dict[str, object] = {"media": tuple(change(media) for media in self.media)}
        for key in ("label_map", "change_map"):
            if raster := getattr(self, key):
                update[key] = raster.model_copy(update={"media": change(raster.media)})
        return self.model_copy(update=update)

    def to_json(self) -> str:
        """One line, with the version and no other default."""
        fields = self.model_dump_json(exclude_defaults=True, exclude={"version"})
        return f'{{"version":{RECORD_VERSION},{fields[1:]}'


def parse_record(line: bytes | str, where: str, unanswered: bool = False) -> Record:
    try:
        return Record.model_validate_json(line, context=unanswered)
    except ValidationError as error:
        cause = explain(error).replace(" at line 1 column", " at column")
        raise EovError(
            f'{where}: {cause}. A record is one line of JSON such as {{"media": [{{"path": "1.jpg"}}], '
            '"labels": ["port"]}; `eov data import` converts other formats'
        ) from None
    except EovError as error:
        raise EovError(f"{where}: {error}") from None


def write_records(path: epath.PathLike, records: Iterable[Record]) -> int:
    """Writes all of the records or, if anything fails, nothing. Returns their number.

    An absolute media path becomes relative to the file if the two lie under one top-level folder;
    a relative one is taken to be relative to the file already.
    """
    folder = folder_of(path)
    top = os.sep.join(folder.split(os.sep)[:2]) + os.sep

    def relative(media: Media) -> Media:
        if media.path is None:
            raise EovError(f"{path}: pixels in memory cannot be written to a record; save them to a file")
        if not (os.path.isabs(media.path) and media.path.startswith(top)):
            return media
        return media.model_copy(update={"path": os.path.relpath(media.path, folder)})

    count = 0
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        for record in records:
            file.write(record.map_media(relative).to_json() + "\n")
            count += 1
    return count
