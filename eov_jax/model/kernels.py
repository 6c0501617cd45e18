"""Fused attention for accelerators: splash on the TPU and cuDNN on the GPU.

Neither can be split by the compiler, so each device runs it on its own rows and heads.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from eov_jax.config import Precision
from eov_jax.model.compute import Compute, Kernel
from eov_jax.sharding.rules import ROWS

Heads = Float[Array, "rows length _heads width"]
Mask = Bool[Array, "rows length length"]

_LANES = 128  # a splash block is a multiple of this
_LARGEST_BLOCK = 512


def choose_kernel(platform: str, precision: Precision) -> Kernel:
    """For the platform of the target mesh, which need not be this machine's."""
    if platform == "tpu":
        return "splash"
    if platform != "gpu" or precision != "bfloat16":
        return "xla"
    before_ampere = any(float(getattr(gpu, "compute_capability", 8)) < 8 for gpu in jax.local_devices())
    return "xla" if before_ampere else "cudnn"


def is_fused(kernel: Kernel, head_width: int) -> bool:
    """Whether `fused_attention` serves heads of this width."""
    return kernel == "splash" or (kernel == "cudnn" and head_width % 8 == 0 and head_width <= 128)


def blocking(length: int) -> tuple[int, int]:
    """The number and the size of the equal blocks that cover a row with the least padding."""
    count = math.ceil(length / _LARGEST_BLOCK)
    return count, math.ceil(length / count / _LANES) * _LANES


def fused_attention(q: Heads, k: Heads, v: Heads, visible: Mask, compute: Compute) -> Heads:
    rows, length = visible.shape[:2]
    kernel = jax.vmap(_splash_row) if compute.kernel == "splash" else _cudnn
    more_rows, padded = 0, math.prod(blocking(length))
    if compute.mesh is not None and compute.mesh.size > 1:
        more_rows = -rows % math.prod(compute.mesh.shape[axis] for axis in ROWS)
        heads = PartitionSpec(ROWS, None, "tensor")
        specs = heads, heads, heads, PartitionSpec(ROWS)
        kernel = jax.shard_map(kernel, mesh=compute.mesh, in_specs=specs, out_specs=heads, check_vma=False)
    down, along = (0, more_rows), (0, padded - length)
    q, k, v = (jnp.pad(x, (down, along, (0, 0), (0, 0))) for x in (q, k, v))
    # Padding sees itself, since an empty softmax is NaN.
    visible = jnp.pad(visible, (down, along, along)) | jnp.eye(padded, dtype=bool)
    return kernel(q, k, v, visible)[:rows, :length]


def _cudnn(q: Heads, k: Heads, v: Heads, visible: Mask) -> Heads:
    return jax.nn.dot_product_attention(q, k, v, mask=visible[:, None], implementation="cudnn")


def _splash_row(q: Array, k: Array, v: Array, visible: Bool[Array, "length length"]) -> Array:
    """A mask that is an array lets splash skip its empty blocks, which segment ids would not."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, block = blocking(len(visible))
    sizes = splash.BlockSizes(
        block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    kernel = splash.make_splash_mha_single_device(visible[None], block_sizes=sizes)
    # Splash turns this flag into an array and then branches on it, which fails under `jit`.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)  # splash applies no scale
    return jnp.swapaxes(kernel(*(x.swapaxes(0, 1) for x in (scaled, k, v))), 0, 1)
