"""One training step, from a packed batch to new weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from einops import rearrange
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array, Float

from eov_jax.config import ModelConfig, TrainConfig
from eov_jax.data.packing import RowShape
from eov_jax.data.rows import COUNTS, MODALITIES, Batch, empty_row
from eov_jax.data.tasks.names import TASKS
from eov_jax.errors import EovError
from eov_jax.model.compute import Compute, matmul_precision
from eov_jax.model.kernels import choose_kernel
from eov_jax.model.network import Params, assemble, weight_shapes
from eov_jax.sharding.mesh import default_precision
from eov_jax.sharding.rules import replicated, row_sharding, weight_sharding
from eov_jax.train.loss import response_loss


class State(NamedTuple):
    trained: Params
    frozen: Params  # the encoder: no gradient, no optimiser state, no saved activation
    optimizer: Any


class Totals(NamedTuple):
    """Sums over a batch."""

    losses: Float[Array, "tasks modalities"]
    supervised: Float[Array, "tasks modalities"]
    counts: Float[Array, " counts"]


@dataclass(frozen=True)
class Trainer:
    config: TrainConfig
    model: ModelConfig
    optimizer: optax.GradientTransformation
    mesh: Mesh | AbstractMesh
    platform: str

    def step(self, state: State, batch: Batch) -> tuple[State, Totals, Float[Array, ""]]:
        """The new state, the batch's totals, and the gradient's norm before clipping."""
        gradients, totals = self.gradients(state, batch)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.trained)
        trained = optax.apply_updates(state.trained, updates)
        return State(trained, state.frozen, optimizer), totals, optax.tree.norm(gradients)

    def gradients(self, state: State, batch: Batch) -> tuple[Params, Totals]:
        """Of the mean loss of the whole batch's response tokens, however the batch is split."""
        trained, frozen = optax.tree.cast((state.trained, state.frozen), self.dtype)
        supervised = batch.counts[:, COUNTS.index("supervised")].sum()

        def mean_loss(trained: Params, part: Batch) -> tuple[Array, Totals]:
            loss, totals = self.loss(trained | frozen, part)
            return loss / supervised, totals

        def of_part(part: Batch) -> tuple[Params, Totals]:
            gradients, totals = jax.grad(mean_loss, has_aux=True)(trained, part)
            gradients = optax.tree.cast(gradients, jnp.float32)
            return jax.lax.with_sharding_constraint(gradients, self.shardings(gradients)), totals

        return self._sum_over_parts(of_part, batch, state.trained)

    def validate(self, state: State, batch: Batch) -> Totals:
        params = optax.tree.cast(state.trained | state.frozen, self.dtype)
        return self._sum_over_parts(lambda part: ({}, self.loss(params, part)[1]), batch, {})[1]

    def loss(self, params: Params, batch: Batch) -> tuple[Float[Array, ""], Totals]:
        network, compute = assemble(self.model, params), self.compute
        rows = len(batch.targets)
        strips = jax.tree.map(lambda x: compute.by_rows(rearrange(x, "r s ... -> (r s) ...")), batch.strips)
        with matmul_precision(self.dtype):
            visual = network.visual_tokens(network.encoder(strips, compute), strips.segments, compute)
            visual = [rearrange(tokens, "(r s) t d -> r (s t) d", r=rows) for tokens in visual]
            hidden = network(visual, batch.tokens, compute)
            table, chunk = network.decoder.output_table, self.config.batch.loss_chunk
            loss, losses = response_loss(hidden, table, batch.targets, self.model.token_count, chunk, compute)

        def by_group(values: Float[Array, "rows length"]) -> Float[Array, "tasks modalities"]:
            sums = jnp.zeros(len(TASKS) * len(MODALITIES)).at[batch.groups].add(values)
            return sums.reshape(len(TASKS), len(MODALITIES))

        return loss, Totals(by_group(losses), by_group(jnp.float32(batch.targets >= 0)), batch.counts.sum(0))

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.config.precision or default_precision(self.platform))

    @property
    def compute(self) -> Compute:
        kernel = choose_kernel(self.platform, self.dtype.name)
        return Compute(self.mesh, kernel, self.config.scan_layers, self.config.remat)

    def jit_step(self) -> Any:
        everywhere = replicated(self.mesh)
        outputs = self.shardings(self.abstract_state()), everywhere, everywhere
        return jax.jit(self.step, donate_argnums=0, out_shardings=outputs)

    def jit_validate(self) -> Any:
        return jax.jit(self.validate, out_shardings=replicated(self.mesh))

    def new_state(self, params: Params) -> State:
        trained, frozen = self._split(params)
        shardings = self.shardings(self.abstract_state().optimizer)
        return State(trained, frozen, jax.jit(self.optimizer.init, out_shardings=shardings)(trained))

    def abstract_state(self) -> State:
        shapes = weight_shapes(self.model)
        trained, frozen = self._split(
            {name: jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in shapes}
        )
        state = State(trained, frozen, jax.eval_shape(self.optimizer.init, trained))
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, self.shardings(state))

    def abstract_batch(self, shape: RowShape) -> Batch:
        rows, sharding = self.config.batch.rows, row_sharding(self.mesh)
        row = empty_row(shape, self.model.encoder)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype, sharding=sharding), row)

    def shardings(self, tree: Any) -> Any:
        """A gradient or a moment lies as the weight whose name it is filed under."""

        def of(path: Any, leaf: Any) -> Any:
            name = getattr(path[-1], "key", None)
            return weight_sharding(name, leaf.shape, self.mesh) if name else replicated(self.mesh)

        return jax.tree.map_with_path(of, tree)

    def _split(self, params: Params) -> tuple[Params, Params]:
        freezes = not self.config.method.train_encoder
        frozen = {name: value for name, value in params.items() if freezes and name.startswith("encoder.")}
        return {name: value for name, value in params.items() if name not in frozen}, frozen

    def _sum_over_parts(self, function: Any, batch: Batch, like: Params) -> tuple[Params, Totals]:
        count = accumulation_steps(self.config, self.mesh)
        if count == 1:
            return function(batch)
        # Each part takes every `count`-th row, so no row leaves its device.
        parts = jax.tree.map(lambda x: rearrange(x, "(r n) ... -> n r ...", n=count), batch)
        groups = jnp.zeros((len(TASKS), len(MODALITIES)))
        zeros = optax.tree.zeros_like(like), Totals(groups, groups, jnp.zeros(len(COUNTS)))

        def add(sums: Any, part: Batch) -> tuple[Any, None]:
            return optax.tree.add(sums, function(jax.tree.map(self.compute.by_rows, part))), None

        return jax.lax.scan(add, zeros, parts)[0]


def accumulation_steps(config: TrainConfig, mesh: Mesh | AbstractMesh) -> int:
    """The fewest equal parts that put no more than `batch.device_rows` rows on a device at once."""
    devices = mesh.shape["data"] * mesh.shape["fsdp"]
    rows, left = divmod(config.batch.rows, devices)
    if left:
        raise EovError(
            f"the mesh does not divide the batch: batch.rows={config.batch.rows} must be a multiple of "
            f"mesh.data x mesh.fsdp = {devices}"
        )
    most = config.batch.device_rows or rows
    return next(count for count in range(1, rows + 1) if rows % count == 0 and rows // count <= most)
