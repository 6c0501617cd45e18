"""The `eov` command."""

import logging
import sys

import typer

from eov_jax.cli import ask, convert, data, derive, evaluate, plan, predict, preview, scan, serve, train
from eov_jax.errors import EovError

app = typer.Typer(
    help="Earth-OneVision: train, ask and score a remote-sensing vision-language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command()(plan.plan)
app.command()(ask.ask)
app.command()(scan.scan)
app.command()(preview.preview)
app.command()(predict.predict)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.score)
app.command()(serve.serve)
data.app.command()(derive.build)
data.app.command()(derive.synthesize)
app.command()(convert.convert)
app.add_typer(data.app, name="data")


def main() -> None:
    log = logging.getLogger("eov_jax")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    log.propagate = False
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax's advice on its own timings
    try:
        app()
    except (EovError, OSError) as error:
        sys.exit(f"error: {error}")
