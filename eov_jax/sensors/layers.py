"""Opens each medium with the reader that suits it. A layer is one sensor at one date, on its own grid."""

import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from PIL import Image

from eov_jax.config import Sensor, SensorRecipe
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Panel
from eov_jax.sensors.measured import MeasuredLayer, described_bands
from eov_jax.sensors.media import PICTURE_SUFFIXES, VIDEO_SUFFIXES, Limits, Media
from eov_jax.sensors.pictures import PictureLayer, check_size, file_version, open_picture
from eov_jax.sensors.products import band_files
from eov_jax.sensors.stacks import ArrayStack, Stack
from eov_jax.sensors.video import VideoLayer
from eov_jax.slis.shapes import Size, Window

if TYPE_CHECKING:
    from eov_jax.sensors.georeference import Georeference
    from eov_jax.sensors.tones import Pixels

_PICTURE_STARTS = (b"\xff\xd8", b"\x89PNG", b"BM", b"GIF8")
_VIDEO_STARTS = (b"\x1a\x45\xdf\xa3", b"RIFF", b"\x00\x00\x01\xba", b"\x47\x40")
_GDAL_TAGS = {33550, 33922, 34264, 34735, 42112, 42113, 50844}  # georeference, metadata and nodata
_PLAIN_TIFF_PIXELS = 4096 * 4096


class Layer(Protocol):
    media: Media
    size: Size
    panels: tuple[Panel, ...]
    sensor: Sensor | None
    date: str | None

    @property
    def georeference(self) -> "Georeference | None": ...

    def read(self, window: Window, size: Size) -> "list[Pixels]":
        """Each panel within `window`, reduced to `size`."""


def open_layers(media: Sequence[Media], recipe: SensorRecipe, limits: Limits) -> list[Layer]:
    """A layer for each medium, except that files of one band each, given in a row, form one together."""
    layers: list[Layer] = []
    for medium in media:
        layer = _open(fetched(medium), recipe, limits)
        check_size(medium, layer.size)
        if layers and (joined := _join(layers[-1], layer, recipe)):
            layers[-1] = joined
        else:
            layers.append(layer)
    return layers


def fetched(media: Media) -> Media:
    """The medium with a local path, or with its content in memory."""
    if media.content is None and "://" in media.name:
        if not media.name.startswith(("gs://", "s3://")):
            raise EovError(f"{media.name} is an address: download the file first")
        from etils import epath

        return media.model_copy(update={"content": epath.Path(media.name).read_bytes()})
    if media.content is None or isinstance(media.content, bytes | dict | np.ndarray | Image.Image):
        return media
    return media.model_copy(update={"content": np.asarray(media.content)})


def kind_of(media: Media) -> Literal["picture", "video", "stack", "folder"]:
    content = media.content
    if isinstance(content, np.ndarray):
        if content.ndim == 4 or media.fps is not None:
            return "video"
        is_plain = content.dtype == np.uint8 and content.ndim > 1 and content.shape[2:] in ((), (3,), (4,))
        return "picture" if is_plain and content.size and not np.ma.isMaskedArray(content) else "stack"
    if isinstance(content, Image.Image) or (content is None and media.suffix in PICTURE_SUFFIXES):
        return "picture"
    if (content := media.file_bytes) is None:
        if media.content is not None or os.path.isdir(file_version(media.name)[0]):
            return "folder"
        with open(media.name, "rb") as file:
            content = file.read(12)
    if content.startswith(_PICTURE_STARTS) or content[8:12] == b"WEBP":
        return "picture"
    if media.suffix in VIDEO_SUFFIXES or content.startswith(_VIDEO_STARTS) or content[4:8] == b"ftyp":
        return "video"
    return "picture" if content.startswith((b"II*\0", b"MM\0*")) and _is_plain_tiff(media) else "stack"


def open_stack(media: Media, limits: Limits) -> Stack:
    """The stored numbers of any still."""
    if isinstance(media.content, np.ndarray | Image.Image):
        return ArrayStack(np.asanyarray(media.content), media)
    from eov_jax.sensors.rasters import RasterStack

    return RasterStack(media, limits)


def _open(media: Media, recipe: SensorRecipe, limits: Limits) -> Layer:
    may_be_raster = media.content is None and media.suffix not in PICTURE_SUFFIXES
    if may_be_raster and (layer := _open_measured_file(file_version(media.name), media, recipe, limits)):
        return layer
    kind = kind_of(media)
    if kind == "video":
        return VideoLayer(media, recipe, limits)
    if kind == "picture" and not _is_described(media):
        return PictureLayer(media, recipe, limits)
    return _open_product(media, recipe, limits) if kind == "folder" else _measure(media, recipe, limits)


def _open_product(media: Media, recipe: SensorRecipe, limits: Limits) -> Layer:
    first, *others = open_layers(band_files(media), recipe, limits)
    if others or not isinstance(first, MeasuredLayer):
        odd = (others or [first])[0].media.name
        raise EovError(f"{odd} is not one band of the same ground and date as the rest of its folder")
    return MeasuredLayer(first.bands, media, recipe)


@functools.lru_cache(maxsize=4096)
def _open_measured_file(version: object, media: Media, recipe: SensorRecipe, limits: Limits) -> Layer | None:
    """Kept, so that training on windows of a large file fits its stretch once. It holds no pixels."""
    return _measure(media, recipe, limits) if kind_of(media) == "stack" else None


def _measure(media: Media, recipe: SensorRecipe, limits: Limits) -> MeasuredLayer:
    return MeasuredLayer(described_bands(open_stack(media, limits), media), media, recipe)


def _is_described(media: Media) -> bool:
    """Whether the numbers are said to be something other than brightness."""
    return (
        any(value is not None for value in (media.bands, media.scale, media.offset))
        or media.units == "decibels"
    )


def _is_plain_tiff(media: Media) -> bool:
    try:
        with open_picture(media, Limits(picture_pixels=_PLAIN_TIFF_PIXELS)) as image:
            tags = getattr(image, "tag_v2", {})
            bits = tags.get(258, (1,))
            return not _GDAL_TAGS & set(tags) and max(bits) <= 8 and len(bits) == len(image.getbands())
    except EovError:
        return False


def _join(first: Layer, second: Layer, recipe: SensorRecipe) -> Layer | None:
    if not (isinstance(first, MeasuredLayer) and isinstance(second, MeasuredLayer)):
        return None
    bands = (*first.bands, *second.bands)
    names = {band.name for band in bands}
    are_band_files = all(band.name and len(band.stack.bands) == 1 for band in bands) and len(names) == len(
        bands
    )
    same_sensor = first.media.sensor == second.media.sensor and (first.sensor == "sar") == (
        second.sensor == "sar"
    )
    if not (are_band_files and same_sensor and first.date == second.date):
        return None
    if first.georeference and second.georeference:
        from eov_jax.sensors.alignment import has_same_extent

        if not has_same_extent(first.georeference, second.georeference):
            return None
    elif first.size[0] * second.size[1] != first.size[1] * second.size[0]:
        return None
    return MeasuredLayer(bands, first.media, recipe)
