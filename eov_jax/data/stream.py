"""One endless, seeded, mixed stream of visits to records, in which any place can be read at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import grain
import numpy as np

from eov_jax.config import QuestionConfig, SensorRecipe
from eov_jax.data.examples import Example
from eov_jax.data.sources import Source
from eov_jax.data.tasks.derive import derive
from eov_jax.errors import EovError
from eov_jax.sensors.scene import Scene, open_scene


class Share(NamedTuple):
    """A source's part in a stream."""

    source: Source
    indices: Sequence[int]
    weight: float = 1.0


@dataclass(frozen=True)
class Visit:
    """What is asked of one record at one time. No pixel has been decoded yet."""

    name: str  # the record and its place, for messages
    scene: Scene
    examples: list[Example]


class Stream:
    def __init__(
        self, shares: Sequence[Share], questions: QuestionConfig, recipe: SensorRecipe, seed: Sequence[int]
    ) -> None:
        self._shares, self._questions, self._recipe, self._seed = shares, questions, recipe, tuple(seed)
        visits = [len(share.indices) * share.weight for share in shares]
        self.epoch_length = sum(visits)
        order = np.random.SeedSequence(seed).generate_state(len(shares)) >> 1
        cycles = [
            grain.MapDataset.range(len(share.indices))
            .shuffle(int(order[number]))
            .repeat()
            .map_with_index(partial(_locate, number, len(share.indices)))
            for number, share in enumerate(shares)
        ]
        self._mixture = grain.MapDataset.mix(cycles, visits) if len(cycles) > 1 else cycles[0]

    def __getitem__(self, position: int) -> Visit:
        number, epoch, place = self._mixture[position]
        source, indices, _ = self._shares[number]
        index = int(indices[place])
        record = source[index]
        name = f"record {record.id!r} ({source.describe(index)})"
        view = epoch % self._questions.views if self._questions.views else epoch
        with blaming(name):
            scene = open_scene(record.media, self._recipe)
            rng = np.random.default_rng([*self._seed, number, index, view])
            return Visit(name, scene, derive(record, scene, self._questions, rng))


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except EovError as error:
        raise EovError(f"{name}: {error}") from None


def _locate(number: int, length: int, position: int, place: int) -> tuple[int, int, int]:
    return number, position // length, place
