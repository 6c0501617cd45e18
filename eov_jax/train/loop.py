"""The training loop of one stage."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from eov_jax.data.rows import COUNTS, Batch
from eov_jax.errors import EovError
from eov_jax.progress import progress_bar
from eov_jax.sharding.allocator import release_freed_memory
from eov_jax.sharding.hosts import any_host, is_leader
from eov_jax.train.checkpoints import Checkpoints, Place
from eov_jax.train.corpus import StagePlan
from eov_jax.train.feed import all_cursors, device_batches
from eov_jax.train.flops import step_flops
from eov_jax.train.hardware import peak_flops
from eov_jax.train.metrics import MetricsLog, mean_losses
from eov_jax.train.step import State, Totals, Trainer
from eov_jax.train.stopping import Stopped

log = logging.getLogger(__name__)


@dataclass
class Loop:
    trainer: Trainer
    mesh: Mesh
    checkpoints: Checkpoints
    metrics: MetricsLog
    validation: Sequence[Batch]
    learning_rate: Callable[[int], Any]
    stop: threading.Event

    def run(self, stage: StagePlan, state: State, place: Place) -> tuple[State, Place]:
        """Trains from `place` to the stage's end, and saves there."""
        config, last = self.trainer.config, stage.steps[-1]
        meter = _Meter(self, stage)
        with (
            closing(device_batches(stage.loader, self.mesh, place.cursors)) as batches,
            progress_bar() as bar,
            ExitStack() as trace,
        ):
            task = bar.add_task(f"stage {stage.number}", total=last, completed=place.step)
            while place.step < last:
                self._profile(trace, state, place.step + 1)
                problem = None
                try:
                    batch, cursors = next(batches)
                except (EovError, OSError) as error:
                    problem = error
                # Hosts stop together, at a step that all of them can save.
                if any_host(problem is not None or self.stop.is_set()):
                    meter.settle()
                    raise self._save_and_stop(state, place, problem)

                state, totals, gradient_norm = self._step(state, batch)
                place = place._replace(step=place.step + 1, cursors=cursors)
                # The host checks a step while the devices take the next.
                meter.follow(place.step, totals, gradient_norm)

                validates = place.step % config.eval_every == 0 or place.step == last
                saves = place.step % config.checkpoint_every == 0 or place.step == last
                if validates or saves or place.step % config.log_every == 0:  # a speed is of finished steps
                    meter.settle()
                if validates:
                    self.validate(state, place)
                if saves:
                    self._save(state, place)
                bar.update(
                    task, completed=place.step, description=f"stage {stage.number}, loss {meter.loss:.3f}"
                )
        return state, place

    def validate(self, state: State, place: Place) -> None:
        if not self.validation:
            return
        parts = [jax.device_get(self._validate(state, batch)) for batch in self.validation]
        release_freed_memory()
        losses = mean_losses(jax.tree.map(lambda *sums: sum(sums), *parts), "val_loss")
        self.metrics.write({"step": place.step, "stage": place.stage, **losses})
        log.info("Step %d, stage %d: validation loss %.4f", place.step, place.stage, losses["val_loss"])

    @cached_property
    def _step(self) -> Any:
        return self.trainer.jit_step()

    @cached_property
    def _validate(self) -> Any:
        return self.trainer.jit_validate()

    def _profile(self, trace: ExitStack, state: State, step: int) -> None:
        """Before `step`, starts or ends the trace, which also ends with its stage."""
        first, last = self.trainer.config.profile_steps or (0, -1)
        if is_leader() and step == first:
            trace.enter_context(jax.profiler.trace(os.fspath(self.metrics.path.parent / "tensorboard")))
        elif step == last + 1:
            jax.block_until_ready(state)
            trace.close()

    def _save(self, state: State, place: Place) -> None:
        self.metrics.flush()
        self.checkpoints.save(state, place._replace(cursors=all_cursors(place.cursors)))

    def _save_and_stop(self, state: State, place: Place, problem: Exception | None) -> BaseException:
        self._save(state, place)
        self.checkpoints.wait()
        saved = f"Progress is saved at step {place.step}; the same command resumes."
        if any_host(problem is not None):
            return EovError(f"{problem or 'another host met bad data'}. {saved}")
        return Stopped(f"asked to stop. {saved}")


class _Meter:
    """Checks each step's loss, and logs it with the speed since the last row."""

    def __init__(self, loop: Loop, stage: StagePlan) -> None:
        self._loop, self._stage = loop, stage
        self._pending: tuple[int, Totals, jax.Array] | None = None
        self._counts, self._since = np.zeros(len(COUNTS)), time.perf_counter()
        self.loss = math.nan

    def follow(self, step: int, totals: Totals, gradient_norm: jax.Array) -> None:
        self.settle()
        self._pending = step, totals, gradient_norm

    def settle(self) -> None:
        if self._pending is None:
            return
        step, totals, gradient_norm = jax.device_get(self._pending)
        self._pending, loop = None, self._loop
        self.loss = float(totals.losses.sum() / totals.supervised.sum())
        if not (math.isfinite(self.loss) and math.isfinite(gradient_norm)):
            good = loop.checkpoints.latest_step
            raise EovError(
                f"step {step} is not finite: its loss is {self.loss}, its gradient's norm {gradient_norm}. "
                + (f"The checkpoint of step {good} is kept." if good else "Nothing was saved.")
                + " Try a lower optimizer.learning_rate."
            )
        self._counts += totals.counts
        if step % loop.trainer.config.log_every == 0:
            row = {"step": int(step), "stage": self._stage.number, **mean_losses(totals, "loss")}
            rates = {
                "learning_rate": float(loop.learning_rate(step - 1)),
                "gradient_norm": float(gradient_norm),
            }
            loop.metrics.write(row | rates | self._fill(totals) | self._speed())

    def _fill(self, totals: Totals) -> dict[str, float]:
        loader, counts = self._stage.loader, dict(zip(COUNTS, totals.counts.tolist(), strict=True))
        return {
            "token_fill": counts["tokens"] / (loader.rows * loader.shape.tokens),
            "patch_fill": counts["patches"] / (loader.rows * loader.shape.strips * loader.shape.strip_length),
        }

    def _speed(self) -> dict[str, float]:
        now, trainer, mesh = time.perf_counter(), self._loop.trainer, self._loop.mesh
        rates = dict(zip(COUNTS, (self._counts / (now - self._since)).tolist(), strict=True))
        self._counts, self._since = np.zeros(len(COUNTS)), now
        speed = {"answers_per_second": rates.pop("answers"), "tokens_per_second": rates["tokens"]}
        if peak := peak_flops(mesh.devices.flat[0].device_kind):
            flops = step_flops(trainer.model, trainer.config.method.train_encoder, **rates)
            speed["mfu"] = flops / (peak * mesh.size)
        return speed
