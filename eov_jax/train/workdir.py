"""A run's folder, which belongs to one recipe and one body of data."""

import fcntl
import json
import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental.multihost_utils import broadcast_one_to_all

from eov_jax.config import TrainConfig
from eov_jax.data.files import absolute, is_remote, staged
from eov_jax.data.sources import Source
from eov_jax.errors import EovError, check_version
from eov_jax.sharding.hosts import any_host, barrier, is_leader

log = logging.getLogger(__name__)

RUN_VERSION = 1
_OUTPUTS = ("model", "stage1", "checkpoints", "metrics.jsonl", "eval")
_OPTIMIZER_KEYS = ("method.train_encoder", "optimizer.kernels")
# These change how a run is carried out or watched, not what it learns.
_FREE_KEYS: dict[str, Any] = {
    **dict.fromkeys(("mesh", "precision", "scan_layers", "remat", "validation", "accept_changes"), True),
    "profile_steps": True,
    **dict.fromkeys(
        ("log_every", "eval_every", "eval_batches", "checkpoint_every", "keep_checkpoints"), True
    ),
    "batch": {"device_rows", "loss_chunk"},
    "sources": {"__all__": {"path"}},
}


class Workdir:
    def __init__(self, path: epath.PathLike) -> None:
        self.path = absolute(path)
        self._manifest = self.path / "run.json"
        self._earlier: dict[str, Any] | None = None
        if self._manifest.exists():
            self._earlier = _read_manifest(self._manifest)
        elif taken := self._outputs():
            raise EovError(f"{self.path} has a {taken[0]} that is not this run's: choose another --workdir")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps a second run out of a local folder. The lock ends with the process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._check_shared()
        if is_remote(self.path) or not is_leader():
            yield
            return
        with open(self.path / ".lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EovError(f"another run is using {self.path}") from None
            yield

    def check_resumable(self, config: TrainConfig, sources: Mapping[str, Source], resumed_step: int) -> None:
        """A run that ended before its first checkpoint leaves the folder free for any recipe."""
        if not resumed_step:
            if models := [name for name in self._outputs() if name in ("model", "stage1")]:
                raise EovError(
                    f"{self.path} has a {models[0]} but no checkpoint to resume from, and training would "
                    "replace it: choose another --workdir, or score it with `eov eval`"
                )
            return
        if self._earlier is None:
            return
        before, now = _flat(self._earlier["recipe"]), _flat(_recipe(config, sources))
        keys = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
        changes = "; ".join(f"{key} was {before.get(key)!r} and is {now.get(key)!r}" for key in keys)
        if any(key in _OPTIMIZER_KEYS for key in keys):
            raise EovError(f"{changes}, which the optimiser's saved state does not fit. {self.start_anew}")
        if changes and not config.accept_changes:
            raise EovError(
                f"{self.path} holds a run with another recipe or other data: {changes}. "
                "Choose another --workdir, or go on from its checkpoint with --set accept_changes=true"
            )
        if changes:
            log.warning("Going on although %s.", changes)

    @property
    def start_anew(self) -> str:
        return f"To keep its weights, use a new --workdir and --set init_from={self.path}/checkpoints/STEP"

    def earlier_new_rows(self) -> dict[str, int]:
        """The first new row of each weight that the run's starting model lacked."""
        assert self._earlier is not None
        return self._earlier["new_rows"]

    def record(self, config: TrainConfig, sources: Mapping[str, Source], new_rows: dict[str, int]) -> None:
        manifest = {"version": RUN_VERSION, "recipe": _recipe(config, sources), "new_rows": new_rows}
        barrier("every host to read run.json")
        if is_leader():
            with staged(self._manifest) as draft:
                draft.write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    def _check_shared(self) -> None:
        """Hosts that wrote to their own disks would each keep a part of every checkpoint."""
        if jax.process_count() == 1:
            return
        mark = self.path / f".host-{broadcast_one_to_all(np.int32(secrets.randbits(31)))}"
        if is_leader():
            mark.write_text("")
        barrier("the work folder")
        unshared = any_host(not mark.exists(), "the work folder")
        if is_leader():
            mark.unlink()
        if unshared:
            raise EovError(f"the hosts do not share {self.path}: use a bucket or a network disk as --workdir")

    def _outputs(self) -> list[str]:
        paths = (self.path / name for name in _OUTPUTS)
        return [path.name for path in paths if (any(path.iterdir()) if path.is_dir() else path.exists())]


def _read_manifest(path: epath.Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_text())
        check_version(str(path), manifest["version"], RUN_VERSION)
    except (ValueError, KeyError, TypeError):
        raise EovError(f"{path} is not the record of an eov run: choose another --workdir") from None
    return manifest


def _recipe(config: TrainConfig, sources: Mapping[str, Source]) -> dict[str, Any]:
    data = {name: f"{len(source)} records, {source.fingerprint[:24]}" for name, source in sources.items()}
    return config.model_dump(mode="json", exclude=_FREE_KEYS) | {"data": data, "source_order": list(sources)}


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
