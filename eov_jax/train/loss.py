"""Cross-entropy of the response tokens, without ever holding all their logits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from eov_jax.model.compute import Compute, Hidden
from eov_jax.model.decoder import vocabulary_logits

Table = Float[Array, "vocabulary width"]
Targets = Int[Array, "rows length"]
Losses = Float[Array, "rows length"]

# Each device scores its own part of the vocabulary, for all the rows of its `data` group. So states travel,
# and neither the table nor its gradient is ever whole on a device.
_VOCABULARY = ("tensor", "fsdp")
_TABLE, _STATES, _LOGITS = (
    PartitionSpec(_VOCABULARY),
    PartitionSpec("data"),
    PartitionSpec("data", None, _VOCABULARY),
)


def response_loss(
    hidden: Hidden, table: Table, targets: Targets, token_count: int, chunk: int, compute: Compute
) -> tuple[Float[Array, ""], Losses]:
    """The sum over targets that are not -1, and each position's part, which carries no gradient."""
    length = targets.shape[1]
    chunk = min(chunk, length)
    # With each row's supervised positions first, the loop ends after the last chunk that has one.
    order = jnp.argsort(targets < 0, axis=1)
    take = jax.vmap(lambda row, index: row[index])
    padding = ((0, 0), (0, -length % chunk))
    hidden = jnp.pad(take(hidden, order), (*padding, (0, 0)))
    targets = jnp.pad(take(targets, order), padding, constant_values=-1)
    total, losses = _chunked(hidden, compute.laid_out(table, _TABLE), targets, token_count, chunk, compute)
    return total, jax.lax.stop_gradient(take(losses, jnp.argsort(order, axis=1)))


def _forward(
    hidden: Hidden, table: Table, targets: Targets, token_count: int, chunk: int, compute: Compute
) -> tuple[tuple[Float[Array, ""], Losses], tuple[Hidden, Table]]:
    """Takes the gradients while each chunk's logits exist, so that nothing is computed twice."""

    def add_chunk(index: Array, sums: tuple[Losses, Hidden, Table]) -> tuple[Losses, Hidden, Table]:
        losses, hidden_gradient, table_gradient = sums
        start = index * chunk
        states, wanted = (jax.lax.dynamic_slice_in_dim(x, start, chunk, axis=1) for x in (hidden, targets))
        states, wanted = (compute.laid_out(compute.by_rows(x), _STATES) for x in (states, wanted))
        logits = compute.laid_out(vocabulary_logits(states, table, token_count), _LOGITS)
        normaliser = jax.nn.logsumexp(logits, axis=-1)
        is_wanted = wanted[..., None] == jnp.arange(len(table))
        loss = jnp.where(wanted >= 0, normaliser - jnp.where(is_wanted, logits, 0).sum(-1), 0)
        error = jnp.where(wanted[..., None] >= 0, jnp.exp(logits - normaliser[..., None]) - is_wanted, 0)
        error = compute.laid_out(error.astype(table.dtype), _LOGITS)
        table_gradient += jnp.einsum("bcv,bcd->vd", error, states, preferred_element_type=jnp.float32)
        return (
            jax.lax.dynamic_update_slice_in_dim(losses, compute.by_rows(loss), start, axis=1),
            jax.lax.dynamic_update_slice_in_dim(
                hidden_gradient, compute.by_rows(error @ table), start, axis=1
            ),
            compute.laid_out(table_gradient, _TABLE),
        )

    chunks = -(-(targets >= 0).sum(1).max() // chunk)
    zeros = jnp.zeros(targets.shape), jnp.zeros_like(hidden), jnp.zeros_like(table, jnp.float32)
    losses, hidden_gradient, table_gradient = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
    return (losses.sum(), losses), (hidden_gradient, table_gradient.astype(table.dtype))


def _backward(
    token_count: int,
    chunk: int,
    compute: Compute,
    gradients: tuple[Hidden, Table],
    scales: tuple[Array, Losses],
) -> tuple[Hidden, Table, None]:
    hidden, table = ((gradient * scales[0]).astype(gradient.dtype) for gradient in gradients)
    return hidden, table, None


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _chunked(
    hidden: Hidden, table: Table, targets: Targets, token_count: int, chunk: int, compute: Compute
) -> tuple[Float[Array, ""], Losses]:
    return _forward(hidden, table, targets, token_count, chunk, compute)[0]


_chunked.defvjp(_forward, _backward)
