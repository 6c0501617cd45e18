"""The arithmetic of a training step, and what chips can do, for MFU and for plans."""

import math
from typing import NamedTuple

from eov_jax.config import ModelConfig
from eov_jax.model.network import weight_shapes


class Chip(NamedTuple):
    platform: str
    kinds: tuple[str, ...]  # as JAX names the device
    flops: float  # the maker's peak for dense bfloat16 products
    memory: int  # bytes


GIB = 2**30
CHIPS = {
    "v4": Chip("tpu", ("TPU v4",), 275e12, 32 * GIB),
    "v5e": Chip("tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 16 * GIB),
    "v5p": Chip("tpu", ("TPU v5", "TPU v5p"), 459e12, 95 * GIB),
    "v6e": Chip("tpu", ("TPU v6 lite", "TPU v6e"), 918e12, 32 * GIB),
    "a100-40gb": Chip("gpu", ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"), 312e12, 40 * GIB),
    "a100": Chip("gpu", ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"), 312e12, 80 * GIB),
    "h100": Chip("gpu", ("NVIDIA H100 80GB HBM3",), 989e12, 79 * GIB),
    "h200": Chip("gpu", ("NVIDIA H200",), 989e12, 140 * GIB),
}


def peak_flops(device_kind: str) -> float | None:
    """Of one device; None for a CPU or a chip that is not listed."""
    return next((chip.flops for chip in CHIPS.values() if device_kind in chip.kinds), None)


def step_flops(
    model: ModelConfig,
    train_encoder: bool,
    tokens: int,
    supervised: int,
    patches: int,
    token_pairs: int = 0,
    patch_pairs: int = 0,
    encoded: bool = False,
) -> float:
    """The matrix products that the model needs for these totals; recomputation is not counted.

    A pair is a query and a key that it sees. `encoded` says that the encoder's features came from a cache.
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
    return 2 * (3 * trained + (3 if train_encoder else 0 if encoded else 1) * tower)
