"""Lays each lane's work out as the padded arrays that the programs take."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from eov_jax.config import EncoderConfig
from eov_jax.infer.capacity import Capacity
from eov_jax.infer.lane import Span
from eov_jax.infer.programs import Chunks, Cursor, Rows
from eov_jax.infer.requests import Request
from eov_jax.infer.sampling import Dials
from eov_jax.prompt.strips import Strips, fill_strips, place

Placed = tuple[Span, int]  # with the offset of its picture in the lane's strips


def take_round(
    queues: Sequence[deque[Span]], shapes: Sequence[tuple[int, int]]
) -> tuple[tuple[int, int] | None, list[list[Placed]]]:
    """Takes the spans that one call of the encoder serves, with its shape; None if they have no pictures."""
    plans = {shape: [_leading(queue, *shape) for queue in queues] for shape in shapes}
    shape = max(shapes, key=lambda shape: sum(map(len, plans[shape])))  # the cheapest of the best
    for queue, placed in zip(queues, plans[shape], strict=True):
        for _ in placed:
            queue.popleft()
    has_pictures = any(span.patches for placed in plans[shape] for span, _ in placed)
    return shape if has_pictures else None, plans[shape]


def strips_of(lanes: Sequence[Sequence[Placed]], shape: tuple[int, int], encoder: EncoderConfig) -> Strips:
    count, length = shape
    pictures, offsets = [], []
    for number, lane in enumerate(lanes):
        pictures += [span.patches for span, _ in lane if span.patches]
        offsets += [number * count * length + offset for span, offset in lane if span.patches]
    return fill_strips(pictures, offsets, len(lanes) * count, length, encoder)


def chunks_of(
    lanes: Sequence[Sequence[tuple[Span, int, int]]], rows: int, capacity: Capacity, token_patches: int
) -> Chunks:
    """Each row is a placed span, and the token in it at which the row starts."""
    shape = len(lanes) * rows, capacity.chunk
    ids, positions = np.zeros(shape, np.int32), np.zeros((*shape, 3), np.int32)
    visual_index, indices = np.full((2, *shape), -1, np.int32)
    table = np.zeros((shape[0], capacity.table_width), np.int32)
    for number, lane in enumerate(lanes):
        for row, (span, offset, start) in enumerate(lane, start=number * rows):
            request, stop = span.request, min(start + capacity.chunk, span.stop)
            ids[row, : stop - start], positions[row, : stop - start] = (
                x[start:stop] for x in request.sequence()
            )
            indices[row, : stop - start] = np.arange(start, stop)
            table[row, :stop] = request.slots[:stop]
            visual = np.flatnonzero(request.prompt.visual[start:stop])
            first = offset // token_patches + request.prompt.visual[span.start : start].sum()
            visual_index[row, visual] = first + np.arange(len(visual))
    return Chunks(ids, positions, visual_index, indices, table)


def rows_of(lanes: Sequence[Sequence[Request]], rows: int, capacity: Capacity) -> Rows:
    count = len(lanes) * rows
    cursor = np.zeros((len(Cursor._fields), count), np.int32)
    dials = Dials(np.zeros(count, np.float32), np.zeros(count, np.int32), np.ones(count, np.float32))
    draws = np.zeros((count, capacity.burst), np.float32)
    table = np.zeros((count, capacity.table_width), np.int32)
    for number, lane in enumerate(lanes):
        for row, request in enumerate(lane, start=number * rows):
            prompt, done = request.prompt, len(request.tokens)
            *_, last_but_one, last = 0, prompt.ids[-1], *request.tokens[-2:]
            position, room = prompt.positions[-1, 0] + done, request.max_tokens - done
            cursor[:, row] = last, last_but_one, request.length - 1, position, request.state, room
            table[row, : len(request.slots)] = request.slots
            if request.sampling.temperature:
                for name, column in dials._asdict().items():
                    column[row] = getattr(request.sampling, name)
                draws[row, :room] = request.draws[done : done + capacity.burst]
    return Rows(Cursor(*cursor), dials, draws, table)


def _leading(queue: deque[Span], count: int, length: int) -> list[Placed]:
    """The spans at the head of the queue whose pictures fit `count` strips of `length`."""
    placed: list[Placed] = []
    used: list[int] = []
    for span in queue:
        patches = len(span.patches.pixels) if span.patches else 0
        offset = place([patches], used, length)[0] if patches else 0
        if patches > length or len(used) > count:
            break
        placed.append((span, offset))
    return placed
