"""Flat dicts of arrays as Orbax checkpoints. Every Orbax call for weights is here."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from jax.typing import DTypeLike
from orbax.checkpoint import v1 as ocp

from eov_jax.data.files import absolute
from eov_jax.errors import EovError
from eov_jax.model.network import Params
from eov_jax.sharding.rules import shard_weight, weight_sharding

SHARD_BYTES = 2**29  # what a conversion holds at once, unless one tensor is larger
Specs = Mapping[str, jax.ShapeDtypeStruct]


class Weights(ABC):
    """Stored weights under our names and in our layout, whatever the files."""

    specs: Specs

    @abstractmethod
    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Whole arrays in host memory, in their stored types."""

    def load(self, names: Sequence[str], mesh: Mesh, dtype: DTypeLike) -> Params:
        return {
            name: shard_weight(name, value.astype(dtype, copy=False), mesh)
            for group in in_shards({name: self.specs[name] for name in names})
            for name, value in self.read(group).items()
        }


class OrbaxWeights(Weights):
    """One item of a checkpoint. Every host makes the same calls."""

    def __init__(self, path: epath.Path, item: str = "state") -> None:
        self.path, self.item = absolute(path), item
        with self._reading():
            stored = ocp.metadata(self.path, checkpointable_name=item).metadata
            self.specs = {name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in stored.items()}

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        specs = {name: self.specs[name] for name in names}
        return self._restore({name: np.empty(spec.shape, spec.dtype) for name, spec in specs.items()})

    def load(self, names: Sequence[str], mesh: Mesh, dtype: DTypeLike) -> Params:
        shapes = {name: self.specs[name].shape for name in names}
        return self._restore(
            {
                name: jax.ShapeDtypeStruct(shape, dtype, sharding=weight_sharding(name, shape, mesh))
                for name, shape in shapes.items()
            }
        )

    def _restore(self, wanted: dict[str, Any]) -> dict[str, Any]:
        with self._reading():
            return dict(ocp.load(self.path, wanted, checkpointable_name=self.item)) if wanted else {}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        try:
            with context:
                yield
        except Exception as error:  # Orbax and TensorStore share no error type, not even `OSError`
            cause = str(error.__cause__ or error).split(" [source locations")[0][:300]
            raise EovError(f"cannot read the weights in {self.path}: {cause}") from error


def save_weights(path: epath.Path, params: Params) -> None:
    """Each host writes the shards that it holds."""
    with writing_context():
        ocp.save(absolute(path), dict(params))


def stream_weights(path: epath.Path, groups: Iterable[Params]) -> None:
    """The same checkpoint, from one process that holds one group at a time."""
    with writing_context():
        for group in groups:
            ocp.partial.save(absolute(path), group)
            del group  # before the next is read
        ocp.partial.finalize(absolute(path))


def in_shards(specs: Specs, limit: int = SHARD_BYTES) -> list[list[str]]:
    """The names in order, in groups of at most `limit` bytes."""
    groups: list[list[str]] = []
    room = 0
    for name, spec in specs.items():
        size = math.prod(spec.shape) * spec.dtype.itemsize
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def check_shapes(where: object, found: Specs, expected: Mapping[str, tuple[int, ...]]) -> None:
    misshapen = [
        f"{name} is {list(found[name].shape)}, not {list(shape)}"
        for name, shape in expected.items()
        if name in found and found[name].shape != shape
    ]
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "misshapen": misshapen,
    }
    findings = [
        f"{fault}: {', '.join(names[:4])}" + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        for fault, names in faults.items()
        if names
    ]
    if findings:
        raise EovError(f"the tensors of {where} do not fit its config; {'; '.join(findings)}")


def writing_context() -> ocp.Context:
    context = ocp.Context()
    context.array.saving.use_compression = False  # weights hardly compress
    context.memory.deepcopy_host_arrays = False
    return context
