"""Batches that do not depend on the number of hosts.

Each row of the global batch comes from its own lane: a slice of the stream, packed by itself. A host runs
only the lanes of its rows, and a lane's whole state is a small cursor, so a job resumes at any size.
"""

import os
import zlib
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import grain
import numpy as np
from jaxtyping import Int

from eov_jax.data.packing import RowShape, Segment, choose_row, segments_of
from eov_jax.data.rows import Batch, build_row, stack_rows
from eov_jax.data.stream import Stream
from eov_jax.prompt.prompter import Prompter

LOOKAHEAD = 32  # the most segments that wait in a lane for a row that suits them
_LOOKAHEAD_ROWS = 4  # fewer wait if they would already fill this many rows

# For each lane, (visit, segment) of the next segment to draw and of each that waits; -1 where none does.
Cursors = Int[np.ndarray, "lanes lookahead+1 2"]


def first_cursors(lanes: int, visit: int = 0) -> Cursors:
    cursors = np.full((lanes, LOOKAHEAD + 1, 2), -1, np.int32)
    cursors[:, 0] = visit, 0
    return cursors


@dataclass(frozen=True)
class Loader:
    stream: Stream
    prompter: Prompter
    shape: RowShape
    rows: int  # in the global batch

    def batches(self, lanes: Sequence[int], cursors: Cursors) -> Generator[tuple[Batch, Cursors], None, None]:
        """Batches of these lanes, read ahead, with the cursors that follow each. `cursors` has all lanes."""
        ahead = grain.experimental.ThreadPrefetchIterDataset(
            _Batches(self, lanes, cursors), prefetch_buffer_size=2
        )
        with closing(iter(ahead)) as iterator:
            yield from iterator


class Lane:
    def __init__(self, loader: Loader, number: int, cursor: Int[np.ndarray, "lookahead+1 2"]) -> None:
        self._loader, self._number = loader, number
        self._segments = lru_cache(maxsize=1)(self._plan)
        self._next, *self._keys = (tuple(key) for key in cursor.tolist() if key[0] >= 0)
        self._waiting = [self._segments(visit)[index] for visit, index in self._keys]

    @property
    def cursor(self) -> Int[np.ndarray, "lookahead+1 2"]:
        cursor = first_cursors(1)[0]
        cursor[: 1 + len(self._keys)] = [self._next, *self._keys]
        return cursor

    def next_segments(self) -> list[Segment]:
        shape = self._loader.shape
        tokens = sum(segment.tokens for segment in self._waiting)
        while len(self._waiting) < LOOKAHEAD and tokens < _LOOKAHEAD_ROWS * shape.tokens:
            visit, index = self._next
            segments = self._segments(visit)
            self._keys.append(self._next)
            self._waiting.append(segments[index])
            self._next = (visit, index + 1) if index + 1 < len(segments) else (visit + 1, 0)
            tokens += segments[index].tokens
        chosen = choose_row(self._waiting, shape)
        row = [self._waiting[index] for index in chosen]
        for index in sorted(chosen, reverse=True):
            del self._waiting[index], self._keys[index]
        return row

    def next_row(self) -> Batch:
        return build_row(self.next_segments(), self._loader.shape, self._loader.prompter)

    def _plan(self, visit: int) -> list[Segment]:
        loader = self._loader
        # A plain stride could fall in step with the mixture, and leave a lane with one source.
        place = (self._number + zlib.crc32(str(visit).encode())) % loader.rows
        return segments_of(loader.stream[visit * loader.rows + place], loader.prompter, loader.shape.tokens)


class _Batches(grain.IterDataset):
    def __init__(self, loader: Loader, lanes: Sequence[int], cursors: Cursors) -> None:
        super().__init__()
        self._arguments = loader, lanes, cursors[list(lanes)]

    def __iter__(self) -> grain.DatasetIterator:
        return _BatchIterator(*self._arguments)


class _BatchIterator(grain.DatasetIterator):
    def __init__(self, loader: Loader, numbers: Sequence[int], cursors: Cursors) -> None:
        super().__init__()
        self._loader, self._numbers = loader, numbers
        self._threads = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1))
        self.set_state({"cursors": cursors})

    def __next__(self) -> tuple[Batch, Cursors]:
        batch = stack_rows(list(self._threads.map(Lane.next_row, self._lanes)))
        return batch, self.get_state()["cursors"]

    def get_state(self) -> dict[str, Any]:
        return {"cursors": np.stack([lane.cursor for lane in self._lanes])}

    def set_state(self, state: dict[str, Any]) -> None:
        loaders = [self._loader] * len(self._numbers)
        self._lanes = list(self._threads.map(Lane, loaders, self._numbers, state["cursors"]))
