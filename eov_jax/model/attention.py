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
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tile(visible, (1, group, 1))[:, None], scores, -1e30)
    mixed = jax.nn.softmax(scores).astype(v.dtype) @ v
    return rearrange(mixed, "b h (g q) d -> b q (h g) d", g=group)
