"""The one attention function of the encoder, ACSA and the decoder."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from eov_jax.model.compute import Compute
from eov_jax.model.kernels import fused_attention, is_fused

Queries = Float[Array, "rows queries heads width"]
Keys = Float[Array, "rows keys kv_heads width"]
Heads = Float[Array, "rows kv_heads _length width"]
Scores = Float[Array, "rows #kv_heads queries keys"]


class Visibility(NamedTuple):
    """Who sees whom. Padding is segment 0 and sees itself, so that no softmax is empty.

    Without branches, a position sees its whole segment. With them it sees the earlier positions of its
    segment that lie in the shared prefix, branch 0, or in its own branch.
    """

    segments: Int[Array, "rows length"]
    branches: Int[Array, "rows length"] | None = None

    def dense(self) -> Bool[Array, "rows queries keys"]:
        visible = self.segments[:, :, None] == self.segments[:, None, :]
        if self.branches is None:
            return visible
        own, other = self.branches[:, :, None], self.branches[:, None, :]
        return visible & jnp.tri(self.segments.shape[1], dtype=bool) & ((other == 0) | (other == own))


def attention(q: Queries, k: Keys, v: Keys, visibility: Visibility, compute: Compute) -> Queries:
    q, k, v = (compute.by_rows(x, None, "tensor") for x in (q, k, v))
    if is_fused(compute.kernel, q.shape[-1]):
        return fused_attention(q, k, v, visibility.dense(), compute)
    return plain_attention(q, k, v, visibility.dense())


def plain_attention(q: Queries, k: Keys, v: Keys, visible: Bool[Array, "rows queries keys"]) -> Queries:
    """Two batched matmuls, with the heads that share keys folded into the query axis."""
    group = q.shape[2] // k.shape[2]
    q = rearrange(q * q.shape[-1] ** -0.5, "b q (h g) d -> b h (g q) d", g=group)
    k, v = (rearrange(x, "b k h d -> b h k d") for x in (k, v))
    hidden = jnp.where(jnp.tile(visible, (1, group, 1))[:, None], 0, -1e30)
    return rearrange(_mix(q, k, v, hidden), "b h (g q) d -> b q (h g) d", g=group)


def _mix_forward(q: Heads, k: Heads, v: Heads, hidden: Scores) -> tuple[Heads, tuple[Array, ...]]:
    """`softmax(q k^T + hidden) v`. The small result is normalised, and not the large weights."""
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32) + hidden
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    total, weights = weights.sum(-1, keepdims=True), weights.astype(v.dtype)
    mixed = (jnp.matmul(weights, v, preferred_element_type=jnp.float32) / total).astype(v.dtype)
    return mixed, (q, k, v, weights, total, mixed)


def _mix_backward(saved: tuple[Array, ...], cotangent: Heads) -> tuple[Heads, Heads, Heads, None]:
    """As in flash attention, the softmax's own term comes from the result: one pass over the weights."""
    q, k, v, weights, total, mixed = saved
    cotangent = (cotangent / total).astype(v.dtype)
    own = (cotangent.astype(jnp.float32) * mixed).sum(-1, keepdims=True)
    through = jnp.einsum("bhqd,bhkd->bhqk", cotangent, v, preferred_element_type=jnp.float32)
    scores = (weights * (through - own)).astype(v.dtype)
    return scores @ k, _sum_over_queries(scores, q), _sum_over_queries(weights, cotangent), None


def _sum_over_queries(weights: Scores, x: Heads) -> Heads:
    """`weights^T x`. The barriers keep XLA from transposing the weights, which is slow on the CPU."""
    barrier = jax.lax.optimization_barrier
    return barrier(barrier(x.mT) @ weights).mT


_mix = jax.custom_vjp(lambda *operands: _mix_forward(*operands)[0])
_mix.defvjp(_mix_forward, _mix_backward)
