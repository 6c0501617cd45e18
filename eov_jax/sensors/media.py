"""One input as a user or a record describes it."""

import os
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from eov_jax.config import Sensor, Settings
from eov_jax.errors import EovError, explain
from eov_jax.slis.shapes import Size

Units = Literal["amplitude", "power", "decibels", "reflectance"]

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts")
_STORED_DATE = re.compile(r"\d{4}(-(0[1-9]|1[0-2]))?|t\d+")


class Media(Settings):
    """A file, a product folder or pixels in memory. What is left unset is read from the file."""

    path: str | None = None
    content: Any = Field(
        default=None, exclude=True, repr=False
    )  # bytes, files by name, a PIL image or an array
    sensor: Sensor | None = None
    size: tuple[PositiveInt, PositiveInt] | None = None  # width, height
    date: str | None = None  # a year, month, day or time; or a place in a series, as "t1"
    bands: tuple[str, ...] | None = (
        None  # each band's name in the file's order; a preset; or "red=48" choices
    )
    units: Units | None = None
    scale: PositiveFloat | None = None  # a measurement is the stored number times `scale`, plus `offset`
    offset: float | None = None
    fps: PositiveFloat | None = None  # of a video given as an array of frames
    seconds: NonNegativeFloat | None = None  # makes a picture one frame of a video

    @field_validator("bands", mode="before")
    @classmethod
    def _split_bands(cls, bands: Any) -> Any:
        return bands.replace(",", " ").split() if isinstance(bands, str) else bands

    @field_validator("date", mode="before")
    @classmethod
    def _spell_date(cls, date: Any) -> str | None:
        return None if date is None else standard_date(str(date))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is None and self.content is None:
            raise ValueError("media needs a path")
        return self

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.path or ("the file" if isinstance(self.content, bytes) else "the image")

    @property
    def file_bytes(self) -> bytes | None:
        """The file itself, where `content` is its bytes, or those of it and its sidecars by name."""
        if isinstance(self.content, dict):
            return self.content.get(os.path.basename(self.name))
        return self.content if isinstance(self.content, bytes) else None

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.path or "")[1].lower()


@dataclass(frozen=True)
class Limits:
    """The most that one medium may hold. Each is checked before anything is decoded."""

    pixels: int = 40_000_000_000  # of a raster, which is read a window at a time
    picture_pixels: int = 178_000_000  # of a picture, or of a video's sampled frames, which are decoded whole
    bands: int = 1024
    frames: int = 1_000_000  # in a video file

    def check(self, name: str, what: str, count: int) -> None:
        if count > (limit := getattr(self, what)):
            raise EovError(f"{name} has {count:,} {what.split('_')[-1]}, and the limit is {limit:,}")

    def check_picture(self, name: str, size: Size, frames: int = 1) -> None:
        self.check(name, "pixels", size[0] * size[1])
        self.check(name, "picture_pixels", size[0] * size[1] * frames)


def as_media(inputs: Any, sensor: Any = None, **described: Any) -> list[Media]:
    """Media from a path, bytes, a PIL image, an array, a `Media`, or a list of them.

    The keywords are fields of `Media`, and fill in what an input leaves unset. Each but `bands` and `size`
    may be a list with a value for each input.
    """
    items = [] if inputs is None else list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    columns = {}
    for key, value in {"sensor": sensor, **described}.items():
        one_each = isinstance(value, list | tuple) and key not in ("bands", "size")
        columns[key] = list(value) if one_each else [value] * len(items)
        if len(columns[key]) != len(items):
            raise EovError(
                f"{key} has {len(value)} values for {len(items)} inputs: give one, or one for each"
            )
    return [
        _describe(item, {key: column[i] for key, column in columns.items()}) for i, item in enumerate(items)
    ]


def _describe(item: Any, fields: dict[str, Any]) -> Media:
    if isinstance(item, Media):
        fields |= {key: value for key, value in item if value is not None}
    elif isinstance(item, str | os.PathLike):
        fields["path"] = os.fspath(item)
    elif isinstance(item, bytes) or hasattr(item, "__array_interface__") or hasattr(item, "__array__"):
        fields["content"] = item
    else:
        raise EovError(f"an input is a path, bytes, a PIL image or an array, not {type(item).__name__}")
    try:
        return Media(**fields)
    except ValidationError as error:
        raise EovError(f"{fields.get('path') or 'the image'}: {explain(error)}") from None


def standard_date(text: str) -> str:
    """A date in ISO's spelling, so that dates sort. Refuses one whose day and month could be swapped."""
    text = text.strip()
    if _STORED_DATE.fullmatch(text.lower()):
        return text.lower()
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _parse_date(text)
    if offset := moment.utcoffset():
        moment -= offset
    return moment.replace(tzinfo=None).isoformat(timespec="seconds").removesuffix("T00:00:00")


def _parse_date(text: str) -> datetime:
    from dateutil import parser

    day_may_lead = not re.match(r"\d{4}", text)
    try:  # two defaults expose a missing part, and two orders an ambiguous one
        first = parser.parse(text, default=datetime(2000, 1, 1))
        second = parser.parse(text, default=datetime(2004, 3, 3), dayfirst=day_may_lead)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a date: write it as 2019-06-01, 2019 or t1") from None
    if first != second:
        raise ValueError(f"{text!r} can be read as more than one date: write it as 2019-06-01")
    return first


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts t2 before t10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]
