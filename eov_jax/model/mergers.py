"""Mergers turn each block of patches into one token of the decoder's width."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from eov_jax.config import ModelConfig
from eov_jax.model.layers import LayerNorm, Linear

Patches = Float[Array, "strips patches width"]
Tokens = Float[Array, "strips tokens decoder_width"]


class MlpMerger(nnx.Module):
    """Qwen3-VL's main merger normalises each patch; a DeepStack merger normalises the whole block."""

    def __init__(self, config: ModelConfig, norm_block: bool) -> None:
        self.block_width = config.encoder.width * config.encoder.merge**2
        # Idefics3 merges 16 patches, and a square layer that wide would outweigh its decoder.
        hidden = self.block_width if config.family == "qwen3_vl" else config.decoder.width
        self.norm_block = norm_block
        self.norm = LayerNorm(self.block_width if norm_block else config.encoder.width, 1e-6)
        self.up, self.down = Linear(self.block_width, hidden), Linear(hidden, config.decoder.width)

    def __call__(self, x: Patches) -> Tokens:
        width = self.block_width
        blocks = self.norm(_blocks(x, width)) if self.norm_block else _blocks(self.norm(x), width)
        return self.down(jax.nn.gelu(self.up(blocks), approximate=False))


class LinearMerger(nnx.Module):
    """Idefics3's connector."""

    def __init__(self, config: ModelConfig) -> None:
        self.block_width = config.encoder.width * config.encoder.merge**2
        self.down = Linear(self.block_width, config.decoder.width, bias=False)

    def __call__(self, x: Patches) -> Tokens:
        return self.down(_blocks(x, self.block_width))


def _blocks(x: Patches, block_width: int) -> Float[Array, "strips tokens block_width"]:
    return x.reshape(x.shape[0], -1, block_width)
