"""How the network is run, as opposed to what it computes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from eov_jax.sharding.rules import ROWS

Kernel = Literal["xla", "splash", "cudnn"]
Hidden = Float[Array, "rows length width"]


def _ignore(name: str, value: Array) -> None:
    pass


@dataclass(frozen=True)
class Compute:
    mesh: Mesh | AbstractMesh | None = None  # None leaves the layout of activations to the compiler
    kernel: Kernel = "xla"
    scan: bool = False
    remat: bool = False
    observe: Callable[[str, Array], None] = _ignore  # sees each stage's output, to compare frameworks

    def by_rows(self, x: Array, *axes: str | None) -> Array:
        """Spreads the leading axis over the batch's devices, and later ones over `axes`."""
        return self.laid_out(x, PartitionSpec(ROWS, *axes))

    def laid_out(self, x: Array, layout: PartitionSpec) -> Array:
        if self.mesh is None or self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, layout))

    def run_layers(
        self,
        step: Callable[[Any, Hidden, Any], tuple[Hidden, Any]],
        layers: Sequence[Any],
        x: Hidden,
        states: Sequence[Any],
    ) -> tuple[Hidden, list[Any]]:
        """Applies `step(layer, x, state)` for each layer and its state.

        Weights are stored layer by layer and stacked here, so a checkpoint serves both ways of running.
        """
        scan = self.scan and len(layers) > 1

        def apply(x: Hidden, layer_and_state: tuple[Any, Any]) -> tuple[Hidden, Any]:
            x, state = step(layer_and_state[0], self.by_rows(x), layer_and_state[1])
            return self.by_rows(x), state

        if self.remat:
            apply = jax.checkpoint(apply, prevent_cse=not scan)
        pairs = list(zip(layers, states, strict=True))
        if scan:
            x, stacked = jax.lax.scan(apply, x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *pairs))
            return x, [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(len(pairs))]
        results = []
        for pair in pairs:
            x, state = apply(x, pair)
            results.append(state)
        return x, results


def matmul_precision(dtype: Any) -> AbstractContextManager[Any]:
    """Accelerators round float32 products unless told not to."""
    return jax.default_matmul_precision("highest" if jnp.dtype(dtype) == jnp.float32 else "default")
