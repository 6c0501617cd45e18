"""`eov plan`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from eov_jax.cli.train import ConfigArgument, SetOption

if TYPE_CHECKING:
    from eov_jax.train.plan import Plan

_TOPOLOGY = "Such as v4-64, v5e-256, v5p-128, v6e-64, a100-8, h100-16 or h200-8; by default this machine."
_COMPILE = "Ask the compiler for the memory. By default on local accelerators, and for TPUs with libtpu."


def plan(
    config: ConfigArgument,
    topology: Annotated[str | None, typer.Option(help=_TOPOLOGY)] = None,
    slices: Annotated[int, typer.Option(min=1, help="TPU slices of that topology.")] = 1,
    data: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Records to train on.")] = None,
    assignments: SetOption = None,
    utilisation: Annotated[float, typer.Option(min=0.01, max=1, help="The share of peak FLOP/s.")] = 0.35,
    compiles: Annotated[bool | None, typer.Option("--compile/--no-compile", help=_COMPILE)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Say whether a run fits, and what it costs, with no accelerator and no weights."""
    import jax

    from eov_jax.train.hardware import local_topology, named_topology
    from eov_jax.train.plan import make_plan
    from eov_jax.train.recipe import load_config

    if slices > 1 and not topology:
        raise typer.BadParameter("it needs --topology", param_hint="--slices")
    if topology:
        jax.config.update("jax_platforms", "cpu")  # or libtpu would look for chips in this machine
    settings = load_config(config, assignments or (), data or ())
    target = named_topology(topology, slices) if topology else local_topology()
    made = make_plan(
        settings, target, utilisation, target.platform != "cpu" if compiles is None else compiles
    )
    print(json.dumps(made.to_json()) if as_json else "\n".join(_lines(made)))


def _lines(plan: "Plan") -> Iterator[str]:
    def size(name: str, count: int, note: str = "") -> str:
        return f"  {name:<14}{count / 2**30:>8.2f} GiB  {note}".rstrip()

    mesh = " x ".join(f"{axis} {count}" for axis, count in plan.mesh.items())
    rows = "{tokens:,} tokens and {strips} x {strip_length:,} patches".format(**plan.row)
    yield f"{plan.topology}: {plan.devices} device(s) as {mesh}"
    yield f"Rows of {rows}, " + (
        "packed from a sample of the data" if plan.sampled else "assumed: give --data"
    )
    yield f"Memory of each device, with the batch in {plan.accumulation_steps} part(s):"
    for kind, count in plan.memory.items():
        yield size(kind, count, "" if kind in ("weights", "optimizer", "batch") else "estimated")
    yield size("in all", plan.bytes_per_device, "by the compiler" if plan.compiled else "estimated")
    yield size("usable", plan.usable_bytes)
    if plan.fits:
        yield "It fits."
    elif plan.remedy:
        yield "It does not fit. It would with: " + " ".join(f"--set {change}" for change in plan.remedy)
    else:
        yield "It does not fit, and no setting would make it: use more devices, or larger ones."
    yield f"A step takes about {plan.flops_per_step:.3g} FLOPs."
    if plan.seconds_per_step:
        steps = plan.steps or 1000
        hours = steps * plan.seconds_per_step / 3600
        yield (
            f"At an assumed {plan.utilisation:.0%} of peak: {plan.seconds_per_step:.3g} s a step; "
            f"{steps:,} steps take {hours:,.2f} hours, or {hours * plan.devices:,.1f} chip-hours."
        )
    if not plan.steps:
        yield "The number of steps depends on the data: give --data."
