"""Merges the boxes and points that overlapping windows report into one for each object.

An object's score is the mean confidence of the windows that hold it whole, where one that did not report it
counts as zero. The mean is taken for each side of window, then over the sides, so it does not depend on how
many windows happen to cover a place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import shapely
from jaxtyping import Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from eov_jax.infer.scan_windows import Boxes, Tiling
from eov_jax.slis.shapes import Shape, Window

Report = tuple[Window, Shape]  # a shape in scene pixels, and the window that reported it
Indices = Int[np.ndarray, " members"]

SAME_OBJECT = 0.4  # the least IoU of two reports of one object
DUPLICATE = 0.4  # of two merged objects that overlap by this IoU, the weaker goes
POINT_REACH = 0.08  # a point stands for a square of this half-side, as a share of the smallest window


def merge(reports: Sequence[Report], tiling: Tiling, threshold: float) -> list[Shape]:
    """Reports of one label and kind, as objects with at least this score."""
    group = _Reports(reports, tiling)
    objects = [
        shape for shape in (*group.whole_objects(), *group.stitched_objects()) if shape.score >= threshold
    ]
    objects.sort(key=lambda shape: -shape.score)
    first, second, overlaps = _pairs(_outlines(objects, tiling))
    kept = np.ones(len(objects), bool)
    is_duplicate = (first < second) & (overlaps > (0.8 if reports[0][1].kind == "point" else DUPLICATE))
    for stronger, weaker in zip(first[is_duplicate], second[is_duplicate], strict=True):
        kept[weaker] &= not kept[stronger]
    return [shape for shape, keep in zip(objects, kept, strict=True) if keep]


class _Reports:
    def __init__(self, reports: Sequence[Report], tiling: Tiling) -> None:
        reports = sorted(reports, key=lambda report: -report[1].score)
        self.tiling, self.shapes = tiling, [shape for _, shape in reports]
        self.windows = np.array([window for window, _ in reports])
        self.window_ids = np.unique(self.windows, axis=0, return_inverse=True)[1].ravel()
        self.scales = np.array([tiling.scale_of(window) for window, _ in reports])
        self.scores = np.array([shape.score for shape in self.shapes])
        self.outlines = _outlines(self.shapes, tiling)
        self.is_whole = _holds(
            tiling.interiors(self.windows), np.array([shape.bounds for shape in self.shapes])
        )

    def whole_objects(self) -> Iterator[Shape]:
        """The most confident report takes, from each other window, the report that it overlaps most."""
        whole = np.flatnonzero(self.is_whole)
        first, second, overlaps = _pairs(self.outlines[whole])
        ends = np.searchsorted(first, np.arange(len(whole) + 1))
        free = self.is_whole.copy()
        clusters = []
        for place, seed in enumerate(whole):
            if free[seed]:
                near = slice(ends[place], ends[place + 1])
                members = np.append(seed, whole[second[near][overlaps[near] >= SAME_OBJECT]])
                members = members[free[members]]
                members = members[np.sort(np.unique(self.window_ids[members], return_index=True)[1])]
                free[members] = False
                clusters.append(members)
        shapes = [self._average(members) for members in clusters]
        holding = self.tiling.count_holding(np.array([shape.bounds for shape in shapes]).reshape(-1, 4))
        for shape, members, counts in zip(shapes, clusters, holding, strict=True):
            yield replace(shape, score=self._score(members, counts))

    def stitched_objects(self) -> Iterator[Shape]:
        """Objects that no window holds, joined from pieces that agree wherever their windows overlap."""
        cut = np.flatnonzero(~self.is_whole)
        if not cut.size or self.shapes[0].kind == "point":
            return
        first, second = cut[shapely.STRtree(self.outlines[cut]).query(self.outlines[cut])]
        first, second = (ends[self.window_ids[first] < self.window_ids[second]] for ends in (first, second))
        views = shapely.box(*self.windows.T)
        seen = (
            shapely.intersection(self.outlines[a], views[b]) for a, b in ((first, second), (second, first))
        )
        agree = _iou(*seen) >= 0.5
        links = coo_array((np.ones(agree.sum()), (first[agree], second[agree])), (len(self.shapes),) * 2)
        parts = connected_components(links, directed=False)[1][cut]
        order = np.argsort(parts, kind="stable")
        for members in np.split(cut[order], np.flatnonzero(np.diff(parts[order])) + 1):
            if len(members) > 1 and (shape := self._stitch(members)):
                yield shape

    def _stitch(self, members: Indices) -> Shape | None:
        hull = shapely.geometrycollections(self.outlines[members]).convex_hull
        bounds = np.array(hull.bounds)
        if self.tiling.count_holding(bounds[None]).any():
            return None  # the windows that see all of it decide
        # The windows that reach its middle half should each have reported a piece.
        inset = np.tile(bounds[2:] - bounds[:2], 2) * (1, 1, -1, -1) / 4
        if self.shapes[0].kind == "box":
            coordinates, counts = bounds, self.tiling.count_holding((bounds + inset)[None, [2, 3, 0, 1]])[0]
        else:
            coordinates = _clockwise(shapely.get_coordinates(shapely.oriented_envelope(hull))[:4])
            counts = self.tiling.count_holding(np.tile(hull.centroid.coords[0], 2)[None])[0]
        score = self._score(members, counts)
        return replace(self.shapes[0], coordinates=tuple(coordinates.ravel().tolist()), score=score)

    def _average(self, members: Indices) -> Shape:
        seed = self.shapes[members[0]]
        values = np.array([self.shapes[member].coordinates for member in members])
        if seed.kind == "rotated_box":  # each may start at another corner
            rings = np.array([_clockwise(row.reshape(4, 2)).ravel() for row in values])
            turned = np.stack([np.roll(rings, 2 * turn, 1) for turn in range(4)], 1)
            values = turned[np.arange(len(rings)), np.abs(turned - rings[0]).sum(-1).argmin(1)]
        mean = np.average(values, 0, self.scores[members] + 1e-9)
        return replace(seed, coordinates=tuple(mean.tolist()))

    def _score(self, members: Indices, holding: Int[np.ndarray, " scales"]) -> float:
        counts = np.maximum(holding, np.bincount(self.scales[members], minlength=len(holding)))
        sums = np.bincount(self.scales[members], self.scores[members], len(holding))
        return float(np.mean(sums[counts > 0] / counts[counts > 0]))


def _outlines(shapes: Sequence[Shape], tiling: Tiling) -> np.ndarray:
    if shapes and shapes[0].kind == "rotated_box":  # the hull is a valid polygon whatever the corners' order
        return shapely.convex_hull(shapely.multipoints(np.array([shape.corners for shape in shapes])))
    reach = POINT_REACH * max(tiling.shapes[0]) if shapes and shapes[0].kind == "point" else 0
    bounds = np.array([shape.bounds for shape in shapes]).reshape(-1, 4)
    return shapely.box(*(bounds + np.array([-reach, -reach, reach, reach])).T)


def _pairs(outlines: np.ndarray) -> tuple[Indices, Indices, Float[np.ndarray, " members"]]:
    """The pairs that may overlap with their IoU, sorted by the first and then by falling IoU."""
    first, second = shapely.STRtree(outlines).query(outlines)
    overlaps = _iou(outlines[first], outlines[second])
    order = np.lexsort((second, -overlaps, first))
    return first[order], second[order], overlaps[order]


def _iou(first: np.ndarray, second: np.ndarray) -> Float[np.ndarray, " members"]:
    shared = shapely.area(shapely.intersection(first, second))
    return shared / np.maximum(shapely.area(first) + shapely.area(second) - shared, 1e-9)


def _holds(outer: Boxes, inner: Boxes) -> np.ndarray:
    return np.logical_and((outer[:, :2] <= inner[:, :2]).all(1), (inner[:, 2:] <= outer[:, 2:]).all(1))


def _clockwise(corners: Float[np.ndarray, "4 2"]) -> Float[np.ndarray, "4 2"]:
    offsets = corners - corners.mean(0)
    return corners[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))]
