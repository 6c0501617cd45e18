"""Earth-OneVision, a remote-sensing vision-language model, in JAX.

model = eov_jax.load("runs/quickstart/model")
model.ask("harbour.tif", "Detect all ships.", sensor="sar").objects
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eov_jax.infer.model import Model, load

__all__ = ["Model", "load"]


def __getattr__(name: str) -> Any:
    """JAX is imported on first use, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from eov_jax.infer import model

    return getattr(model, name)
