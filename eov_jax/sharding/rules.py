"""One table of how weights lie on the mesh. Kernels are `[in, out]`."""

import re
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

ROWS = ("data", "fsdp")  # the mesh axes that a batch's rows are spread over

_RULES: tuple[tuple[str, tuple[str | None, ...]], ...] = (
    (r"\.(bias|scale|query_biases|scale_logits)$", ()),
    (r"^decoder\.(embedding|head)$", ("tensor", "fsdp")),
    (r"^encoder\.(positions|patch\.kernel)$", (None, "fsdp")),
    (r"^acsa\..*\.down\.kernel$", ("fsdp", None)),
    (r"^acsa\..*\.up\.kernel$", (None, "fsdp")),
    (r"\.(query|key|value|gate|up)\.kernel$", ("fsdp", "tensor")),
    (r"\.(output|down)\.kernel$", ("tensor", "fsdp")),
)


def weight_sharding(name: str, shape: Sequence[int], mesh: Mesh | AbstractMesh) -> NamedSharding:
    """An axis that does not divide, such as an odd vocabulary, stays whole."""
    for pattern, axes in _RULES:
        if re.search(pattern, name):
            dividing = (
                axis if axis and size % mesh.shape[axis] == 0 else None
                for axis, size in zip(axes, shape, strict=False)
            )
            return NamedSharding(mesh, PartitionSpec(*dividing))
    raise KeyError(f"no sharding rule matches {name}")


def row_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROWS))


def replicated(mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def shard_weight(name: str, value: np.ndarray, mesh: Mesh) -> jax.Array:
    """Every host has the whole value, and gives its devices their shards."""
    sharding = weight_sharding(name, value.shape, mesh)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])
