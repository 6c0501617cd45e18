"""Metrics of answers that mark one region: grounding, masks and change."""

import re
from collections.abc import Sequence

import numpy as np

from eov_jax.evaluate.overlap import area, intersections_and_unions, pixel_overlap
from eov_jax.evaluate.predictions import Prediction, size_of
from eov_jax.evaluate.statistics import Measured, Statistic, average, mean, ratio
from eov_jax.evaluate.words import normalise
from eov_jax.slis.shapes import Shape

THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)
_DENIAL = re.compile(r"\b(no|not|none|nothing|unchanged)\b|n't\b|^\W*\[\s*\]\W*$")


def is_unparsed(row: Prediction) -> bool:
    """An answer that neither gives a shape nor says that there is none."""
    return not row.answer.objects and not _DENIAL.search(row.answer.text.casefold())


def score_grounding(rows: Sequence[Prediction]) -> Measured:
    """The first box of an answer against the true one."""
    shared, union = np.array([_first_overlap(row) for row in rows]).T
    iou = _each_iou(rows, shared, union)
    metrics = {**_precisions(iou), "mean_iou": mean(iou), "cumulative_iou": ratio(shared, union)}
    return Measured({**metrics}, iou, sum(map(is_unparsed, rows)))


def score_masks(rows: Sequence[Prediction]) -> Measured:
    """All the masks of an answer together, whatever their labels, against the true ones."""
    shared, union = np.array([_pixels(row) for row in rows]).T
    iou = _each_iou(rows, shared, union)
    metrics = {"miou": mean(iou), "oiou": ratio(shared, union), **_precisions(iou)}
    return Measured({**metrics}, iou, sum(map(is_unparsed, rows)))


def score_semantic_masks(rows: Sequence[Prediction]) -> Measured:
    """Each class's IoU over the whole set. A class that is only ever predicted counts in `oiou` alone."""
    classes = sorted({normalise(shape.label) for row in rows for shape in row.truth.objects})
    column = {label: index for index, label in enumerate(classes)}
    shared, union = counts = np.zeros((2, len(rows), len(classes) + 1))
    for index, row in enumerate(rows):
        for label in {normalise(shape.label) for shape in (*row.truth.objects, *row.answer.objects)}:
            counts[:, index, column.get(label, -1)] += _pixels(row, label)
    metrics = {
        "miou": average([ratio(shared[:, index], union[:, index]) for index in column.values()]),
        "oiou": ratio(shared.sum(1), union.sum(1)),
    }
    return Measured({**metrics}, _each_iou(rows, shared.sum(1), union.sum(1)), sum(map(is_unparsed, rows)))


def score_change(rows: Sequence[Prediction]) -> Measured:
    """The changed pixels of the whole set, with boxes painted in as masks."""
    shared, union = np.array([_pixels(row) for row in rows]).T
    metrics = {"change_f1": ratio(2 * shared, shared + union), "change_iou": ratio(shared, union)}
    return Measured({**metrics}, _each_iou(rows, shared, union), sum(map(is_unparsed, rows)))


def _first_overlap(row: Prediction) -> tuple[float, float]:
    said, true = row.answer.objects[:1], row.truth.objects[:1]
    if not said or not true:
        return 0.0, sum(map(area, (*said, *true)))
    shared, union = intersections_and_unions(said, true)
    return shared[0, 0], union[0, 0]


def _pixels(row: Prediction, label: str | None = None) -> tuple[int, int]:
    def chosen(shapes: Sequence[Shape]) -> list[Shape]:
        return [shape for shape in shapes if label in (None, normalise(shape.label))]

    return pixel_overlap(chosen(row.answer.objects), chosen(row.truth.objects), row.ignored, size_of(row))


def _each_iou(rows: Sequence[Prediction], shared: np.ndarray, union: np.ndarray) -> np.ndarray:
    """Saying rightly that there is nothing scores 1."""
    denied = [not row.truth.objects and not is_unparsed(row) for row in rows]
    return np.where(union > 0, shared / np.maximum(union, 1e-12), denied)


def _precisions(iou: np.ndarray) -> dict[str, Statistic]:
    return {f"p@{threshold}": mean(iou >= threshold) for threshold in THRESHOLDS}
