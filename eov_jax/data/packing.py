"""Examples into rows. An image's tokens appear once, and each conversation about it follows as a branch.

Packing looks at labels and sizes only; `rows.py` reads the pixels.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from eov_jax.config import BatchConfig
from eov_jax.data.examples import Example
from eov_jax.data.stream import Visit, blaming
from eov_jax.data.views import View
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Picture, with_pictures
from eov_jax.prompt.prompter import Encoded, Prompter
from eov_jax.prompt.strips import place
from eov_jax.sensors.scene import Scene


class RowShape(NamedTuple):
    tokens: int
    strips: int
    strip_length: int


class Branch(NamedTuple):
    task: str
    encoded: Encoded


@dataclass(frozen=True)
class Segment:
    """A view's prefix, and as many of its conversations as fit a row with it."""

    name: str
    scene: Scene
    view: View
    branches: tuple[Branch, ...]
    tokens: int
    patches: tuple[int, ...]  # of each picture
    share: float  # of its visit, which may make several segments

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return self.branches[0].encoded.pictures


def encode_example(example: Example, scene: Scene, prompter: Prompter) -> list[Branch]:
    view = example.view
    panels = scene.panels
    if view != View.whole(scene.size):
        panels = tuple(replace(panel, size=view.size) for panel in panels)
    pictures = prompter.pictures(panels)
    return [
        Branch(conversation.task, prompter.encode(with_pictures(conversation.messages, pictures), view.size))
        for conversation in example.conversations
    ]


def segments_of(visit: Visit, prompter: Prompter, row_tokens: int) -> list[Segment]:
    with blaming(visit.name):
        groups = [
            (example.view, *group)
            for example in visit.examples
            for group in _share_prefixes(encode_example(example, visit.scene, prompter), row_tokens)
        ]
    segments = []
    for view, branches, tokens in groups:
        patches = tuple(map(prompter.patch_count, branches[0].encoded.pictures))
        segments.append(Segment(visit.name, visit.scene, view, branches, tokens, patches, 1 / len(groups)))
    return segments


def choose_row(waiting: Sequence[Segment], shape: RowShape) -> list[int]:
    """The oldest segment, so that none waits for ever, then each that best suits the room left."""
    chosen: list[int] = []
    used: list[int] = []
    room, candidates = shape.tokens, list(range(len(waiting)))
    if (needed := _strips_after(waiting[0], used, shape)) > shape.strips:
        raise EovError(
            f"{waiting[0].name}: its pictures need {needed} strips but a row has {shape.strips}; "
            "raise batch.row_strips"
        )
    best = 0
    while True:
        chosen.append(best)
        room -= waiting[best].tokens
        place(waiting[best].patches, used, shape.strip_length)
        candidates = [
            index
            for index in candidates
            if index != best
            and waiting[index].tokens <= room
            and _strips_after(waiting[index], used, shape) <= shape.strips
        ]
        if not candidates:
            return chosen
        best = _best_next(waiting, candidates, room, shape.strips * shape.strip_length - sum(used))


def fit_row_shape(sample: Sequence[Segment], batch: BatchConfig, strip_length: int) -> RowShape:
    """Unless set, a row gets the strips that run out about when its tokens do."""
    shape = RowShape(batch.row_tokens, batch.row_strips or 0, strip_length)
    if batch.row_strips:
        return shape
    used: list[int] = []
    for segment in sample:
        place(segment.patches, used, strip_length)
    balanced = len(used) * batch.row_tokens / sum(segment.tokens for segment in sample)
    largest = max(_strips_after(segment, [], shape) for segment in sample)
    return shape._replace(strips=max(math.ceil(balanced - 0.25), largest, 1))


def _share_prefixes(branches: Sequence[Branch], row_tokens: int) -> Iterator[tuple[tuple[Branch, ...], int]]:
    """Groups of branches with their tokens in all. Those that overflow a row repeat the prefix."""
    by_prefix: dict[bytes, list[Branch]] = {}
    for branch in branches:
        ids, prefix = branch.encoded.ids, branch.encoded.prefix
        if len(ids) > row_tokens:
            raise EovError(
                f"a {branch.task} example of {len(ids)} tokens is too long for a row of {row_tokens}; "
                "raise batch.row_tokens"
            )
        by_prefix.setdefault(ids[:prefix].tobytes(), []).append(branch)
    for sharing in by_prefix.values():
        prefix = sharing[0].encoded.prefix
        group: list[Branch] = []
        tokens = prefix
        for branch in sharing:
            own = len(branch.encoded.ids) - prefix
            if tokens + own > row_tokens:
                yield tuple(group), tokens
                group, tokens = [], prefix
            group.append(branch)
            tokens += own
        yield tuple(group), tokens


def _best_next(waiting: Sequence[Segment], candidates: Sequence[int], tokens: int, patches: int) -> int:
    """The segment that leaves both budgets in step, or that fills the row if it is the last to fit."""
    shortest = min(waiting[index].tokens for index in candidates)
    fewest = min(sum(waiting[index].patches) for index in candidates)

    def misfit(index: int) -> float:
        token_share = waiting[index].tokens / tokens
        patch_share = sum(waiting[index].patches) / max(patches, 1)
        if tokens - waiting[index].tokens < shortest or patches - sum(waiting[index].patches) < fewest:
            return 2 - token_share - patch_share - 0.05
        return abs(token_share - patch_share)

    return min(candidates, key=misfit)


def _strips_after(segment: Segment, used: Sequence[int], shape: RowShape) -> int:
    trial = list(used)
    place(segment.patches, trial, shape.strip_length)
    return len(trial)
