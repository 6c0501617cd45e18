"""`metrics.jsonl` and TensorBoard."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import numpy as np
from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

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
        self._scratch = tempfile.TemporaryDirectory()
        events = Path(self._scratch.name if is_remote(folder) else folder / "tensorboard")
        events.mkdir(exist_ok=True)
        # Not `SummaryWriter`: on a full disk its thread dies, and the next row then waits for ever.
        self._board = EventsWriter(str(events / "events"), f".{resumed_step}")
        restart = SessionLog(status=SessionLog.START)  # TensorBoard forgets what it has from this step on
        self._board.write_event(Event(step=resumed_step and resumed_step + 1, session_log=restart))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()
        if self._board:
            self._board.close()
            self._scratch.cleanup()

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
            for tag, number in scalars.items():
                if key != "step" and not isinstance(number, str):
                    event = Event(step=row["step"], wall_time=time.time(), summary=scalar(tag, number))
                    self._board.write_event(event)
        self._board.flush()

    def flush(self) -> None:
        """Object storage has no append, so there the files are written whole, before each checkpoint."""
        if self._board and is_remote(self.path):
            self._rewrite()
            for events in Path(self._scratch.name).iterdir():
                with staged(self.path.parent / "tensorboard" / events.name) as draft:
                    draft.write_bytes(events.read_bytes())

    def _rewrite(self) -> None:
        with staged(self.path) as draft:
            draft.write_text("".join(self._lines), encoding="utf-8")
