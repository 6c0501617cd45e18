"""R-RLE: a mask max-pooled to a small grid, each row of which is run-length encoded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .shapes import Box, Shape

if TYPE_CHECKING:
    from jaxtyping import Bool

Run = tuple[bool, int]  # value, length


def pool(shape: Shape, frame: Box, grid: int) -> "Bool[np.ndarray, 'grid grid']":
    """Lays a grid over `frame`; a cell is set if any of the mask's pixels in it is."""
    assert shape.cells is not None
    x1, y1, x2, y2 = shape.coordinates
    rows = _membership(shape.cells.shape[0], (y1, y2), grid, (frame[1], frame[3]))
    columns = _membership(shape.cells.shape[1], (x1, x2), grid, (frame[0], frame[2]))
    return _any_member(_any_member(shape.cells, rows).T, columns).T


def to_runs(cells: "Bool[np.ndarray, 'grid grid']") -> list[Run]:
    starts_run = np.ones_like(cells)
    starts_run[:, 1:] = cells[:, 1:] != cells[:, :-1]
    starts = np.flatnonzero(starts_run)
    lengths = np.diff(starts, append=cells.size)
    return list(zip(cells.ravel()[starts].tolist(), lengths.tolist(), strict=True))


def from_runs(runs: Sequence[Run], grid: int) -> "Bool[np.ndarray, 'grid grid'] | None":
    """None unless the runs make exactly `grid` rows of `grid` cells."""
    lengths = np.array([length for _, length in runs], int)
    if lengths.sum() != grid * grid or np.count_nonzero(np.cumsum(lengths) % grid == 0) != grid:
        return None
    return np.repeat([value for value, _ in runs], lengths).reshape(grid, grid)


def _any_member(
    values: "Bool[np.ndarray, 'pixels other']", members: "Bool[np.ndarray, 'cells pixels']"
) -> "Bool[np.ndarray, 'cells other']":
    """A cell's pixels are consecutive. A matrix product would leave BLAS's threads spinning."""
    counts = np.zeros((len(values) + 1, values.shape[1]), np.int32)
    np.cumsum(values, 0, out=counts[1:])
    first = members.argmax(1)
    return counts[first + members.sum(1)] > counts[first]


def _membership(
    pixels: int, span: tuple[float, float], cells: int, frame: tuple[float, float]
) -> "Bool[np.ndarray, 'cells pixels']":
    """A pixel and a cell belong together if either holds the other's centre, so small masks stay exact."""
    pixel_side, cell_side = (span[1] - span[0]) / pixels, (frame[1] - frame[0]) / cells
    pixel_centres = span[0] + (np.arange(pixels) + 0.5) * pixel_side
    cell_centres = frame[0] + (np.arange(cells) + 0.5) * cell_side
    if pixel_side <= cell_side:
        together = np.arange(cells)[:, None] == np.floor((pixel_centres - frame[0]) / cell_side)
    else:
        together = np.floor((cell_centres - span[0]) / pixel_side)[:, None] == np.arange(pixels)
    return together
