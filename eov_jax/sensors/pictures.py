"""Ordinary pictures, through Pillow. Training reads these the most, so their path is short."""

import io
import logging
import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, ImageOps

from eov_jax.config import SensorRecipe
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Panel
from eov_jax.sensors.measured import MeasuredLayer, described_bands
from eov_jax.sensors.media import Limits, Media
from eov_jax.sensors.stacks import ArrayStack, Stack
from eov_jax.slis.shapes import Size, Window

if TYPE_CHECKING:
    from eov_jax.sensors.georeference import Georeference
    from eov_jax.sensors.tones import Pixels

CACHE_BYTES = 256 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `Limits` is the guard
# What Pillow says of a TIFF that it cannot read is noise: rasterio gets the file next.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)


class PictureLayer:
    """A picture file, a PIL image or an 8-bit array, decoded whole and once."""

    def __init__(self, media: Media, recipe: SensorRecipe, limits: Limits) -> None:
        self.media, self._recipe, self._limits = media, recipe, limits
        self.sensor, self.date = media.sensor, media.date
        self._pixels: Pixels | None = None
        if isinstance(media.content, np.ndarray):
            self.size = media.content.shape[1], media.content.shape[0]
        elif media.size is not None:
            self.size = media.size
        else:
            with open_picture(media, limits) as image:
                self.size = _upright_size(image)
        self.panels: tuple[Panel, ...] = (Panel(self.size, seconds=media.seconds),)

    def read(self, window: Window, size: Size) -> "list[Pixels]":
        if self._pixels is None:  # not a cached_property, whose lock in Python 3.11 spans all instances
            self._pixels = self._load()
        x1, y1, x2, y2 = window
        return [shrink(self._pixels[y1:y2, x1:x2], size)]

    @cached_property
    def georeference(self) -> "Georeference | None":
        """From a world file or GDAL's .aux.xml beside the picture."""
        if isinstance(self.media.content, dict):
            return _open_raster(self.media, self._limits).georeference
        if self.media.content is not None or self.media.path is None:
            return None
        stem, suffix = os.path.splitext(self.media.path)
        endings = (f"{suffix}.aux.xml", f"{suffix}w", f"{suffix[:2]}{suffix[-1:]}w", ".wld")
        if not any(
            os.path.exists(stem + spelling) for end in endings for spelling in (end.lower(), end.upper(), end)
        ):
            return None
        return _open_raster(self.media, self._limits).georeference

    def _load(self) -> "Pixels":
        if self.media.content is not None or self.media.path is None:
            pixels = self._decode()
        else:
            key = (file_version(self.media.path), self.sensor, self._recipe)
            if (cached := _CACHE.get(key)) is None:
                _CACHE.put(key, cached := self._decode())
            pixels = cached
        check_size(self.media, (pixels.shape[1], pixels.shape[0]))
        return pixels

    def _decode(self) -> "Pixels":
        content = self.media.content
        if isinstance(content, np.ndarray) and content.shape[2:] == (3,):
            return content
        with open_picture(self.media, self._limits) as image:
            is_deep = any(";16B" in str(tile.args) for tile in getattr(image, "tile", ()))
            if is_deep and (image.mode != "I;16" or image.has_transparency_data):  # Pillow would keep 8 bits
                return self._stretched(_open_raster(self.media, self._limits))
            if image.mode.startswith(("I", "F")):
                return self._stretched(ArrayStack(np.asarray(ImageOps.exif_transpose(image)), self.media))
            upright = ImageOps.exif_transpose(image)
            if not upright.has_transparency_data:
                return np.asarray(upright if upright.mode == "RGB" else upright.convert("RGB"))
            pixels = np.asarray(upright.convert("RGBA"))
            if not pixels[..., 3].any():
                raise EovError(f"{self.media.name} has no data: every pixel is transparent")
            return pixels[..., :3] * (pixels[..., 3:] > 0)

    def _stretched(self, stack: Stack) -> "Pixels":
        layer = MeasuredLayer(described_bands(stack, self.media), self.media, self._recipe)
        return layer.read((0, 0, *stack.size), stack.size)[0]


@contextmanager
def open_picture(media: Media, limits: Limits) -> Iterator[Image.Image]:
    """The picture with only its header read. A failure to decode it inside the block names the file."""
    content = media.content
    try:
        if content is None or isinstance(content, bytes | dict):
            with Image.open(
                media.name if content is None else io.BytesIO(media.file_bytes or b""), formats=_FORMATS
            ) as image:
                limits.check_picture(media.name, image.size)
                yield image
        else:
            yield content if isinstance(content, Image.Image) else Image.fromarray(content)
    except FileNotFoundError:
        raise EovError(f"{media.name} does not exist") from None
    except Image.UnidentifiedImageError:
        raise EovError(f"{media.name} is not a picture, or is cut short") from None
    except Image.DecompressionBombError:
        raise EovError(
            f"{media.name} has too many pixels to decode whole: save it as a tiled GeoTIFF"
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise EovError(f"{media.name} cannot be read: {error}") from None


def shrink(pixels: "Pixels", size: Size) -> "Pixels":
    if pixels.shape[1::-1] == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BOX))


def check_size(media: Media, size: Size) -> None:
    if media.size not in (None, size):
        stated = " x ".join(map(str, media.size or ()))
        raise EovError(f"{media.name} is {size[0]} x {size[1]} pixels, but its `size` says {stated}")


def file_version(path: str) -> tuple[str, int, int, int]:
    """A cache key that changes when the file does."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise EovError(f"{path} does not exist") from None
    return path, status.st_ino, status.st_size, status.st_mtime_ns


def _upright_size(image: Image.Image) -> Size:
    if image.format == "TIFF":  # Pillow has turned it already
        return image.size
    # Not `image.getexif()`, which decodes a whole PNG in case a tag follows the pixels.
    is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size[::-1] if is_turned else image.size


def _open_raster(media: Media, limits: Limits) -> Stack:
    from eov_jax.sensors.rasters import RasterStack

    return RasterStack(media, limits)


class _PictureCache:
    """The pictures used last, up to `CACHE_BYTES`."""

    def __init__(self) -> None:
        self._pictures: OrderedDict[object, Pixels] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: object) -> "Pixels | None":
        with self._lock:
            if key in self._pictures:
                self._pictures.move_to_end(key)
            return self._pictures.get(key)

    def put(self, key: object, pixels: "Pixels") -> None:
        pixels.flags.writeable = False  # readers share it
        with self._lock:
            if key not in self._pictures and pixels.nbytes <= CACHE_BYTES:
                self._pictures[key] = pixels
                self._bytes += pixels.nbytes
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._pictures.popitem(last=False)[1].nbytes


_CACHE = _PictureCache()
