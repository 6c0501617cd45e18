"""The choices that a task makes, and the form of what it yields."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from eov_jax.prompt.messages import Part

T = TypeVar("T")
Text = str | Sequence[Part]
Questions = Iterator[tuple[Text, Text]]  # distinct questions with their answers, made as they are taken

NOTHING = "None."
PLAIN_SHARE = 0.7  # of questions take their task's first wording


@dataclass(frozen=True)
class Dice:
    """With `plain`, as in evaluation, the first wording is always taken and nothing occasional happens."""

    rng: np.random.Generator
    plain: bool = False
    max_masks: float = math.inf  # in one answer

    def pick(self, options: Sequence[T]) -> T:
        return options[int(self.rng.random() * len(options))]

    def shuffled(self, options: Iterable[T]) -> list[T]:
        return sorted(options, key=lambda _: self.rng.random())

    def sometimes(self, share: float) -> bool:
        return not self.plain and self.rng.random() < share

    def wording(self, *options: T) -> T:
        return self.pick(options[1:]) if options[1:] and self.sometimes(1 - PLAIN_SHARE) else options[0]
