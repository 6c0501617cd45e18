"""From predictions to the table of scores, with one entry for each data set and task."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eov_jax.evaluate import captions, detection, regions, words
from eov_jax.evaluate.predictions import Prediction
from eov_jax.evaluate.protocols import HEARD, OPEN_ENDED, Protocol
from eov_jax.evaluate.statistics import Measured, Statistic, estimate, mean, within

log = logging.getLogger(__name__)

Scores = dict[str, dict[str, Any]]
Scorer = Callable[[Sequence[Prediction]], Measured]

MOST_GROUPS = 50  # more question types than this are not a breakdown that anyone reads


def score_grounded_captions(rows: Sequence[Prediction]) -> Measured:
    boxes = detection.score_boxes(rows)
    return Measured(boxes.metrics | captions.score_captions(rows).metrics, boxes.quality, boxes.unparsed)


def score_segments(rows: Sequence[Prediction]) -> Measured:
    measured = regions.score_masks(rows)
    measured.metrics.update(detection.score_instance_masks(rows))
    return measured


CLASSIFYING = ("classify", "classify_region", "video_classify")
SCORERS: dict[str, Scorer] = {
    **dict.fromkeys((*CLASSIFYING, "compare", "relation", "vqa"), words.score_exact),
    **dict.fromkeys(OPEN_ENDED, captions.score_captions),
    "classify_multi": words.score_labels,
    "presence": words.score_presence,
    "count": words.score_count,
    "choose": words.score_choice,
    "detect": detection.score_boxes,
    "detect_rotated": detection.score_boxes,
    "detect_points": detection.score_points,
    "ground": regions.score_grounding,
    "ground_rotated": regions.score_grounding,
    "caption_grounded": score_grounded_captions,
    "segment": score_segments,
    "segment_semantic": regions.score_semantic_masks,
    "change_boxes": regions.score_change,
    "change_mask": regions.score_change,
}


@dataclass(frozen=True)
class Entry:
    """The answers of one task on one data set."""

    rows: Sequence[Prediction]
    quality: np.ndarray
    scores: dict[str, Any]


def score(predictions: Iterable[Prediction], protocol: Protocol, meteor: bool = False) -> dict[str, Entry]:
    by_name = defaultdict(list)
    for row in predictions:
        by_name[f"{row.dataset}/{row.task}"].append(row)
    return {name: _score_entry(by_name[name], protocol, meteor) for name in sorted(by_name)}


def _score_entry(rows: Sequence[Prediction], protocol: Protocol, meteor: bool) -> Entry:
    task = rows[0].task
    if task not in SCORERS:
        log.warning("%r is not a task's name, so its answers are scored by exact match, as `vqa`", task)
    measured = SCORERS.get(task, words.score_exact)(rows)
    metrics = {**(protocol.rules[task](rows) if task in protocol.rules else {}), **measured.metrics}
    if meteor and "rouge_l" in metrics:
        metrics["meteor"] = captions.meteor(rows)
    if protocol.rates(task) and any(row.judge for row in rows):
        ratings = np.array([row.rating or 0 for row in rows])
        metrics |= {"rating": mean(ratings, among=ratings > 0), "unjudged": int((ratings == 0).sum())}

    figures = [figure for figure in protocol.figures if figure.task == task]
    modalities = [row.modality for row in rows]
    for name in dict.fromkeys([next(iter(metrics)), *(figure.metric for figure in figures)]):
        for values in ([row.group or "" for row in rows], modalities):
            metrics |= _breakdown(name, metrics[name], values)

    scenes = [f"{row.data_hash}/{row.id}" if row.id else f"#{index}" for index, row in enumerate(rows)]
    scores: dict[str, Any] = {"count": len(rows), **estimate(metrics, scenes), "unparsed": measured.unparsed}
    scores["truncated"] = sum(row.answer.truncated for row in rows)
    if scanned := sum(row.scanned for row in rows):
        scores["scanned"] = scanned
    for figure in figures:
        if not figure.modality or figure.modality in modalities:
            part = f":{figure.modality}" if figure.modality and len(set(modalities)) > 1 else ""
            scores[f"{figure.metric}{part}_{figure.source}"] = figure.value
    if judges := sorted({row.judge for row in rows if row.judge}):
        scores["judge"] = ", ".join(judges)
    for key in ("data_hash", "weights_hash"):
        if hashes := sorted({getattr(row, key) for row in rows} - {""}):
            scores[key] = (
                hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
            )
    return Entry(rows, np.asarray(measured.quality, float), scores)


def _breakdown(name: str, metric: Statistic | float, values: Sequence[str]) -> dict[str, Statistic]:
    distinct = sorted(set(values) - {""})
    if not callable(metric) or not 1 < len(distinct) <= MOST_GROUPS:
        return {}
    return {f"{name}:{value}": within(metric, np.array(values) == value) for value in distinct}


def metrics_of(scores: Mapping[str, Any]) -> list[str]:
    """The metrics of an entry, headline first, without their intervals, the paper's figures or the counts."""
    others = ("_low", "_high", "_paper", f"_{HEARD}")
    return [name for name, value in scores.items() if isinstance(value, float) and not name.endswith(others)]


def interval_of(scores: Mapping[str, Any], metric: str) -> str:
    low, high = scores.get(f"{metric}_low"), scores.get(f"{metric}_high")
    return "" if low is None else f"{low:.3f} to {high:.3f}"


def paper_figure_of(scores: Mapping[str, Any], metric: str) -> str:
    for source, mark in (("paper", ""), (HEARD, ", second-hand")):
        if figure := scores.get(f"{metric}_{source}"):
            return f"paper {figure:.4f}{mark}"
    return ""


def problems_of(scores: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{scores[key]} {key}" for key in ("unparsed", "truncated", "unjudged") if scores.get(key)
    )


def format_scores(scores: Scores) -> str:
    """A line for each entry's headline metric, and for each metric that the paper or a judge has a say in."""
    table = [("", "count", "metric", "value", "95% interval", "")]
    for name, entry in scores.items():
        for index, metric in enumerate(metrics_of(entry) or ["none"]):
            paper = paper_figure_of(entry, metric)
            if index == 0 or paper or metric in ("rating", "meteor"):
                value = f"{entry[metric]:.3f}" if metric in entry else ""
                notes = "; ".join(filter(None, (paper, "" if index else problems_of(entry))))
                lead = ("", "") if index else (name, str(entry["count"]))
                table.append((*lead, metric, value, interval_of(entry, metric), notes))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<><><<", widths, strict=True)
        ).rstrip()
        for row in table
    )
