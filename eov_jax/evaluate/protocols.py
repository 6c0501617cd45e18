"""Benchmarks by name: the tasks that each scores, its own rules, and the figures that the paper reports."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from eov_jax.config import Sensor
from eov_jax.errors import EovError
from eov_jax.evaluate.captions import score_captions
from eov_jax.evaluate.predictions import Prediction, size_of
from eov_jax.evaluate.statistics import Statistic, average, mean
from eov_jax.evaluate.words import is_exact, read_number

Rule = Callable[[Sequence[Prediction]], Mapping[str, Statistic | float]]

# Scored as captions, and rated by a judge.
OPEN_ENDED = ("caption", "caption_detailed", "caption_region", "change_caption", "video_caption", "reason")
HEARD = "paper_second_hand"  # a figure from others' notes on the paper; the rest are from its abstract


@dataclass(frozen=True)
class Figure:
    """A result of the paper's 2B model, as a fraction."""

    task: str
    metric: str
    value: float
    source: str = "paper"
    modality: str = ""  # of the input that it was measured on, where the benchmark has several


@dataclass(frozen=True)
class Protocol:
    name: str = ""
    tasks: tuple[str, ...] = ()
    figures: tuple[Figure, ...] = ()
    format: str | None = None  # this and the next two import the benchmark as it is published
    sensor: Sensor | None = None
    split: str | None = None
    rules: Mapping[str, Rule] = field(default_factory=dict)  # by task; their metrics join the usual ones
    vqa_judgement: Literal["rating", "verdict"] | None = None

    def rates(self, task: str) -> bool:
        """Whether a judge rates its answers from 1 to 5."""
        return task in OPEN_ENDED or (task, self.vqa_judgement) == ("vqa", "rating")


def lenient_match(row: Prediction) -> bool | None:
    """VRSBench's and SARLANG's rule for open answers. None leaves the answer to a judge."""
    truth = row.truth.text.lower().strip()
    if truth in row.answer.text.lower():
        return True
    return False if re.fullmatch(r"yes|no|[1-9]?\d", truth) else None


def _lenient(rows: Sequence[Prediction]) -> dict[str, Statistic | float]:
    matches = [lenient_match(row) for row in rows]
    verdicts = [row.verdict if match is None else match for row, match in zip(rows, matches, strict=True)]
    return {"lenient_accuracy": mean([bool(each) for each in verdicts]), "unjudged": verdicts.count(None)}


def _vrsbench_grounding(rows: Sequence[Prediction]) -> dict[str, Statistic]:
    """IoU on a grid of whole hundredths, with 1 added to every side."""
    iou = np.zeros(len(rows))
    for index, row in enumerate(rows):
        if row.answer.objects and row.truth.objects:
            boxes = np.reshape([row.answer.objects[0].bounds, row.truth.objects[0].bounds], (2, 2, 2))
            # The margin keeps a whole hundredth whole after its trip through pixels.
            low, high = np.floor(boxes / size_of(row) * 100 + 1e-3).swapaxes(0, 1)
            shared = (high.min(0) - low.max(0) + 1).clip(0).prod()
            iou[index] = shared / ((high - low + 1).prod(1).sum() - shared)
    return {f"grid_p@{threshold}": mean(iou >= threshold) for threshold in (0.5, 0.7)}


def _rsvqa(binned: str) -> Rule:
    """`binned` is the type of question whose numbers the original protocol compares by bins."""

    def same_bin(row: Prediction) -> bool:
        return _rsvqa_bin(row.answer.text) == _rsvqa_bin(row.truth.text) != -1

    def rule(rows: Sequence[Prediction]) -> dict[str, Statistic]:
        types = np.array([row.group or "" for row in rows])
        if not types.all():
            raise EovError("RSVQA is scored by question type, and some of these questions have no `group`")
        right = [same_bin(row) if row.group == binned else is_exact(row) for row in rows]
        return {
            "rsvqa_accuracy": mean(right, among=~np.isin(types, ["count", "area"])),
            "rsvqa_overall": mean(right),
            "rsvqa_average": average([mean(right, among=types == name) for name in np.unique(types)]),
        }

    return rule


def _rsvqa_bin(text: str) -> int:
    """0; 1 to 10; 11 to 100; 101 to 1000; more. An answer may give a number or name its bin."""
    number = read_number(text)
    if number is None:
        return -1
    names_a_bin = text.strip().lower().startswith(("between", "more than"))
    return int(np.searchsorted([0, 10, 100, 1000], number + names_a_bin))


def _raw_captions(rows: Sequence[Prediction]) -> dict[str, Statistic | float]:
    return {f"raw_{name}": metric for name, metric in score_captions(rows, str.strip).metrics.items()}


def _strict_choice(rows: Sequence[Prediction]) -> dict[str, Statistic]:
    return {"strict_accuracy": mean([row.answer.text.strip() == row.truth.text.strip() for row in rows])}


PROTOCOLS = (
    Protocol("opt-rsvg", ("ground",), (Figure("ground", "p@0.5", 0.8752),), "rsvg", "optical", "test"),
    Protocol(
        "dior-rsvg", ("ground",), (Figure("ground", "p@0.5", 0.9441, HEARD),), "rsvg", "optical", "test"
    ),
    Protocol(
        "vrsbench",
        ("vqa", "ground", "caption"),
        (Figure("vqa", "lenient_accuracy", 0.8032, HEARD),),
        "vrsbench",
        "optical",
        rules={"vqa": _lenient, "ground": _vrsbench_grounding},
        vqa_judgement="verdict",
    ),
    *(
        Protocol(
            name,
            ("vqa",),
            (Figure("vqa", "rsvqa_accuracy", figure, HEARD),),
            "rsvqa",
            "optical",
            "test",
            rules={"vqa": _rsvqa(binned)},
        )
        for name, figure, binned in (("rsvqa-lr", 0.9291, "count"), ("rsvqa-hr", 0.8636, "area"))
    ),
    Protocol(
        "bigearthnet",
        ("classify_multi",),
        (
            Figure("classify_multi", "token_recall", 0.7574, modality="multispectral"),
            Figure("classify_multi", "token_recall", 0.7803, HEARD, "optical"),
        ),
        "bigearthnet",
        "multispectral",
        "test",
    ),
    Protocol(
        "sarlang",
        ("vqa", "caption"),
        (Figure("vqa", "lenient_accuracy", 0.8068),),
        "sarlang",
        rules={"vqa": _lenient, "caption": _raw_captions},
        vqa_judgement="verdict",
    ),
    Protocol(
        "earthmind",
        ("choose", "vqa", "caption"),
        (
            Figure("choose", "accuracy", 0.8194, modality="fusion"),
            Figure("choose", "accuracy", 0.8070, HEARD, "optical"),
            Figure("choose", "accuracy", 0.7610, HEARD, "sar"),
        ),
        "earthmind",
        rules={"choose": _strict_choice, "vqa": lambda rows: score_captions(rows).metrics},
        vqa_judgement="rating",
    ),
)
NO_PROTOCOL = Protocol()


def find_protocol(name: str | None) -> Protocol:
    by_name = {protocol.name: protocol for protocol in PROTOCOLS}
    if name is not None and name.lower() not in by_name:
        raise EovError(f"no protocol is named {name!r}; the protocols are {', '.join(by_name)}")
    return by_name[name.lower()] if name else NO_PROTOCOL
