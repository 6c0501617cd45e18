"""Packed segments as the arrays that a training step takes."""

from collections.abc import Sequence
from math import comb
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from jaxtyping import Float, Int

from eov_jax.config import EncoderConfig, Modality
from eov_jax.data.packing import RowShape, Segment
from eov_jax.data.stream import blaming
from eov_jax.data.tasks.names import TASKS
from eov_jax.model.network import Tokens
from eov_jax.prompt.patches import Patches
from eov_jax.prompt.prompter import Prompter
from eov_jax.prompt.strips import Strips, fill_strips, place

MODALITIES: tuple[str, ...] = get_args(Modality)
COUNTS = ("answers", "tokens", "supervised", "patches", "token_pairs", "patch_pairs")


class Batch(NamedTuple):
    tokens: Tokens
    strips: Strips  # [rows, strips, patches, ...]
    targets: Int[Any, "*rows length"]  # the next token where that belongs to an answer, else -1
    groups: Int[Any, "*rows length"]  # task * len(MODALITIES) + modality, to report the loss by
    counts: Float[Any, "*rows counts"]  # the real work, padding aside, in the order of `COUNTS`


def empty_row(shape: RowShape, encoder: EncoderConfig) -> Batch:
    def filled(value: int, *trailing: int) -> np.ndarray:
        return np.full((shape.tokens, *trailing), value, np.int32)

    tokens = Tokens(filled(0), filled(0, 3), visual_index=filled(-1), segments=filled(0), branches=filled(0))
    strips = fill_strips([], [], shape.strips, shape.strip_length, encoder)
    return Batch(tokens, strips, filled(-1), filled(0), np.zeros(len(COUNTS), np.float32))


def build_row(segments: Sequence[Segment], shape: RowShape, prompter: Prompter) -> Batch:
    encoder = prompter.config.encoder
    row = empty_row(shape._replace(strips=0), encoder)
    pictures: list[Patches] = []
    offsets: list[int] = []
    used: list[int] = []
    start = 0
    for number, segment in enumerate(segments, start=1):
        placed = place(segment.patches, used, shape.strip_length)
        pictures += _patches_of(segment, prompter)
        offsets += placed
        row.tokens.segments[start : start + segment.tokens] = number
        _write_text(row, start, segment)
        visual = start + np.flatnonzero(segment.branches[0].encoded.visual)
        firsts = [
            np.arange(at, at + count, encoder.merge**2)
            for at, count in zip(placed, segment.patches, strict=True)
        ]
        row.tokens.visual_index[visual] = np.concatenate([[], *firsts]) // encoder.merge**2
        start += segment.tokens
    row.counts[:] = count_work(segments)
    return row._replace(strips=fill_strips(pictures, offsets, shape.strips, shape.strip_length, encoder))


def count_work(segments: Sequence[Segment]) -> tuple[int, ...]:
    """In the order of `COUNTS`. A pair is a query and a key that it sees."""
    answers = [branch.encoded for segment in segments for branch in segment.branches]
    patches = [count for segment in segments for count in segment.patches]
    repeats = [branch.encoded.prefix for segment in segments for branch in segment.branches[1:]]
    return (
        len(answers),
        sum(segment.tokens for segment in segments),
        sum(int(answer.supervised.sum()) for answer in answers),
        sum(patches),
        sum(comb(len(answer.ids) + 1, 2) for answer in answers) - sum(comb(n + 1, 2) for n in repeats),
        sum(count**2 for count in patches),
    )


def stack_rows(rows: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *rows)


def _patches_of(segment: Segment, prompter: Prompter) -> list[Patches]:
    scene, view = segment.scene, segment.view
    if not segment.pictures:
        return []
    with blaming(segment.name):
        panels = scene.read(None if view.window == (0, 0, *scene.size) else view.window)
    panels = [view.apply(panel) for panel in panels]
    return [prompter.patches(picture, panels) for picture in segment.pictures]


def _write_text(row: Batch, start: int, segment: Segment) -> None:
    """Each branch keeps the positions that it would have alone."""
    prefix = segment.branches[0].encoded.prefix
    modality = MODALITIES.index(segment.scene.modality)
    skip = 0
    for number, (task, encoded) in enumerate(segment.branches, start=1):
        length = len(encoded.ids)
        stop = start + length - skip
        row.tokens.ids[start:stop] = encoded.ids[skip:]
        row.tokens.positions[start:stop] = encoded.positions[skip:]
        row.tokens.branches[stop - (length - prefix) : stop] = number
        row.targets[start : stop - 1] = np.where(encoded.supervised, encoded.ids, -1)[skip + 1 :]
        row.groups[start:stop] = TASKS.index(task) * len(MODALITIES) + modality
        start, skip = stop, prefix
