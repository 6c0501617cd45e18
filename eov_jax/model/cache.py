"""The decoder's keys and values, kept in a pool with one slot for each token.

A row names the slots of its tokens in a table, so rows share a prefix without copying it, and a row can leave
or join a batch at no cost. Each lane, a replica along the mesh's data axes, has its own pool.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from eov_jax.config import DecoderConfig
from eov_jax.model.attention import Keys, Queries
from eov_jax.sharding.rules import ROWS


class Pool(NamedTuple):
    """One layer's cache."""

    keys: Float[Array, "lanes kv_heads slots width"]
    values: Float[Array, "lanes kv_heads slots width"]


def pool_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROWS, "tensor"))


def empty_pools(config: DecoderConfig, lanes: int, slots: int, dtype: Any, mesh: Mesh) -> list[Pool]:
    shape = lanes, config.kv_heads, slots, config.head_width
    zeros = jax.jit(partial(jnp.zeros, shape, dtype), out_shardings=pool_sharding(mesh))
    return [Pool(zeros(), zeros()) for _ in range(config.depth)]


@partial(jax.jit, static_argnames="block")  # traced once for all layers
def cached_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    pool: Pool,
    *,
    table: Int[Array, "rows limit"],
    indices: Int[Array, "rows queries"],
    block: int,
) -> tuple[Queries, Pool]:
    """Stores each token at its index in its row's table, then attends causally. An index of -1 is padding.

    Rows are grouped by lane. All rows store before any attends, so one may continue another in the same call.
    The pool is read `block` tokens at a time, up to the longest row, so no shape depends on a length.
    """
    lanes, heads, slot_count, width = pool.keys.shape
    group = q.shape[2] // heads
    slots = jnp.where(indices >= 0, jnp.take_along_axis(table, indices, 1), slot_count).reshape(lanes, -1)
    k, v = (rearrange(x, "(l r) q h d -> l h (r q) d", l=lanes) for x in (k, v))
    pool = Pool(_store(pool.keys, slots, k), _store(pool.values, slots, v))

    q = rearrange(q * width**-0.5, "(l r) q (h g) d -> l h r (g q) d", l=lanes, g=group)
    last_visible = rearrange(jnp.tile(indices, group), "(l r) q -> l 1 r q 1", l=lanes)
    table = table.reshape(lanes, -1, table.shape[-1])

    def read(step: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = running
        places = jax.lax.dynamic_slice_in_dim(table, step * block, block, axis=2)
        keys, values = _fetch(pool.keys, places), _fetch(pool.values, places)
        scores = jnp.einsum("lhrqd,lhrkd->lhrqk", q, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(step * block + jnp.arange(block) <= last_visible, scores, -1e30)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        added = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), mixed * decay + added

    nothing = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = nothing - 1e30, nothing, jnp.zeros(q.shape, jnp.float32)
    _, total, mixed = jax.lax.fori_loop(0, jnp.maximum(indices.max(), 0) // block + 1, read, start)
    return rearrange((mixed / total).astype(q.dtype), "l h r (g q) d -> (l r) q (h g) d", g=group), pool


@jax.vmap
@partial(jax.vmap, in_axes=(0, None, 0))
def _store(stored: Array, slots: Array, new: Array) -> Array:
    return stored.at[slots].set(new, mode="drop", wrap_negative_indices=False)


@jax.vmap
@partial(jax.vmap, in_axes=(0, None))
def _fetch(stored: Array, slots: Array) -> Array:
    return stored.at[slots].get(mode="promise_in_bounds", wrap_negative_indices=False)
