"""First values of weights. Each depends on the seed and its name alone, never on the mesh."""

import zlib

import numpy as np
from jaxtyping import Float

from eov_jax.config import ModelConfig
from eov_jax.slis.vocabulary import BINS

EMBEDDING_STD = 0.05
_SMOOTH_HARMONICS = 16


def generator(name: str, seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def initial_weight(
    name: str, shape: tuple[int, ...], config: ModelConfig, seed: int
) -> Float[np.ndarray, "..."]:
    """What the method adds to a backbone starts closed, so that the model first computes what its backbone does."""
    closed = name == "acsa.norm.scale" or (name.startswith("deepstack.") and name.endswith(".down.kernel"))
    if closed or name.endswith(("bias", "query_biases", "scale_logits")):
        return np.zeros(shape, np.float32)
    if name.endswith(".scale"):
        return np.ones(shape, np.float32)
    std = shape[0] ** -0.5 if name.endswith(".kernel") else EMBEDDING_STD
    if name.endswith((".output.kernel", ".down.kernel")) and name.startswith(("encoder.", "decoder.")):
        depth = config.encoder.depth if name.startswith("encoder.") else config.decoder.depth
        std /= (2 * depth) ** 0.5
    return generator(name, seed).standard_normal(shape, np.float32) * np.float32(std)


def smooth_coordinates(width: int, rng: np.random.Generator) -> Float[np.ndarray, "bins width"]:
    """Embeddings of unit variance in which near bins are alike, so that one example teaches its neighbours too."""
    harmonics = np.arange(1, _SMOOTH_HARMONICS + 1)
    angles = np.pi * (np.arange(BINS)[:, None] + 0.5) / BINS * harmonics
    waves = np.concatenate([np.sin(angles), np.cos(angles)], axis=1) / np.sqrt(np.tile(harmonics, 2))
    table = waves @ rng.standard_normal((waves.shape[1], width))
    return (table / table.std()).astype(np.float32)
