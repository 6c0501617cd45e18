"""The overlapping windows that cover a scene, and their pixels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
from jaxtyping import Float, Int, UInt8

from eov_jax.sensors.scene import READ_AREA, Scene
from eov_jax.slis.shapes import Size, Window

Boxes = Float[np.ndarray, "boxes 4"]
Views = list[tuple[Window, list[UInt8[np.ndarray, "height width 3"]]]]

BLOCK_SIDE = 1024  # windows that start in one such square are cut from one read
EDGE = 0.015  # of a window's side: a shape this near an inner edge may go on beyond it


class Tiling:
    """For each side, a lattice of windows that overlap by half or more, and end flush with the scene."""

    def __init__(self, size: Size, sides: Sequence[int]) -> None:
        self.size = size
        self.shapes = sorted({(min(side, size[0]), min(side, size[1])) for side in sides})
        self.starts = [
            [_starts(*lengths) for lengths in zip(size, shape, strict=True)] for shape in self.shapes
        ]

    def __len__(self) -> int:
        return sum(len(xs) * len(ys) for xs, ys in self.starts)

    def scale_of(self, window: Window) -> int:
        return self.shapes.index((window[2] - window[0], window[3] - window[1]))

    def blocks(self) -> Iterator[list[Window]]:
        """Every window, in groups that lie together, from the top left."""
        for top, left in product(range(0, self.size[1], BLOCK_SIDE), range(0, self.size[0], BLOCK_SIDE)):
            windows = [
                (x, y, x + width, y + height)
                for (width, height), (xs, ys) in zip(self.shapes, self.starts, strict=True)
                for y in ys[(ys >= top) & (ys < top + BLOCK_SIDE)].tolist()
                for x in xs[(xs >= left) & (xs < left + BLOCK_SIDE)].tolist()
            ]
            if windows:
                yield windows

    def interiors(self, windows: Boxes) -> Boxes:
        """Windows less their margins. An edge of the scene has none, since nothing lies beyond it."""
        margins = EDGE * (windows[:, 2:] - windows[:, :2])
        low = np.where(windows[:, :2] > 0, windows[:, :2] + margins, -np.inf)
        return np.hstack([low, np.where(windows[:, 2:] < self.size, windows[:, 2:] - margins, np.inf)])

    def count_holding(self, boxes: Boxes) -> Int[np.ndarray, "boxes scales"]:
        """How many windows of each side have each box wholly in their interior."""
        counts = np.ones((len(boxes), len(self.shapes)), int)
        for scale, (shape, starts) in enumerate(zip(self.shapes, self.starts, strict=True)):
            for axis in (0, 1):
                low = np.append(-np.inf, starts[axis][1:] + EDGE * shape[axis])
                high = np.append(starts[axis][:-1] + (1 - EDGE) * shape[axis], np.inf)
                begun = np.searchsorted(low, boxes[:, axis], "right")
                counts[:, scale] *= np.maximum(begun - np.searchsorted(high, boxes[:, axis + 2]), 0)
        return counts

    def count_covering(self, scale: int, axis: int, start: int, stop: int) -> Int[np.ndarray, " pixels"]:
        """Along one axis, how many windows of one side hold each pixel."""
        starts, pixels = self.starts[scale][axis], np.arange(start, stop)
        ended = np.searchsorted(starts + self.shapes[scale][axis], pixels, "right")
        return np.searchsorted(starts, pixels, "right") - ended


def _starts(extent: int, side: int) -> Int[np.ndarray, " windows"]:
    steps = math.ceil((extent - side) / max(side // 2, 1))
    return np.linspace(0, extent - side, steps + 1).round().astype(int)


def read_ahead(scene: Scene, blocks: Iterable[list[Window]]) -> Iterator[tuple[Window, list[np.ndarray]]]:
    """Each window with its panels. A thread reads the next block while this one is in use."""
    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(_read, scene, windows) for block in blocks for windows in _readable(block))
        current = next(reads, None)
        while current:
            following = next(reads, None)
            yield from current.result()
            current = following


def _readable(block: list[Window]) -> list[list[Window]]:
    """The block as one read, unless the scene would reduce that."""
    x1, y1, x2, y2 = _union(block)
    return [block] if (x2 - x1) * (y2 - y1) <= READ_AREA else [[window] for window in block]


def _read(scene: Scene, windows: list[Window]) -> Views:
    x, y, *_ = union = _union(windows)
    panels = scene.read(union)
    if len(windows) == 1:
        return [(union, panels)]
    return [
        ((x1, y1, x2, y2), [p[y1 - y : y2 - y, x1 - x : x2 - x] for p in panels])
        for x1, y1, x2, y2 in windows
    ]


def _union(windows: list[Window]) -> Window:
    x1, y1, x2, y2 = zip(*windows, strict=True)
    return min(x1), min(y1), max(x2), max(y2)
