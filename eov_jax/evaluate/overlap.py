"""How much shapes overlap. Areas are continuous, with no pixel added to a side."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from eov_jax.slis.shapes import Shape, Size, Window

Pairs = Float[np.ndarray, "first second"]


def intersections_and_unions(first: Sequence[Shape], second: Sequence[Shape]) -> tuple[Pairs, Pairs]:
    """Of every pair. A rotated box is a polygon, and any other shape is the box that bounds it."""
    if any(shape.kind == "rotated_box" for shape in (*first, *second)):
        import shapely

        # The hull makes a valid polygon of corners in any order.
        a, b = (
            np.array([shapely.MultiPoint(shape.corners).convex_hull for shape in shapes], object)
            for shapes in (first, second)
        )
        shared = np.zeros((len(a), len(b)))
        rows, columns = shapely.STRtree(b).query(a)
        shared[rows, columns] = shapely.area(shapely.intersection(a[rows], b[columns]))
        return shared, shapely.area(a)[:, None] + shapely.area(b) - shared
    a, b = (
        np.array([shape.bounds for shape in shapes], float).reshape(-1, 2, 2) for shapes in (first, second)
    )
    sides = np.minimum(a[:, None, 1], b[:, 1]) - np.maximum(a[:, None, 0], b[:, 0])
    shared = sides.clip(0).prod(-1)
    return shared, (a[:, 1] - a[:, 0]).prod(-1)[:, None] + (b[:, 1] - b[:, 0]).prod(-1) - shared


def ious(first: Sequence[Shape], second: Sequence[Shape]) -> Pairs:
    shared, union = intersections_and_unions(first, second)
    return shared / np.maximum(union, 1e-12)


def area(shape: Shape) -> float:
    return float(intersections_and_unions([shape], [shape])[0][0, 0])


def pixel_overlap(
    first: Sequence[Shape], second: Sequence[Shape], ignored: Sequence[Shape], size: Size
) -> tuple[int, int]:
    """The pixels that both sets of shapes cover, and that either covers."""
    windows = np.array([shape.window for shape in (*first, *second)] or [(0, 0, 0, 0)])
    left, top = np.maximum(windows[:, :2].min(0), 0)
    right, bottom = np.minimum(windows[:, 2:].max(0), size)
    window = left, top, max(left, right), max(top, bottom)
    a, b, left_out = (_paint(shapes, window) for shapes in (first, second, ignored))
    return int((a & b & ~left_out).sum()), int(((a | b) & ~left_out).sum())


def _paint(shapes: Sequence[Shape], window: Window) -> Bool[np.ndarray, "height width"]:
    """A shape with no mask fills the box that bounds it."""
    left, top, right, bottom = window
    canvas = np.zeros((bottom - top, right - left), bool)
    for shape in shapes:
        x1, y1, x2, y2 = np.clip(shape.window, (left, top) * 2, (right, bottom) * 2)
        if shape.cells is None:
            shape = Shape(shape.label, "mask", shape.bounds, cells=np.ones((1, 1), bool))
        canvas[y1 - top : y2 - top, x1 - left : x2 - left] |= shape.mask_within((x1, y1, x2, y2))
    return canvas
