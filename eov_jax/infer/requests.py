"""A request: a conversation made ready for the engine, and its answer as it grows."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from eov_jax.infer.answers import Answer
from eov_jax.infer.sampling import Sampling
from eov_jax.prompt.messages import Picture
from eov_jax.prompt.patches import Patches
from eov_jax.prompt.prompter import Encoded, Prompter
from eov_jax.slis.grammar import START
from eov_jax.slis.shapes import Size

_RECENT_PICTURES = 32
_LOOP_COPIES, _LOOP_TOKENS = 3, 24  # a loop has at least this many copies of a stretch, and this many tokens


class Shown(NamedTuple):
    """A picture's patches, with a digest of its pixels."""

    patches: Patches
    digest: bytes


class Prefix(NamedTuple):
    """The tokens from the end of one picture to the end of the next: the unit that requests share."""

    key: bytes  # of these tokens and pixels, and all before them
    start: int
    stop: int
    patches: Patches


@dataclass(eq=False)
class Request:
    prompt: Encoded
    prefixes: Sequence[Prefix]
    size: Size | None
    max_tokens: int
    sampling: Sampling
    listener: Callable[["Request"], None] | None = None  # hears of the end
    streams: bool = False  # the listener also hears of new tokens

    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    state: int = START
    slots: Int[np.ndarray, " tokens"] = field(default_factory=lambda: np.zeros(0, np.int32))
    finished: bool = False
    cancelled: bool = False  # any thread may set it
    error: BaseException | None = None

    def __post_init__(self) -> None:
        count = self.max_tokens if self.sampling.temperature else 0
        self.draws: Float[np.ndarray, " tokens"] = np.random.default_rng(self.sampling.seed % 2**64).random(
            count
        )

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    def sequence(self) -> tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, "tokens 3"]]:
        """The ids and positions of the prompt and the answer so far."""
        later = self.prompt.positions[-1] + np.arange(1, len(self.tokens) + 1)[:, None]
        return np.append(self.prompt.ids, self.tokens).astype(np.int32), np.vstack(
            [self.prompt.positions, later]
        )

    def answer(self, prompter: Prompter) -> Answer:
        if self.error:
            raise self.error
        ended = self.tokens[-1:] == [prompter.end_id]
        body = self.tokens[: len(self.tokens) - ended]
        text, objects = prompter.decode(body, self.size, self.confidences[: len(body)])
        looped = ends_in_loop(body, prompter.vocabulary.runs if prompter.vocabulary else range(0))
        return Answer(text, objects, not ended, looped, tuple(self.tokens), len(self.prompt.ids))


class Viewer:
    """Cuts pictures into patches, and remembers the last few, since each turn of a chat brings them again."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._recent: Callable[[bytes], list[Patches]] = lru_cache(_RECENT_PICTURES)(lambda digest: [])

    def __call__(self, picture: Picture, pixels: Sequence[UInt8[np.ndarray, "height width 3"]]) -> Shown:
        digest = hashlib.sha256(
            repr((picture.size, [pixels[panel].shape for panel in picture.panels])).encode()
        )
        for panel in picture.panels:
            digest.update(np.ascontiguousarray(pixels[panel]).data)
        made = self._recent(digest.digest())
        if not made:
            made.append(self._prompter.patches(picture, pixels))
        return Shown(made[0], digest.digest())


def split_prefixes(prompter: Prompter, prompt: Encoded, shown: Sequence[Shown]) -> list[Prefix]:
    stops = np.flatnonzero(prompt.visual[:-1] & ~prompt.visual[1:]) + 1 + len(prompter.template.picture_end)
    prefixes, key, start = [], b"", 0
    for stop, (patches, digest) in zip(stops.tolist(), shown, strict=True):
        key = hashlib.sha256(key + digest + prompt.ids[start:stop].tobytes()).digest()
        prefixes.append(Prefix(key, start, stop, patches))
        start = stop
    return prefixes


def ends_in_loop(tokens: Sequence[int], runs: range) -> bool:
    """A mask's rows repeat by nature, so its runs count as one token. The last token may be a cut mask."""
    grouped = groupby(tokens, key=runs.__contains__)
    units = np.array(
        [unit for is_run, group in grouped for unit in ([hash(tuple(group))] if is_run else group)]
    )
    backwards = units[-2::-1]
    for period in range(1, len(backwards) // _LOOP_COPIES + 1):
        span = max(period * _LOOP_COPIES, _LOOP_TOKENS)
        if span <= len(backwards) and np.array_equal(backwards[: span - period], backwards[period:span]):
            return True
    return False
