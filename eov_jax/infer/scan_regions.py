"""Merges the masks that overlapping windows report, by a vote at each pixel, into connected regions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import shapely
from jaxtyping import Float
from rasterio import Affine, features
from scipy import ndimage

from eov_jax.infer.scan_merge import Report
from eov_jax.infer.scan_windows import BLOCK_SIDE, Tiling
from eov_jax.slis.shapes import Shape, Size, Window

MOST_CELLS = 2048 * 2048  # a larger region's `Shape` has cells of several pixels


@dataclass(frozen=True)
class Region:
    label: str
    score: float  # the mean of its pixels'
    outline: shapely.Polygon  # along pixel edges, so that it rasterises to exactly its pixels

    def shape(self, image_size: Size) -> Shape:
        x1, y1, x2, y2 = self.outline.bounds
        step = max(1, math.sqrt((x2 - x1) * (y2 - y1) / MOST_CELLS))
        rows, columns = math.ceil((y2 - y1) / step), math.ceil((x2 - x1) / step)
        grid = Affine((x2 - x1) / columns, 0, x1, 0, (y2 - y1) / rows, y1)
        cells = features.rasterize([self.outline], (rows, columns), transform=grid, dtype=np.uint8)
        return Shape(self.label, "mask", (x1, y1, x2, y2), self.score, cells != 0, image_size)


def tiles(size: Size) -> Iterator[Window]:
    for y, x in product(range(0, size[1], BLOCK_SIDE), range(0, size[0], BLOCK_SIDE)):
        yield x, y, min(x + BLOCK_SIDE, size[0]), min(y + BLOCK_SIDE, size[1])


def vote(reports: Sequence[Report], tiling: Tiling, threshold: float) -> list[Region]:
    """Each pixel takes the label with the highest score, as `scan_merge` defines it, if that is enough."""
    index = shapely.STRtree([shapely.box(*shape.bounds) for _, shape in reports])
    pieces = defaultdict[str, list[Region]](list)
    for tile in tiles(tiling.size):
        by_label = defaultdict(list)
        for near in sorted(index.query(shapely.box(*tile))):
            by_label[reports[near][1].label].append(reports[near])
        best = np.zeros((tile[3] - tile[1], tile[2] - tile[0]), np.float32)
        winners, labels = np.full(best.shape, -1, np.int32), sorted(by_label)
        for number, label in enumerate(labels):
            scores = _scores(by_label[label], tiling, tile)
            winners[(scores > best) & (scores >= threshold)] = number
            np.maximum(best, scores, out=best)
        for number, label in enumerate(labels):
            pieces[label] += _pieces(label, winners == number, best, tile)
    return [region for regions in pieces.values() for region in _join(regions)]


def _scores(reports: Sequence[Report], tiling: Tiling, tile: Window) -> Float[np.ndarray, "height width"]:
    left, top, right, bottom = tile
    scales = range(len(tiling.shapes))
    across = [1 / tiling.count_covering(scale, 0, left, right).astype(np.float32) for scale in scales]
    down = [1 / tiling.count_covering(scale, 1, top, bottom).astype(np.float32) for scale in scales]
    total = np.zeros((bottom - top, right - left), np.float32)
    for window, shape in reports:
        x1, y1, x2, y2 = np.clip(shape.window, (left, top) * 2, (right, bottom) * 2)
        rows, columns, scale = slice(y1 - top, y2 - top), slice(x1 - left, x2 - left), tiling.scale_of(window)
        weights = np.outer(down[scale][rows] * (shape.score / len(scales)), across[scale][columns])
        total[rows, columns] += shape.mask_within((x1, y1, x2, y2)) * weights
    return np.minimum(total, 1)  # masks from one window may overlap


def _pieces(label: str, pixels: np.ndarray, scores: np.ndarray, tile: Window) -> Iterator[Region]:
    parts, count = ndimage.label(pixels)
    if count:
        means = np.bincount(parts[pixels], scores[pixels])[1:] / np.bincount(parts[pixels])[1:]
        for outline, part in features.shapes(parts, pixels, transform=Affine.translation(*tile[:2])):
            yield Region(label, float(means[int(part) - 1]), shapely.geometry.shape(outline))


def _join(pieces: list[Region]) -> Iterator[Region]:
    """Joins the pieces of one label that meet at the edges of tiles."""
    outlines = np.array([piece.outline for piece in pieces], object)
    at_seam = (shapely.bounds(outlines).reshape(-1, 4) % BLOCK_SIDE == 0).any(1)
    yield from (piece for piece, meets in zip(pieces, at_seam, strict=True) if not meets)
    outlines, scores = outlines[at_seam], np.array([piece.score for piece in pieces])[at_seam]
    index = shapely.STRtree(shapely.point_on_surface(outlines))
    for outline in shapely.get_parts(shapely.union_all(outlines)):
        members = index.query(outline, "contains")
        yield Region(
            pieces[0].label, float(np.average(scores[members], 0, shapely.area(outlines[members]))), outline
        )
