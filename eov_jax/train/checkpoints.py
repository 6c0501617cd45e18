"""Checkpoints: weights, optimiser state and the place in the data. They restore on any mesh."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from eov_jax.data.loader import Cursors
from eov_jax.errors import EovError, check_version
from eov_jax.sharding.allocator import release_freed_memory
from eov_jax.train.step import State
from eov_jax.weights.store import writing_context

CHECKPOINT_VERSION = 1
_LARGE_STATE = 2**30  # bytes


class Place(NamedTuple):
    step: int  # steps done
    stage: int
    cursors: Cursors
    stream: str  # what the cursors are cursors of


class Checkpoints:
    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder = folder
        self._checkpointer = ocp.training.Checkpointer(
            folder,
            context=writing_context(),
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )
        latest = self._checkpointer.latest
        self.latest_step = latest.step if latest else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._blaming("write"):
            self._checkpointer.close()

    def save(self, state: State, place: Place) -> None:
        """Returns once the arrays have left the devices; the files follow.

        A large state on the CPU is written at once, since its copy would compete with the next step's memory.
        """
        if place.step <= self.latest_step:
            return
        items = {
            "params": state.trained | state.frozen,
            "optimizer": _by_path(state.optimizer),
            "place": place._asdict() | {"version": CHECKPOINT_VERSION, "cursors": place.cursors.tolist()},
        }
        arrays = jax.tree.leaves(state)
        in_host_memory = all(device.platform == "cpu" for device in arrays[0].devices())
        with self._blaming("write"):
            self._checkpointer.save_checkpointables_async(place.step, items, force=True)
        if in_host_memory and sum(array.nbytes for array in arrays) > _LARGE_STATE:
            self.wait()
            release_freed_memory()
        self.latest_step = place.step

    def wait(self) -> None:
        with self._blaming("write"):
            self._checkpointer.wait()

    def place(self) -> Place:
        with self._blaming("read"):
            place = self._checkpointer.load_checkpointables(self.latest_step, {"place": None})["place"]
        check_version(f"the checkpoint of step {self.latest_step}", place.pop("version"), CHECKPOINT_VERSION)
        return Place(**place | {"cursors": np.int32(place["cursors"])})

    def restore(self, abstract: State) -> State:
        wanted = {"params": abstract.trained | abstract.frozen, "optimizer": _by_path(abstract.optimizer)}
        with self._blaming("read"):
            items = self._checkpointer.load_checkpointables(self.latest_step, wanted)
        trained, frozen = ({name: items["params"][name] for name in part} for part in abstract[:2])
        moments = [items["optimizer"][path] for path in wanted["optimizer"]]
        return State(trained, frozen, jax.tree.unflatten(jax.tree.structure(abstract.optimizer), moments))

    @contextmanager
    def _blaming(self, verb: str) -> Iterator[None]:
        """A save fails in the background, and Orbax raises that at the next call."""
        try:
            yield
        except Exception as error:  # Orbax and TensorStore share no error type
            cause = str(error).split(" [source locations")[0][-400:]
            raise EovError(
                f"cannot {verb} a checkpoint in {self._folder}: {cause}. The earlier ones are kept"
            ) from error


def _by_path(tree: object) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
