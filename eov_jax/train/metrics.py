"""`metrics.jsonl` and TensorBoard."""

import json
import os
from typing import Any, Self

import numpy as np
from etils import epath
from tensorboardX import SummaryWriter

from eov_jax.data.files import is_remote, staged
from eov_jax.data.rows import MODALITIES
from eov_jax.data.tasks.names import TASKS
from eov_jax.sharding.hosts import is_leader
from eov_jax.train.step import Totals


def mean_losses(totals: Totals, key: str) -> dict[str, Any]:
    """The mean over response tokens: of all, by task and by sensor."""

    def by(names: tuple[str, ...], axis: int) -> dict[str, float]:
        sums = zip(names, totals.losses.sum(axis), totals.supervised.sum(axis), strict=True)
        return {name: float(loss / count) for name, loss, count in sums if count}

    mean = float(np.sum(totals.losses, dtype=float) / np.sum(totals.supervised))
    return {key: mean, f"{key}_by_task": by(TASKS, 1), f"{key}_by_sensor": by(MODALITIES, 0)}


class MetricsLog:
    """Rows after `resumed_step` are from steps that were lost and will be taken again, so they go."""

    def __init__(self, folder: epath.Path, resumed_step: int) -> None:
        self.path = folder / "metrics.jsonl"
        self._lines: list[str] = []
        self._board = None
        if not is_leader():
            return
        if resumed_step and self.path.exists():
            whole = [line for line in self.path.read_text().splitlines(keepends=True) if line.endswith("\n")]
            self._lines = [line for line in whole if json.loads(line)["step"] <= resumed_step]
        self._rewrite()
        purge = resumed_step + 1 if resumed_step else 0
        self._board = SummaryWriter(os.fspath(folder / "tensorboard"), purge_step=purge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()
        if self._board:
            self._board.close()

    def write(self, row: dict[str, Any]) -> None:
        if self._board is None:
            return
        self._lines.append(json.dumps(row) + "\n")
        if not is_remote(self.path):
            with open(self.path, "a", encoding="utf-8") as file:
                file.write(self._lines[-1])
        for key, value in row.items():
            scalars = (
                {f"{key}/{name}": value[name] for name in value} if isinstance(value, dict) else {key: value}
            )
            for tag, scalar in scalars.items():
                if key != "step" and not isinstance(scalar, str):
                    self._board.add_scalar(tag, scalar, row["step"])

    def flush(self) -> None:
        """Object storage has no append, so there the file is written whole, before each checkpoint."""
        if self._board and is_remote(self.path):
            self._rewrite()

    def _rewrite(self) -> None:
        with staged(self.path) as draft:
            draft.write_text("".join(self._lines), encoding="utf-8")
