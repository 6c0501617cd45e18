from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AxisType

from eov_jax.model.attention import Visibility, attention
from eov_jax.model.compute import Compute, matmul_precision
from eov_jax.model.kernels import blocking, choose_kernel, is_fused
from eov_jax.sharding.mesh import AXES


@pytest.fixture
def splash_kernels(monkeypatch):
    """Runs splash in interpret mode unless there is a TPU, and lists the kernels that were made."""
    made, make = [], splash.make_splash_mha_single_device

    def interpreted(*arguments, **options):
        made.append(make(*arguments, **options, interpret=jax.default_backend() != "tpu"))
        return made[-1]

    monkeypatch.setattr(splash, "make_splash_mha_single_device", interpreted)
    return made


def packed_rows(rows, length, branched, rng):
    """Three examples of a prefix and two branches each, then padding."""
    cuts = np.sort([rng.choice(np.arange(1, length), 9, replace=False) for _ in range(rows)])
    part = (np.arange(length)[None, :, None] >= cuts[:, None, :]).sum(-1)
    return Visibility(np.where(part < 9, part // 3 + 1, 0), part % 3 if branched else None)


def value_and_gradients(compute, visibility, q, k, v, cotangent):
    out, pullback = jax.vjp(partial(attention, visibility=visibility, compute=compute), q, k, v)
    return out, *pullback(cotangent)


@pytest.mark.parametrize("kernel", ["splash", "cudnn"])
@pytest.mark.parametrize(
    ("rows", "length", "kv_heads", "branched", "mesh_shape"),
    [(2, 1100, 2, True, None), (3, 70, 4, False, (1, 2, 2))],
    ids=["decoder in three blocks", "encoder on a mesh that the rows do not divide"],
)
def test_kernels_equal_plain_attention(splash_kernels, kernel, rows, length, kv_heads, branched, mesh_shape):
    if kernel == "cudnn" and choose_kernel(jax.default_backend(), "bfloat16") != "cudnn":
        pytest.skip("cuDNN needs an NVIDIA GPU, Ampere or later")
    if mesh_shape and jax.device_count() < 4:
        pytest.skip("needs four devices")
    dtype, tolerance = (jnp.bfloat16, 3e-2) if kernel == "cudnn" else (jnp.float32, 1e-5)
    rng = np.random.default_rng(0)
    visibility = packed_rows(rows, length, branched, rng)
    arrays = [
        rng.normal(size=(rows, length, heads, 16)).astype(dtype) for heads in (4, kv_heads, kv_heads, 4)
    ]
    mesh = mesh_shape and jax.make_mesh(mesh_shape, AXES, axis_types=(AxisType.Auto,) * 3)
    run = jax.jit(value_and_gradients, static_argnums=0)
    with matmul_precision(dtype):
        fused = run(Compute(mesh, kernel), visibility, *arrays)
    with matmul_precision(jnp.float32):
        plain = run(Compute(), visibility, *(x.astype(np.float32) for x in arrays))
    assert bool(splash_kernels) == (kernel == "splash")
    for found, expected in zip(fused, plain, strict=True):
        np.testing.assert_allclose(np.float32(found), expected, atol=tolerance * np.abs(expected).max())


def test_splash_never_computes_the_blocks_that_the_mask_empties(splash_kernels):
    """A masked block that was computed would spread its NaN values, as zero times NaN."""
    q = np.ones((1, 1024, 1, 8), np.float32)
    visibility = Visibility(np.repeat([[1, 2]], 512, axis=1))
    v = np.where(visibility.segments[..., None, None] == 2, np.nan, q)
    out = jax.jit(partial(attention, compute=Compute(kernel="splash")))(q, q, v, visibility)
    np.testing.assert_allclose(out[0, :512], 1, rtol=1e-2)
    assert np.isnan(attention(q, q, v, visibility, Compute())[0, :512]).all()


def test_blocks_cover_any_length_and_padding_changes_none():
    for length in range(1, 9000):
        count, block = blocking(length)
        assert block % 128 == 0 and block <= 512
        assert length <= count * block < length + 512
        assert blocking(count * block) == (count, block)


def test_the_kernel_follows_the_target_platform():
    assert choose_kernel("tpu", "float32") == "splash"
    assert choose_kernel("gpu", "float32") == choose_kernel("cpu", "bfloat16") == "xla"
    assert is_fused("cudnn", 72) and not is_fused("cudnn", 20) and not is_fused("xla", 64)
