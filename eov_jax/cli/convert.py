"""`eov convert`: weights to and from PyTorch."""

import logging
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from eov_jax.errors import EovError

if TYPE_CHECKING:
    from eov_jax.weights.verify import Difference

Target = StrEnum("Target", ["torch", "orbax"])
Addition = StrEnum("Addition", ["acsa", "deepstack"])
FloatType = StrEnum("FloatType", ["float32", "bfloat16", "float16"])

log = logging.getLogger(__name__)


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="Any model: a folder or a Hub id.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The folder to create.")],
    to: Annotated[Target, typer.Option(help="A Hugging Face folder, or a model folder of ours.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare both frameworks. If DEST exists, only compare.")
    ] = False,
    dtype: Annotated[
        FloatType | None, typer.Option(help="With --to torch: round the weights to this.")
    ] = None,
    stock: Annotated[
        bool, typer.Option("--stock", help="With --to torch: insist on the stock architecture.")
    ] = False,
    drop: Annotated[
        list[Addition] | None, typer.Option(help="With --to torch: leave out a trained addition.")
    ] = None,
) -> None:
    """Convert weights to or from PyTorch."""
    from eov_jax.weights import convert as conversion
    from eov_jax.weights import verify as verification
    from eov_jax.weights.export import as_exported
    from eov_jax.weights.folder import open_model

    if to == Target.orbax and (dtype or stock or drop):
        raise EovError("--dtype, --stock and --drop go with --to torch")
    if verify:
        verification.require_torch()
    model, dropped = open_model(source), [name.value for name in drop or ()]
    if to == Target.torch:
        model = as_exported(model, stock, dropped, dtype and dtype.value)
    if verify and conversion.is_taken(destination):
        log.info("%s exists, so it is compared with %s and not written", destination, source)
    elif to == Target.torch:
        conversion.to_torch(model, destination, dropped)
    else:
        conversion.to_orbax(model, destination)
    if verify:
        converted = open_model(destination)
        _report(verification.verify(*((model, converted) if to == Target.torch else (converted, model))))


def _report(differences: "list[Difference]") -> None:
    print(f"{'stage':<20}{'largest error':>14}{'relative':>10}")
    for found in differences:
        verdict = "" if found.passes else "  DIFFERS"
        print(f"{found.stage:<20}{found.absolute:>14.1e}{found.relative:>10.1e}{verdict}")
    if first := next((found for found in differences if not found.passes), None):
        raise EovError(f"JAX and PyTorch first differ at: {first.stage}")
    print(f"JAX and PyTorch agree at all {len(differences)} stages.")
