"""Coordinates in pixels to bins, and back."""

from collections.abc import Sequence

from .shapes import Box, Size
from .vocabulary import BINS


def to_bins(coordinates: Sequence[float], size: Size) -> list[int]:
    """`floor(1000 c)` of each coordinate; the far edge, and anything outside, takes the nearest bin."""
    return [
        min(max(int(BINS * value / size[axis % 2]), 0), BINS - 1) for axis, value in enumerate(coordinates)
    ]


def from_bins(bins: Sequence[int], size: Size) -> tuple[float, ...]:
    return tuple((index + 0.5) * size[axis % 2] / BINS for axis, index in enumerate(bins))


def box_from_bins(bins: Sequence[int], size: Size) -> Box:
    """As `from_bins`, but a side that starts and ends in one bin spans it, so that the box keeps an area."""
    x1, y1, x2, y2 = from_bins(bins, size)
    pad_x, pad_y = (x1 == x2) * size[0] / BINS / 2, (y1 == y2) * size[1] / BINS / 2
    return x1 - pad_x, y1 - pad_y, x2 + pad_x, y2 + pad_y


def corner_bins(corners: Sequence[float], size: Size) -> list[int]:
    """A rotated box's bins, clockwise on screen from the corner nearest the top left."""
    bins = to_bins(corners, size)
    points = list(zip(bins[0::2], bins[1::2], strict=True))
    x1, y1, x2, y2, x3, y3, x4, y4 = corners
    if (x3 - x1) * (y4 - y2) < (y3 - y1) * (x4 - x2):
        points.reverse()
    rotations = (points[start:] + points[:start] for start in range(4))
    first = min(rotations, key=lambda ring: [(x + y, y) for x, y in ring])
    return [index for point in first for index in point]
