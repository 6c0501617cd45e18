"""ACSA: the encoder's last layer attends to its earlier ones, within each picture.

Q_s = F_N W_Q + dq_s        K_s = F_s Wd_K,s Wu_K,s        V_s = F_s Wd_V,s Wu_V,s
A_s = softmax(Q_s K_s^T / sqrt(d_h)) V_s
F_N' = F_N + LayerNorm((sum_s softmax(w)_s A_s) W_O)
"""

import jax
import jax.numpy as jnp
from flax import nnx

from eov_jax.config import AcsaConfig, EncoderConfig
from eov_jax.model.attention import Visibility, attention
from eov_jax.model.compute import Compute, Hidden
from eov_jax.model.encoder import Features
from eov_jax.model.layers import LayerNorm, Linear, join_heads, split_heads, weight


class LowRank(nnx.Module):
    def __init__(self, width: int, rank: int) -> None:
        self.down, self.up = Linear(width, rank, bias=False), Linear(rank, width, bias=False)

    def __call__(self, x: Hidden) -> Hidden:
        return self.up(self.down(x))


class Acsa(nnx.Module):
    def __init__(self, config: AcsaConfig, encoder: EncoderConfig) -> None:
        width, scales = encoder.width, len(encoder.taps)
        self.heads = config.heads
        self.query = Linear(width, width, bias=False)
        self.query_biases = weight(scales, width)
        self.keys = nnx.List(LowRank(width, config.rank) for _ in range(scales))
        self.values = nnx.List(LowRank(width, config.rank) for _ in range(scales))
        self.scale_logits = weight(scales)
        self.output = Linear(width, width, bias=False)
        self.norm = LayerNorm(width, encoder.norm_eps)

    def __call__(self, features: Features, visibility: Visibility, compute: Compute) -> Hidden:
        query = self.query(features.last)
        shares = jax.nn.softmax(self.scale_logits[...].astype(jnp.float32)).astype(query.dtype)
        fused = jnp.zeros_like(query)
        for scale, tap in enumerate(features.taps):
            projected = query + self.query_biases[scale], self.keys[scale](tap), self.values[scale](tap)
            q, k, v = (split_heads(x, self.heads) for x in projected)
            fused += shares[scale] * join_heads(attention(q, k, v, visibility, compute))
        return features.last + self.norm(self.output(fused))
