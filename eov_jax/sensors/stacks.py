"""Bands of numbers with what their file says of them, whether in a raster or in an array."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from PIL import Image

from eov_jax.errors import EovError
from eov_jax.sensors.media import Media, Units
from eov_jax.slis.shapes import Box, Size

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

    from eov_jax.sensors.georeference import Georeference

_UNTAGGED_NODATA = -9999


@dataclass(frozen=True)
class Band:
    """One band of a stack. A `scale` of None means that nothing ties its numbers to a physical quantity."""

    stack: "Stack"
    index: int
    name: str = ""
    units: Units | None = None
    scale: float | None = None
    offset: float = 0.0
    zero_is_nodata: bool = False

    @property
    def is_picture(self) -> bool:
        """Whether its numbers are already 8-bit brightness."""
        return self.stack.dtype == np.uint8 and self.scale is None and self.units != "decibels"

    def read(self, box: Box, size: Size) -> "Float[np.ndarray, 'height width']":
        """Measurements, with NaN wherever there are none."""
        stored = self.stack.read(self.index, box, size)
        numbers = np.ma.getdata(stored)
        with np.errstate(over="ignore", invalid="ignore"):
            values = (np.abs(numbers) if numbers.dtype.kind == "c" else numbers).astype(np.float32)
            missing = np.ma.getmaskarray(stored)
            if numbers.dtype.kind not in "ub":
                missing = missing | (values == _UNTAGGED_NODATA) | (np.abs(values) > 1e38)
            if self.zero_is_nodata:
                missing = missing | (values == 0)
            if self.scale is not None:
                values = (values * np.float64(self.scale) + self.offset).astype(np.float32)
        values[missing] = np.nan
        return values


class Stack(Protocol):
    name: str
    size: Size
    dtype: np.dtype
    bands: tuple[Band, ...]  # all that the file has; an alpha band is named "alpha"
    palette: "UInt8[np.ndarray, 'values 3'] | None"
    date: str | None
    georeference: "Georeference | None"

    def read(self, index: int, box: Box, size: Size) -> np.ndarray:
        """One band's stored numbers within `box`, resampled to `size`; a masked array if some are nodata."""


class ArrayStack:
    """An array with its bands first or last."""

    palette: "UInt8[np.ndarray, 'values 3'] | None" = None
    date: str | None = None
    georeference: "Georeference | None" = None

    def __init__(self, array: np.ndarray, media: Media) -> None:
        self.name = media.name
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buifc":
            raise EovError(f"{self.name} is an array of {array.dtype} with shape {array.shape}, not an image")
        self._array = array[None] if array.ndim == 2 else array
        if array.ndim == 3 and has_bands_last(array.shape, media):
            self._array = array.transpose(2, 0, 1)
        self.size = self._array.shape[2], self._array.shape[1]
        self.dtype = array.dtype
        self.bands: tuple[Band, ...] = tuple(Band(self, index) for index in range(len(self._array)))

    def read(self, index: int, box: Box, size: Size) -> np.ndarray:
        x1, y1, x2, y2 = box
        if (x2 - x1, y2 - y1) == size and x1 % 1 == y1 % 1 == 0:
            return self._array[index, int(y1) : int(y2), int(x1) : int(x2)]
        values = Band(self, index).read((0, 0, *self.size), self.size)
        return np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR, box))


def has_bands_last(shape: tuple[int, ...], media: Media) -> bool:
    count = len(media.bands or ())
    return shape[-1] == count or (shape[0] != count and shape[-1] <= max(shape[0], 4))
