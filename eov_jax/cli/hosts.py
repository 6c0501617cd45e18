"""The options of every command that can run on several hosts. They go to `sharding.hosts.join`."""

from typing import Annotated

import typer

DistributedOption = Annotated[
    bool, typer.Option("--distributed", help="Find the other hosts from Cloud TPU, GKE or Slurm.")
]
CoordinatorOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 listens, to join hosts by hand.")
]
ProcessesOption = Annotated[int | None, typer.Option(min=1, help="How many processes join the coordinator.")]
ProcessIdOption = Annotated[int | None, typer.Option(min=0, help="This process's number, from 0.")]
HostTimeoutOption = Annotated[
    int, typer.Option(min=1, help="Seconds to wait for the other hosts before giving up.")
]
HOST_TIMEOUT = 1800
