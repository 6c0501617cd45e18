"""`eov train`."""

from typing import Annotated

import typer

from eov_jax.cli.ask import PrecisionOption
from eov_jax.cli.hosts import (
    HOST_TIMEOUT,
    CoordinatorOption,
    DistributedOption,
    HostTimeoutOption,
    ProcessesOption,
    ProcessIdOption,
)

ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="quickstart, tiny, small, 2b, paper, or a config file.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one key of the config.")
]


def train(
    config: ConfigArgument,
    workdir: Annotated[str, typer.Option(metavar="DIR", help="Where the run keeps all that it makes.")],
    data: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Records to train on.")] = None,
    val: Annotated[list[str] | None, typer.Option(metavar="FILE", help="Records to validate on.")] = None,
    assignments: SetOption = None,
    precision: PrecisionOption = None,
    distributed: DistributedOption = False,
    coordinator: CoordinatorOption = None,
    processes: ProcessesOption = None,
    process_id: ProcessIdOption = None,
    host_timeout: HostTimeoutOption = HOST_TIMEOUT,
) -> None:
    """Train through both PCMA stages. The same command run again resumes."""
    from eov_jax.sharding.allocator import keep_freed_memory
    from eov_jax.train.recipe import load_config

    keep_freed_memory()
    changes = [*(assignments or ()), *([f"precision={precision}"] if precision else ())]
    settings = load_config(config, changes, data or (), val or ())

    from eov_jax.evaluate.scores import format_scores
    from eov_jax.sharding.hosts import is_leader, join
    from eov_jax.train import run
    from eov_jax.train.stopping import Stopped

    join(distributed, coordinator, processes, process_id, host_timeout)
    try:
        scores = run.train(settings, workdir)
    except Stopped as stop:
        typer.echo(f"Stopped: {stop}", err=True)
        raise typer.Exit(143) from None  # as after SIGTERM, so that a scheduler starts the job again
    if scores and is_leader():
        typer.echo(format_scores(scores))
        typer.echo(f"Report: {workdir.rstrip('/')}/eval/report.html")
