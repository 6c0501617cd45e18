"""`eov predict`."""

import logging
from typing import Annotated

import typer

from eov_jax.cli import ask, hosts
from eov_jax.errors import EovError

log = logging.getLogger(__name__)


def predict(
    model: ask.ModelArgument,
    data: Annotated[str, typer.Argument(help="Records, as JSON lines or packed shards.")],
    out: Annotated[str, typer.Option(help="The JSON-lines file to write, or to resume.")],
    question: Annotated[
        list[str] | None,
        typer.Option("--question", "-q", help="Asked of every record, in place of its own; may be repeated."),
    ] = None,
    scan: Annotated[bool, typer.Option("--scan", help="Ask window by window, as `eov scan` does.")] = False,
    max_tokens: ask.MaxTokensOption = 512,
    temperature: ask.TemperatureOption = 0.0,
    top_k: ask.TopKOption = 0,
    top_p: ask.TopPOption = 1.0,
    seed: ask.SeedOption = 0,
    precision: ask.PrecisionOption = None,
    tensor: ask.TensorOption = 1,
    distributed: hosts.DistributedOption = False,
    coordinator: hosts.CoordinatorOption = None,
    processes: hosts.ProcessesOption = None,
    process_id: hosts.ProcessIdOption = None,
    host_timeout: hosts.HostTimeoutOption = hosts.HOST_TIMEOUT,
) -> None:
    """Answer questions about every record of a data file."""
    import eov_jax
    from eov_jax.config import MeshConfig
    from eov_jax.data.sources import iter_records
    from eov_jax.data.tasks.regions import parse_question
    from eov_jax.infer import predict
    from eov_jax.infer.sampling import Sampling
    from eov_jax.sharding.hosts import join

    join(distributed, coordinator, processes, process_id, host_timeout)
    # A mistake is reported before the weights load.
    job = predict.Job(tuple(question or ()), max_tokens, Sampling(temperature, top_k, top_p, seed), scan)
    if scan and (temperature or not question):
        raise EovError("--scan needs a question, given with -q, and does not sample")
    for text in job.questions:
        parse_question(text)
    if next(iter_records(data), None) is None:
        raise EovError(f"{data} holds no records")
    counts = predict.predict(eov_jax.load(model, precision, MeshConfig(tensor=tensor)), data, out, job)
    log.info("%s: records %s", out, ", ".join(f"{kind}: {count:,}" for kind, count in counts.items()))
    if counts["failed"]:
        raise EovError(
            f'{counts["failed"]:,} record(s) failed: see the rows of {out} that have "error". '
            "The same command tries them again."
        )
