"""The small parts. Modules hold only weights, and compute in the type of those weights."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float


def weight(*shape: int) -> nnx.Param:
    """Declares a weight; `network.assemble` puts the values in."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        self.kernel = weight(inputs, outputs)
        self.bias = weight(outputs) if bias else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = _product(x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...]


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.scale, self.bias, self.eps = weight(width), weight(width), eps

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        centred = x.astype(jnp.float32) - x.mean(-1, keepdims=True, dtype=jnp.float32)
        return (_unit_rms(centred, self.eps) * self.scale[...] + self.bias[...]).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.scale, self.eps = weight(width), eps

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return _unit_rms(x.astype(jnp.float32), self.eps).astype(x.dtype) * self.scale[...]


def split_heads(x: Float[Array, "... width"], heads: int) -> Float[Array, "... heads head_width"]:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def join_heads(x: Float[Array, "... heads head_width"]) -> Float[Array, "... width"]:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _unit_rms(x: Float[Array, "... width"], eps: float) -> Float[Array, "... width"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)


@jax.custom_vjp
def _product(
    x: Float[Array, "... inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "... outputs"]:
    return x @ kernel


def _product_gradients(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """JAX's own rule transposes the cotangent, and the CPU then recomputes it in that order, unvectorised."""
    x, kernel = operands
    flat_x, flat_cotangent = (a.reshape(-1, a.shape[-1]) for a in (x, cotangent))
    return cotangent @ kernel.T, jax.lax.dot_general(flat_x, flat_cotangent, (((0,), (0,)), ((), ())))


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _product_gradients)
