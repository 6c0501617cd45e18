"""Views of a scene: a window, a mirror and quarter turns, applied alike to pixels and to labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Shaped

from eov_jax.config import WindowConfig
from eov_jax.slis.shapes import Box, Shape, Size, Window

WIDENING = 1.25  # a window around an object is at least this many times the object's longer side


@dataclass(frozen=True)
class View:
    """The window is cut first, then mirrored left to right, then turned anticlockwise."""

    window: Window
    flip: bool = False
    turns: int = 0

    @classmethod
    def whole(cls, size: Size) -> Self:
        return cls((0, 0, *size))

    def is_whole(self, size: Size) -> bool:
        """Whether the window covers an image of this size. It may still be mirrored or turned."""
        return self.window == (0, 0, *size)

    @property
    def size(self) -> Size:
        x1, y1, x2, y2 = self.window
        return (y2 - y1, x2 - x1) if self.turns % 2 else (x2 - x1, y2 - y1)

    def apply(self, pixels: Shaped[np.ndarray, "rows columns ..."]) -> Shaped[np.ndarray, "height width ..."]:
        """Mirrors and turns pixels that are already cut to the window."""
        pixels = pixels[:, ::-1] if self.flip else pixels
        return np.rot90(pixels, self.turns) if self.turns else pixels

    def move_point(self, x: float, y: float) -> tuple[float, float]:
        x1, y1, x2, y2 = self.window
        x, y, width, height = x2 - x if self.flip else x - x1, y - y1, x2 - x1, y2 - y1
        for _ in range(self.turns % 4):
            x, y, width, height = y, width - x, height, width
        return x, y

    def move_box(self, box: Sequence[float]) -> Box:
        (x1, y1), (x2, y2) = self.move_point(box[0], box[1]), self.move_point(box[2], box[3])
        return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)

    def move(self, shape: Shape) -> Shape:
        """The shape in pixels of the view. Nothing is clipped."""
        values = shape.coordinates
        if shape.kind in ("box", "mask"):
            values = self.move_box(values)
        else:
            points = zip(values[0::2], values[1::2], strict=True)
            values = tuple(value for point in points for value in self.move_point(*point))
        cells = None if shape.cells is None else self.apply(shape.cells)
        return Shape(shape.label, shape.kind, values, shape.score, cells, self.size)


def draw_window(size: Size, target: Box | None, settings: WindowConfig, rng: np.random.Generator) -> Window:
    """A square of log-uniform side, clipped to the image, that holds all of `target` if one is given."""
    side = round(settings.min_side * (settings.max_side / settings.min_side) ** rng.random())
    if target:
        side = max(side, math.ceil(WIDENING * max(target[2] - target[0], target[3] - target[1])) + 1)
    starts, stops = [], []
    for axis, extent in enumerate(size):
        length = min(side, extent)
        first, last = 0, extent - length
        if target:
            first = min(max(math.ceil(target[axis + 2]) - length, 0), last)
            last = max(min(math.floor(target[axis]), last), first)
        starts.append(first + int(rng.random() * (last - first + 1)))
        stops.append(starts[-1] + length)
    return starts[0], starts[1], stops[0], stops[1]
