"""Rotary positions. Angles are elementwise products in float32, since a matmul would round the positions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from eov_jax.config import DecoderConfig, EncoderConfig


class Rotation(NamedTuple):
    cos: Float[Array, "rows length 1 width"]
    sin: Float[Array, "rows length 1 width"]

    def __call__(self, x: Float[Array, "rows length heads width"]) -> Float[Array, "rows length heads width"]:
        # (first, second) -> (-second, first): exact as a product, and cheaper than slicing and joining.
        quarter_turn = np.kron([[0, 1], [-1, 0]], np.eye(x.shape[-1] // 2)).astype(x.dtype)
        return (x * self.cos + (x @ quarter_turn) * self.sin).astype(x.dtype)


def patch_rotation(places: Int[Array, "rows length 4"], config: EncoderConfig) -> Rotation:
    """Half of the frequencies turn with a patch's row, and half with its column."""
    count = config.width // config.heads // 4
    return _rotation(places, np.repeat([0, 1], count), np.tile(_frequencies(count, config.rope_theta), 2))


def token_rotation(positions: Int[Array, "rows length 3"], config: DecoderConfig) -> Rotation:
    """Interleaved M-RoPE: frequencies read time, height and width in turn, and the slowest read time."""
    count = config.head_width // 2
    axes = np.zeros(count, int)
    if config.mrope_sections:
        for axis in (1, 2):
            axes[axis : 3 * config.mrope_sections[axis] : 3] = axis
    return _rotation(positions, axes, _frequencies(count, config.rope_theta))


def _frequencies(count: int, theta: float) -> Float[np.ndarray, " count"]:
    return 1 / np.float32(theta) ** (np.arange(count, dtype=np.float32) / np.float32(count))


def _rotation(
    positions: Int[Array, "rows length axes"],
    axes: Int[np.ndarray, " half"],
    rates: Float[np.ndarray, " half"],
) -> Rotation:
    angles = positions[..., None, np.tile(axes, 2)].astype(jnp.float32) * np.tile(rates, 2)
    return Rotation(jnp.cos(angles), jnp.sin(angles))
