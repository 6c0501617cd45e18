"""A record: one scene and the facts known about it, in pixels of its first medium."""

from typing import Literal

from eov_jax.config import Settings
from eov_jax.sensors.media import Media

RECORD_VERSION = 1


class RunLengths(Settings):
    """A mask in COCO's compressed form."""

    size: tuple[int, int]  # height, width
    counts: str


class Object(Settings):
    """One thing on the ground, with whichever geometry is known."""

    label: str
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2
    rotated_box: tuple[float, float, float, float, float, float, float, float] | None = None
    point: tuple[float, float] | None = None
    polygons: tuple[tuple[float, ...], ...] = ()  # flat outlines; the mask is their union, less `holes`
    holes: tuple[tuple[float, ...], ...] = ()
    rle: RunLengths | None = None
    phrases: tuple[str, ...] = ()  # given referring phrases, each true of this object alone
    crowd: bool = False  # a region of uncounted objects of this class


class LabelMap(Settings):
    """A raster of class values on the scene's grid."""

    media: Media
    classes: dict[int, str]  # values not listed are background
    ignore: tuple[int, ...] = ()  # values that mean "not labelled"


class Turn(Settings):
    role: Literal["system", "user", "assistant"]
    content: str | tuple[str | Object, ...]
    task: str | None = None  # on an assistant turn: how it is scored; "vqa" by default
    group: str | None = None  # on an assistant turn: the benchmark's own question type


class Record(Settings):
    version: int = RECORD_VERSION
    id: str = ""
    dataset: str = ""
    media: tuple[Media, ...]
    labels: tuple[str, ...] = ()  # of the whole scene
    multi_label: bool = False  # the set gives scenes several labels, even if this one has one
    label_choices: tuple[str, ...] = ()  # every scene label that the set uses
    objects: tuple[Object, ...] = ()
    classes: tuple[str, ...] | None = None  # labelled exhaustively here; by default those of `objects`
    label_map: LabelMap | None = None
    change_map: LabelMap | None = None  # what differs between the first date and the last
    captions: tuple[str, ...] = ()
    conversations: tuple[tuple[Turn, ...], ...] = ()
    written_by: str | None = None  # the model that wrote the text, if one did
