"""Fused attention for accelerators: splash on the TPU and cuDNN on the GPU."""

from eov_jax.config import Precision
from eov_jax.model.compute import Kernel


def choose_kernel(platform: str, precision: Precision) -> Kernel:
    """For the platform of the target mesh, which need not be this machine's."""
    if platform == "tpu":
        return "splash"
    return "cudnn" if platform in ("gpu", "cuda") and precision == "bfloat16" else "xla"
