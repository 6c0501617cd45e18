"""A run's data: its sources, what each stage draws from them, and what a sample of that says of the rest."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from eov_jax.config import Modality, SensorRecipe, Stage, TrainConfig
from eov_jax.data.loader import Lane, Loader, first_cursors
from eov_jax.data.packing import RowShape, Segment, fit_row_shape, segments_of
from eov_jax.data.records import Record
from eov_jax.data.rows import count_work
from eov_jax.data.simulator import simulate
from eov_jax.data.sources import Source, open_source, stages_of
from eov_jax.data.stream import Share, Stream, Visit
from eov_jax.errors import EovError
from eov_jax.prompt.prompter import Prompter
from eov_jax.slis.shapes import Shape

log = logging.getLogger(__name__)

SAMPLE_VISITS = 256
_SAMPLE_ROWS = 64


@dataclass(frozen=True)
class StagePlan:
    number: Stage
    loader: Loader
    steps: range  # counted across stages, from 1


class SimulatedSource(Source):
    def __init__(self, modality: Modality, count: int, seed: int) -> None:
        self.modality, self.seed = modality, seed
        self.name, self.fingerprint = f"simulated_{modality}", f"{count} scenes of seed {seed}"
        self.stages = np.full(count, sum(stages_of(modality)), np.uint8)

    def describe(self, index: int) -> str:
        return self.name

    def _read(self, index: int) -> Record:
        return simulate(self.modality, self.seed, index)


class Corpus:
    def __init__(self, config: TrainConfig, recipe: SensorRecipe) -> None:
        self._config, self._recipe = config, recipe
        self.sources = {name: open_source(source.path) for name, source in config.sources.items()}
        if not self.sources:
            simulated = (SimulatedSource(*scenes, config.seed) for scenes in config.simulated_scenes.items())
            self.sources = {source.name: source for source in simulated}
        if not self.sources:
            raise EovError("there is nothing to train on: give --data FILE")
        self.streams: dict[Stage, Stream] = {}
        for number in (1, 2):
            stage = self._config.stage1 if number == 1 else self._config.stage2
            shares = list(self._shares(number))
            if not shares:
                log.info("Stage %d is skipped: no source has data for it.", number)
            elif (stage.epochs if stage.steps is None else stage.steps) == 0:
                log.info("Stage %d is skipped: it is set to no steps.", number)
            else:
                self.streams[number] = Stream(shares, config.questions, recipe, (config.seed, number))
        if not self.streams:
            raise EovError("both stages are skipped, so there is nothing to train")

    @cached_property
    def sample(self) -> list[Visit]:
        return [stream[position] for stream in self.streams.values() for position in range(SAMPLE_VISITS)]

    @cached_property
    def signature(self) -> str:
        """Of all that decides which segment a lane's cursor points to."""
        keys: dict[str, Any] = dict.fromkeys(("seed", "questions", "pixels", "sensors"), True)
        keys["method"] = {"mask_frame"}
        keys |= {"batch": {"rows", "row_tokens"}, "sources": {"__all__": {"weight", "stages"}}}
        prints = [source.fingerprint for source in self.sources.values()]
        return hashlib.sha256(f"{self._config.model_dump_json(include=keys)}{prints}".encode()).hexdigest()

    @property
    def has_windows(self) -> bool:
        return any(not one.view.is_whole(visit.scene.size) for visit in self.sample for one in visit.examples)

    def texts(self) -> Iterator[str]:
        """The sample's words, for a new model to learn its tokens from."""
        conversations = (
            one for visit in self.sample for view in visit.examples for one in view.conversations
        )
        for part in (part for one in conversations for message in one.messages for part in message.parts):
            yield part.label if isinstance(part, Shape) else str(part)

    def plan(self, prompter: Prompter) -> list[StagePlan]:
        batch = self._config.batch
        segments = [one for visit in self.sample for one in segments_of(visit, prompter, batch.row_tokens)]
        shape = fit_row_shape(segments, batch, prompter.strip_length)
        plans, first = [], 1
        for number, stream in self.streams.items():
            loader = Loader(stream, prompter, shape, batch.rows)
            stage = self._config.stage1 if number == 1 else self._config.stage2
            steps = stage.steps or math.ceil(stage.epochs * _epoch_rows(loader) / batch.rows)
            plans.append(StagePlan(number, loader, range(first, first + steps)))
            first += steps
        return plans

    def validation_loader(self, sources: Sequence[Source], prompter: Prompter, shape: RowShape) -> Loader:
        shares = [Share(source, range(len(source))) for source in sources]
        questions = self._config.questions.model_copy(update={"flips": False})
        stream = Stream(shares, questions, self._recipe, (self._config.seed, 0))
        return Loader(stream, prompter, shape, self._config.batch.rows)

    def _shares(self, stage: Stage) -> Iterator[Share]:
        for name, source in self.sources.items():
            settings = self._config.sources.get(name)
            if settings is None or settings.stages is None:
                indices = source.indices(stage)
            else:
                indices = range(len(source) if stage in settings.stages else 0)
            weight = settings.weight if settings else 1.0
            if len(indices) and weight:
                yield Share(source, indices, weight)


def sample_counts(loader: Loader) -> Float[np.ndarray, " counts"]:
    """The work in a mean row, in the order of `COUNTS`."""
    return np.mean([count_work(row) for row in _sample_rows(loader)], 0)


def _epoch_rows(loader: Loader) -> float:
    """The rows that one visit to each record makes."""
    visits = sum(segment.share for row in _sample_rows(loader) for segment in row)
    return loader.stream.epoch_length * _SAMPLE_ROWS / visits


def _sample_rows(loader: Loader) -> Iterator[list[Segment]]:
    lane = Lane(loader, 0, first_cursors(1)[0])
    return (lane.next_segments() for _ in range(_SAMPLE_ROWS))
