"""The vision encoder: pictures at their own resolution, tapped at several depths."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from eov_jax.config import EncoderConfig, ModelConfig
from eov_jax.model.attention import Visibility, attention
from eov_jax.model.compute import Compute, Hidden
from eov_jax.model.layers import LayerNorm, Linear, join_heads, split_heads, weight
from eov_jax.model.rope import Rotation, patch_rotation
from eov_jax.prompt.strips import Strips


class Features(NamedTuple):
    last: Float[Array, "*strips patches width"]
    taps: tuple[Float[Array, "*strips patches width"], ...]


class EncoderBlock(nnx.Module):
    def __init__(self, config: EncoderConfig) -> None:
        width = config.width
        self.heads = config.heads
        self.attention_norm = LayerNorm(width, config.norm_eps)
        self.query, self.key, self.value, self.output = (Linear(width, width) for _ in range(4))
        self.mlp_norm = LayerNorm(width, config.norm_eps)
        self.up, self.down = Linear(width, config.mlp_width), Linear(config.mlp_width, width)

    def __call__(
        self, x: Hidden, rotate: Rotation | None, visibility: Visibility, compute: Compute
    ) -> Hidden:
        normed = self.attention_norm(x)
        q, k, v = (split_heads(project(normed), self.heads) for project in (self.query, self.key, self.value))
        if rotate is not None:
            q, k = rotate(q), rotate(k)
        x += self.output(join_heads(attention(q, k, v, visibility, compute)))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=True))


class Encoder(nnx.Module):
    def __init__(self, model: ModelConfig) -> None:
        config = self.config = model.encoder
        self.pixels = model.pixels
        self.has_rope = model.family == "qwen3_vl"
        self.patch = Linear(3 * config.frames * config.patch**2, config.width)
        self.positions = weight(config.position_side**2, config.width)
        self.blocks = nnx.List(EncoderBlock(config) for _ in range(config.depth))
        self.norm = LayerNorm(config.width, config.norm_eps) if model.family == "idefics3" else None

    def __call__(self, strips: Strips, compute: Compute) -> Features:
        pixels = self._normalise(strips.pixels)
        compute.observe("pixels", pixels)
        x = self.patch(pixels) + self._learned_positions(strips.places)
        compute.observe("patches", x)
        rotate = patch_rotation(strips.places, self.config) if self.has_rope else None
        visibility = Visibility(strips.segments)

        def step(block: EncoderBlock, x: Hidden, _: None) -> tuple[Hidden, None]:
            return block(x, rotate, visibility, compute), None

        outputs, start = {}, 0
        for last in sorted({*self.config.taps, self.config.depth - 1}):
            blocks = list(self.blocks)[start : last + 1]
            x, _ = compute.run_layers(step, blocks, x, [None] * len(blocks))
            outputs[last], start = x, last + 1
        return Features(
            x if self.norm is None else self.norm(x), tuple(outputs[tap] for tap in self.config.taps)
        )

    def _normalise(
        self, pixels: Int[Array, "strips patches values"]
    ) -> Float[Array, "strips patches values"]:
        mean, std = (
            np.repeat(np.array(x, np.float32), pixels.shape[-1] // 3)
            for x in (self.pixels.mean, self.pixels.std)
        )
        normalised = (pixels.astype(jnp.float32) / 255 - mean) / std
        return normalised.astype(self.positions[...].dtype)

    def _learned_positions(self, places: Int[Array, "strips patches 4"]) -> Hidden:
        """The table resampled bilinearly with its corners aligned, as a matmul for a cheap gradient."""
        side, table = self.config.position_side, self.positions[...]
        source = places[..., :2] * (side - 1) / jnp.maximum(places[..., 2:] - 1, 1)
        nearness = jax.nn.relu(1 - jnp.abs(source[..., None] - jnp.arange(side)))
        weights = nearness[..., 0, :, None] * nearness[..., 1, None, :]
        return weights.reshape(*places.shape[:-1], side * side).astype(table.dtype) @ table
