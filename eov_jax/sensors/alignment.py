"""Brings a georeferenced raster onto another's grid."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from eov_jax.errors import EovError
from eov_jax.sensors.georeference import Georeference, Points
from eov_jax.slis.shapes import Size, Window

if TYPE_CHECKING:
    from eov_jax.sensors.layers import Layer
    from eov_jax.sensors.tones import Pixels

_CELLS = 16  # a warp is exact at the corners of this many cells a side, and bilinear within each
_SAME_PIXEL = 0.01


class Warp:
    """From the pixels of `source` to those of `target`. Refuses a pair with no ground in common."""

    def __init__(self, source: Georeference, target: Georeference) -> None:
        self._source, self._target = source, target
        lattice = _lattice((0, 0, *target.size))
        in_source = carry(lattice, target, source)
        self.is_identity = source.size == target.size and np.allclose(in_source, lattice, 0, _SAME_PIXEL)
        if self.is_identity or _any_within(in_source, source.size):
            return
        if not _any_within(carry(_lattice((0, 0, *source.size), 256), source, target), target.size):
            raise EovError(f"{source.name} and {target.name} do not overlap on the ground")

    def apply(
        self,
        read: Callable[[Window, Size], list[np.ndarray]],
        window: Window,
        size: Size,
        classes_fill: int | None = None,
    ) -> list[np.ndarray] | None:
        """What `read` gives of the source, in `window` of the target; None if the source is not there.

        With `classes_fill` the values are classes, which are never blended.
        """
        corners = carry(_lattice(window), self._target, self._source)
        known = corners[np.isfinite(corners).all(1)]
        if not known.size:
            return None
        step = 1.0
        if classes_fill is None:  # a finer source is averaged down first
            step = max(1.0, math.sqrt(np.ptp(known, axis=0).prod() / math.prod(size)) / math.sqrt(2))
        start = np.clip(np.floor(known.min(0) - step), 0, self._source.size).astype(int)
        stop = np.clip(np.ceil(known.max(0) + step), 0, self._source.size).astype(int)
        if (stop <= start).any():
            return None
        read_size = np.ceil((stop - start) / step).astype(int)
        mesh = _mesh((corners - start) * read_size / (stop - start), size)
        method = Image.Resampling.BILINEAR if classes_fill is None else Image.Resampling.NEAREST
        parts = read((*start.tolist(), *stop.tolist()), tuple(read_size.tolist()))
        images = (Image.fromarray(part) for part in parts)
        return [
            np.asarray(im.transform(size, Image.Transform.MESH, mesh, method, fillcolor=classes_fill))
            for im in images
        ]


class AlignedLayer:
    """A layer as it appears on the grid of `first`."""

    def __init__(self, layer: "Layer", first: "Layer", warp: Warp) -> None:
        self._layer, self._warp = layer, warp
        self.media, self.sensor, self.date = layer.media, layer.sensor, layer.date
        self.size, self.georeference = first.size, first.georeference
        self.panels = tuple(replace(panel, size=first.size) for panel in layer.panels)

    def read(self, window: Window, size: Size) -> "list[Pixels]":
        blank = [np.zeros((size[1], size[0], 3), np.uint8)] * len(self.panels)
        return self._warp.apply(self._layer.read, window, size) or blank


def warp_between(source: Georeference, target: Georeference) -> Warp | None:
    """None if there is nothing to move, or if only one of the two says what its coordinates are."""
    is_same = source.transform and (source.size, source.profile) == (target.size, target.profile)
    if is_same or (source.crs is None) != (target.crs is None):
        return None
    warp = Warp(source, target)
    return None if warp.is_identity else warp


def has_same_extent(first: Georeference, second: Georeference) -> bool:
    """To within half a pixel of the coarser grid."""
    fine, coarse = sorted((first, second), key=lambda grid: grid.size, reverse=True)
    corners = carry(_lattice((0, 0, *fine.size), 1), fine, coarse)
    return np.allclose(corners, _lattice((0, 0, *coarse.size), 1), 0, 0.5)


def carry(pixels: Points, source: Georeference, target: Georeference) -> Points:
    return target.to_pixels(source.to_map(pixels), source.crs)


def _lattice(window: Window, cells: int = _CELLS) -> Points:
    x1, y1, x2, y2 = window
    return np.stack(np.meshgrid(np.linspace(x1, x2, cells + 1), np.linspace(y1, y2, cells + 1)), -1).reshape(
        -1, 2
    )


def _any_within(points: Points, size: Size) -> bool:
    return bool(((points > _SAME_PIXEL) & (points < np.subtract(size, _SAME_PIXEL))).all(1).any())


def _mesh(corners: Points, size: Size) -> list[tuple[Window, list[float]]]:
    """Pillow's cells: a box of whole output pixels, and its source corners anticlockwise from top left."""
    grid = corners.reshape(_CELLS + 1, _CELLS + 1, 2)
    xs, ys = (np.unique(np.linspace(0, length, _CELLS + 1).round().astype(int)).tolist() for length in size)
    for axis, edges, length in ((1, xs, size[0]), (0, ys, size[1])):  # move the corners to those whole pixels
        places = np.array(edges) * _CELLS / length
        cells = np.minimum(places.astype(int), _CELLS - 1)
        shares = np.expand_dims(places - cells, (0, 2) if axis else (1, 2))
        grid = grid.take(cells, axis) * (1 - shares) + grid.take(cells + 1, axis) * shares
    quads = np.concatenate([grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]], axis=-1)
    rows, columns = np.nonzero(np.isfinite(quads).all(-1))
    return [
        ((xs[c], ys[r], xs[c + 1], ys[r + 1]), quads[r, c].tolist())
        for r, c in zip(rows, columns, strict=True)
    ]
