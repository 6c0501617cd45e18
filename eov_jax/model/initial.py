"""First values of weights. Each depends on the seed and its name alone, never on the mesh."""

import zlib

import numpy as np
from jaxtyping import Float

from eov_jax.config import ModelConfig
from eov_jax.slis.vocabulary import BINS, Vocabulary

EMBEDDING_STD = 0.15
_POSITION_STD = 0.5
_COORDINATE_HARMONICS = 16


def generator(name: str, seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def initial_weight(
    name: str, shape: tuple[int, ...], config: ModelConfig, seed: int
) -> Float[np.ndarray, "..."]:
    """ACSA and new DeepStack mergers start closed, so the model first computes what its backbone does."""
    closed = name == "acsa.norm.scale" or (name.startswith("deepstack.") and name.endswith(".down.kernel"))
    if closed or name.endswith(("bias", "query_biases", "scale_logits")):
        return np.zeros(shape, np.float32)
    if name.endswith(".scale"):
        return np.ones(shape, np.float32)
    if name == "encoder.positions":
        return _smooth_positions(config.encoder.position_side, shape[1], generator(name, seed))
    std = shape[0] ** -0.5 if name.endswith(".kernel") else EMBEDDING_STD
    if name.endswith((".output.kernel", ".down.kernel")) and name.startswith(("encoder.", "decoder.")):
        depth = config.encoder.depth if name.startswith("encoder.") else config.decoder.depth
        std /= (2 * depth) ** 0.5
    return generator(name, seed).standard_normal(shape, np.float32) * np.float32(std)


def spatial_embeddings(
    vocabulary: Vocabulary, width: int, smooth: bool, rng: np.random.Generator
) -> Float[np.ndarray, "tokens width"]:
    """Rows of unit variance. In a smooth start near bins are alike, so an example teaches its neighbours."""
    rows = rng.standard_normal((len(vocabulary.ids), width), np.float32)
    if smooth:
        rows[:BINS] = _smooth(BINS, _COORDINATE_HARMONICS, width, rng)
        runs = rows[vocabulary.runs.start - vocabulary.first_id :].reshape(2, vocabulary.grid, width)
        for lengths in runs:
            lengths[:] = _smooth(vocabulary.grid, vocabulary.grid, width, rng)
    return rows


def _smooth(
    count: int, harmonics: int, width: int, rng: np.random.Generator
) -> Float[np.ndarray, "count width"]:
    """Sines and cosines of the index, the k-th with amplitude 1/sqrt(k), randomly projected."""
    k = np.arange(1, harmonics + 1)
    angles = np.pi * (np.arange(count)[:, None] + 0.5) / count * k
    waves = np.concatenate([np.sin(angles), np.cos(angles)], axis=1) / np.sqrt(np.tile(k, 2))
    table = waves @ rng.standard_normal((2 * harmonics, width))
    return table / table.std()


def _smooth_positions(side: int, width: int, rng: np.random.Generator) -> Float[np.ndarray, "places width"]:
    """About as strong as a patch's signal, so that a new encoder can at once tell where a thing is."""
    rows, columns = (_smooth(side, side // 2 + 1, width, rng) for _ in range(2))
    return (_POSITION_STD * (rows[:, None] + columns) / 2**0.5).reshape(-1, width).astype(np.float32)
