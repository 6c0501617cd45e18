"""F1 and average precision of boxes, rotated boxes and points."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from eov_jax.evaluate.overlap import Pairs, ious, pixel_overlap
from eov_jax.evaluate.predictions import Prediction, size_of
from eov_jax.evaluate.regions import is_unparsed
from eov_jax.evaluate.statistics import Measured, Statistic, Weights, average, divide, mean, ratio
from eov_jax.evaluate.words import normalise
from eov_jax.slis.shapes import Shape

COCO_IOUS = np.linspace(0.5, 0.95, 10)
COCO_RECALLS = np.linspace(0, 1, 101)
DOTA_RECALLS = np.arange(0, 1.1, 0.1)
FALSE_ALARM, EXCUSED = -1, -2


@dataclass(frozen=True)
class Contest:
    """The objects of one class in one answer, the surest first, and the true ones that they may claim."""

    answer: int
    said: Sequence[Shape]
    true: Sequence[Shape]
    likeness: Pairs
    difficult: np.ndarray  # which true objects are neither counted nor held against an answer

    def claims(self, least: float, dota: bool = False) -> np.ndarray:
        """The true object that each object claims in turn, or else `FALSE_ALARM` or `EXCUSED`.

        By COCO's rule it claims the likest that is still free; by DOTA's, the likest of all or none.
        """
        close = self.likeness > least if dota else self.likeness >= least
        claimed = np.full(len(self.said), FALSE_ALARM)
        free = ~self.difficult
        for index in np.flatnonzero(close.any(1)):
            eligible = close[index] if dota or not (close[index] & free).any() else free
            best = np.argmax(np.where(eligible, self.likeness[index], -np.inf))
            if free[best]:
                claimed[index], free[best] = best, False
            elif self.difficult[best]:
                claimed[index] = EXCUSED
        return claimed


def contests(
    rows: Sequence[Prediction], likeness: Callable[[Prediction, list[Shape], list[Shape]], Pairs]
) -> dict[str, list[Contest]]:
    """By class. Coordinates break ties in score, so that nothing depends on the order of the input."""
    by_class = defaultdict(list)
    for index, row in enumerate(rows):
        said, true = _by_label(row.answer.objects), _by_label(row.truth.objects)
        if set(true) == {""}:  # a truth that names no class takes any name
            said = defaultdict(list, {"": list(row.answer.objects)})
        elif len(true) == 1 and "" in said:  # unnamed objects are of the one class that was asked for
            said[next(iter(true))] += said.pop("")
        excused = {row.truth.objects[position].coordinates for position in row.difficult}
        for label in sorted({*said, *true}):
            ranked = sorted(said[label], key=lambda shape: (-shape.score, shape.coordinates))
            targets = sorted(true[label], key=lambda shape: shape.coordinates)
            difficult = np.array([shape.coordinates in excused for shape in targets], bool)
            by_class[label].append(Contest(index, ranked, targets, likeness(row, ranked, targets), difficult))
    return by_class


class Outcome:
    """Every object of one class as a hit or a false alarm, ranked over the whole set."""

    def __init__(self, each: Sequence[Contest], answers: int, least: float, dota: bool = False) -> None:
        claimed = np.concatenate([contest.claims(least, dota) for contest in each])
        hit, counted = claimed >= 0, claimed != EXCUSED
        scores = np.array([shape.score for contest in each for shape in contest.said])[counted]
        order = np.argsort(-scores)
        self.hit = hit[counted][order]
        self.answer = np.array([contest.answer for contest in each for _ in contest.said], int)[counted][
            order
        ]
        # Objects of equal score enter the ranking together.
        self.steps = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        self.hits = np.bincount(self.answer[self.hit], minlength=answers)
        self.said = np.bincount(self.answer, minlength=answers)
        self.true = np.bincount([c.answer for c in each], [(~c.difficult).sum() for c in each], answers)

    def average_precision(self, recalls: np.ndarray) -> Statistic:
        """The mean, over `recalls`, of the best precision at that recall or above."""

        def statistic(weights: Weights) -> np.ndarray:
            counts, true = weights[:, self.answer], weights @ self.true
            said, hits = counts.cumsum(1)[:, self.steps], (counts * self.hit).cumsum(1)[:, self.steps]
            best = np.maximum.accumulate((hits / np.maximum(said, 1))[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(recalls, hits / np.maximum(true, 1)[:, None], side="right")
            total = (best * np.diff(reached, prepend=0, axis=1)).sum(1)
            return divide(total, len(recalls) * (true > 0))

        return statistic


def score_boxes(rows: Sequence[Prediction]) -> Measured:
    by_class = contests(rows, _box_ious)
    measured = _score_objects(rows, by_class, 0.5, "0.5")
    outcomes = [Outcome(each, len(rows), least) for each in by_class.values() for least in COCO_IOUS]
    measured.metrics["ap@0.5:0.95"] = average([each.average_precision(COCO_RECALLS) for each in outcomes])
    if any(shape.kind == "rotated_box" for row in rows for shape in row.truth.objects):
        outcomes = [Outcome(each, len(rows), 0.5, dota=True) for each in by_class.values()]
        measured.metrics["dota_ap"] = average([each.average_precision(DOTA_RECALLS) for each in outcomes])
    return measured


def score_points(rows: Sequence[Prediction]) -> Measured:
    """A point hits when it lies within 2% of the image's diagonal of a true one."""

    def nearness(row: Prediction, said: list[Shape], true: list[Shape]) -> Pairs:
        a, b = (
            np.array([shape.corners.mean(0) for shape in shapes]).reshape(-1, 2) for shapes in (said, true)
        )
        return 1 - np.linalg.norm(a[:, None] - b, axis=-1) / math.hypot(*size_of(row))

    return _score_objects(rows, contests(rows, nearness), 0.98, "2%")


def score_instance_masks(rows: Sequence[Prediction]) -> dict[str, Statistic]:
    """The share of true masks that are found, by their boxes at IoU 0.5, and the mask IoU of those."""
    found, iou, true = np.zeros((3, len(rows)))
    for contest in chain(*contests(rows, _box_ious).values()):
        row = rows[contest.answer]
        true[contest.answer] += (~contest.difficult).sum()
        for shape, claimed in zip(contest.said, contest.claims(0.5), strict=True):
            if claimed >= 0:
                shared, union = pixel_overlap([shape], [contest.true[claimed]], row.ignored, size_of(row))
                found[contest.answer] += 1
                iou[contest.answer] += shared / max(union, 1)
    return {"found": ratio(found, true), "found_miou": ratio(iou, found)}


def _box_ious(row: Prediction, said: list[Shape], true: list[Shape]) -> Pairs:
    return ious(said, true)


def _score_objects(
    rows: Sequence[Prediction], by_class: dict[str, list[Contest]], least: float, name: str
) -> Measured:
    outcomes = [Outcome(each, len(rows), least) for each in by_class.values()]
    hits, said, true = sum(
        (np.array([each.hits, each.said, each.true]) for each in outcomes), np.zeros((3, len(rows)))
    )
    metrics = {
        f"f1@{name}": ratio(2 * hits, said + true),
        f"precision@{name}": ratio(hits, said),
        f"recall@{name}": ratio(hits, true),
        f"ap@{name}": average([each.average_precision(COCO_RECALLS) for each in outcomes]),
        "count_error": mean(np.abs(said - true)),
    }
    # Hits less mistakes, so that the best answer shown is not one that finds nothing in an empty scene.
    return Measured({**metrics}, 3 * hits - said - true, sum(map(is_unparsed, rows)))


def _by_label(shapes: Sequence[Shape]) -> defaultdict[str, list[Shape]]:
    grouped = defaultdict(list)
    for shape in shapes:
        grouped[normalise(shape.label)].append(shape)
    return grouped
