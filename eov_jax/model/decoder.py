"""The language decoder, with DeepStack: `H_s <- H_s + phi_s(F_s)` after each of its first layers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from eov_jax.config import ModelConfig
from eov_jax.model.attention import Keys, Queries
from eov_jax.model.compute import Compute, Hidden
from eov_jax.model.layers import Linear, RMSNorm, join_heads, split_heads, weight
from eov_jax.model.rope import Rotation, token_rotation

# Attention given one layer's cache, which it returns updated. Training has none.
Attend = Callable[[Queries, Keys, Keys, Any], tuple[Queries, Any]]


class DecoderLayer(nnx.Module):
    def __init__(self, model: ModelConfig) -> None:
        config = self.config = model.decoder
        width, head_width = config.width, config.head_width
        has_head_norms = model.family == "qwen3_vl"
        self.attention_norm = RMSNorm(width, config.norm_eps)
        self.query = Linear(width, config.heads * head_width, bias=False)
        self.key, self.value = (Linear(width, config.kv_heads * head_width, bias=False) for _ in range(2))
        self.query_norm = RMSNorm(head_width, config.norm_eps) if has_head_norms else None
        self.key_norm = RMSNorm(head_width, config.norm_eps) if has_head_norms else None
        self.output = Linear(config.heads * head_width, width, bias=False)
        self.mlp_norm = RMSNorm(width, config.norm_eps)
        self.gate, self.up = (Linear(width, config.mlp_width, bias=False) for _ in range(2))
        self.down = Linear(config.mlp_width, width, bias=False)

    def __call__(self, x: Hidden, rotate: Rotation, attend: Attend, cache: Any) -> tuple[Hidden, Any]:
        normed = self.attention_norm(x)
        q = split_heads(self.query(normed), self.config.heads)
        k, v = (split_heads(project(normed), self.config.kv_heads) for project in (self.key, self.value))
        if self.query_norm is not None and self.key_norm is not None:
            q, k = self.query_norm(q), self.key_norm(k)
        attended, cache = attend(rotate(q), rotate(k), v, cache)
        x += self.output(join_heads(attended))
        normed = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed)), cache


class Decoder(nnx.Module):
    def __init__(self, model: ModelConfig) -> None:
        config = self.config = model.decoder
        self.token_count = model.token_count
        self.embedding = weight(config.vocab_size, config.width)
        self.layers = nnx.List(DecoderLayer(model) for _ in range(config.depth))
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.head = None if config.tied else weight(config.vocab_size, config.width)

    def __call__(
        self,
        x: Hidden,
        positions: Int[Array, "rows length 3"],
        attend: Attend,
        compute: Compute,
        deepstack: Sequence[Hidden] = (),
        caches: Sequence[Any] | None = None,
    ) -> tuple[Hidden, list[Any]]:
        """The normalised last state, and each layer's cache. `deepstack` is zero where a token is text."""
        rotate = token_rotation(positions, self.config)
        layers = list(self.layers)
        caches = [None] * len(layers) if caches is None else caches

        def step(layer: DecoderLayer, x: Hidden, cache: Any) -> tuple[Hidden, Any]:
            x, cache = layer(x, rotate, attend, cache)
            compute.observe("layer", x)
            return x, cache

        updated = []
        for index, features in enumerate(deepstack):
            x, cache = compute.run_layers(step, [layers[index]], x, [caches[index]])
            x += features
            updated += cache
        x, later = compute.run_layers(step, layers[len(deepstack) :], x, caches[len(deepstack) :])
        return self.norm(x), updated + later

    @property
    def output_table(self) -> Float[Array, "vocabulary width"]:
        return (self.embedding if self.head is None else self.head)[...]

    def logits(self, hidden: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return vocabulary_logits(hidden, self.output_table, self.token_count)


def vocabulary_logits(
    hidden: Float[Array, "... width"], table: Float[Array, "vocabulary width"], token_count: int
) -> Float[Array, "... vocabulary"]:
    """Float32 logits, in which the table's padding rows can never win."""
    logits = jnp.einsum("...d,vd->...v", hidden, table, preferred_element_type=jnp.float32)
    return (
        logits
        if token_count == len(table)
        else jnp.where(jnp.arange(len(table)) < token_count, logits, -1e30)
    )
