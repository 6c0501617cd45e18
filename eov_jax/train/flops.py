"""The arithmetic of a training step, for MFU and for plans."""

import math

from eov_jax.config import ModelConfig
from eov_jax.model.network import weight_shapes


def step_flops(
    model: ModelConfig,
    train_encoder: bool,
    tokens: float,
    supervised: float,
    patches: float,
    token_pairs: float,
    patch_pairs: float,
) -> float:
    """The matrix products that the model needs for these totals; recomputation is not counted.

    A pair is a query and a key that it sees.
    """
    encoder, decoder = model.encoder, model.decoder
    kernels = {name: math.prod(shape) for name, shape in weight_shapes(model).items() if "kernel" in name}

    def weights(*prefixes: str) -> int:
        return sum(size for name, size in kernels.items() if name.startswith(prefixes))

    tower = weights("encoder.") * patches + 2 * encoder.depth * encoder.width * patch_pairs
    trained = (
        weights("acsa.") * patches
        + (2 * len(encoder.taps) * encoder.width * patch_pairs if model.acsa else 0)
        + weights("merger.", "deepstack.") * patches / encoder.merge**2
        + weights("decoder.") * tokens
        + 2 * decoder.depth * decoder.heads * decoder.head_width * token_pairs
        + decoder.vocab_size * decoder.width * supervised
    )
    # A multiply-add is two operations, and the backward pass costs two forward ones.
    return 2 * (3 * trained + (3 if train_encoder else 1) * tower)
