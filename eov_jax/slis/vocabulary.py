"""The spatial tokens, which follow the text tokens in one vocabulary."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from .shapes import Kind

BINS = 1000
COORDINATE_COUNTS: dict[Kind, int] = {"box": 4, "rotated_box": 8, "point": 2, "mask": 4}
_DELIMITERS = ("label", "/label", *COORDINATE_COUNTS, "/shape")


@dataclass(frozen=True)
class Vocabulary:
    """From `first_id` on: the coordinate bins, the delimiters, then one token for each run of a mask row."""

    first_id: int
    grid: int = 24
    frame: Literal["box", "image"] = "box"

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        coordinates = [f"loc{index}" for index in range(BINS)]
        runs = [f"{value}{length}" for value in ("off", "on") for length in range(1, self.grid + 1)]
        return tuple(f"<|{name}|>" for name in (*coordinates, *_DELIMITERS, *runs))

    @property
    def ids(self) -> range:
        return range(self.first_id, self.runs.stop)

    @property
    def coordinates(self) -> range:
        return range(self.first_id, self.first_id + BINS)

    @property
    def label_start(self) -> int:
        return self._delimiter("label")

    @property
    def label_end(self) -> int:
        return self._delimiter("/label")

    @property
    def shape_end(self) -> int:
        return self._delimiter("/shape")

    @cached_property
    def shape_starts(self) -> dict[Kind, int]:
        return {kind: self._delimiter(kind) for kind in COORDINATE_COUNTS}

    @cached_property
    def runs(self) -> range:
        first = self.coordinates.stop + len(_DELIMITERS)
        return range(first, first + 2 * self.grid)

    def run_id(self, value: bool, length: int) -> int:
        return self.runs.start + value * self.grid + length - 1

    def run_of(self, token: int) -> tuple[bool, int]:
        value, length = divmod(token - self.runs.start, self.grid)
        return bool(value), length + 1

    def coordinate_count(self, kind: Kind) -> int:
        """A mask over the whole image has no box before its runs."""
        return 0 if (kind, self.frame) == ("mask", "image") else COORDINATE_COUNTS[kind]

    def spell(self, piece: str | int) -> str:
        return piece if isinstance(piece, str) else self.tokens[piece - self.first_id]

    def split(self, text: str) -> list[str | int]:
        """Decoded text as stretches of words and the ids of the spatial tokens between them."""
        ids = dict(zip(self.tokens, self.ids, strict=True))
        return [ids.get(piece, piece) for piece in re.split(r"(<\|[/\w]{1,16}\|>)", text) if piece]

    def _delimiter(self, name: str) -> int:
        return self.first_id + BINS + _DELIMITERS.index(name)
