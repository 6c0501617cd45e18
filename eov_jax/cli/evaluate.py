"""`eov eval` and `eov score`."""

import json
import logging
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from eov_jax.cli import hosts

if TYPE_CHECKING:
    from eov_jax.evaluate.scores import Scores

log = logging.getLogger(__name__)

ProtocolOption = Annotated[
    str | None,
    typer.Option(
        help="A benchmark's tasks and rules: opt-rsvg, dior-rsvg, rsvg-hr, vrsbench, rsvqa-lr, rsvqa-hr, "
        "bigearthnet, sarlang or earthmind."
    ),
]
MeteorOption = Annotated[bool, typer.Option("--meteor", help="Also score captions by METEOR; needs Java.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print every metric, as scores.json has them.")]


def evaluate(
    model: Annotated[str, typer.Argument(help="A model folder, a Hugging Face folder or a Hub id.")],
    data: Annotated[list[str], typer.Argument(help="Records, as JSON lines or packed shards.")],
    out: Annotated[str, typer.Option(help="The folder for scores.json, predictions.jsonl and report.html.")],
    task: Annotated[list[str] | None, typer.Option(help="Ask only this task; may be repeated.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most records to take from each DATA.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 1024,
    precision: Annotated[
        Literal["float32", "bfloat16"] | None, typer.Option(help="By default the device's.")
    ] = None,
    protocol: ProtocolOption = None,
    meteor: MeteorOption = False,
    as_json: JsonOption = False,
    distributed: hosts.DistributedOption = False,
    coordinator: hosts.CoordinatorOption = None,
    processes: hosts.ProcessesOption = None,
    process_id: hosts.ProcessIdOption = None,
    host_timeout: hosts.HostTimeoutOption = hosts.HOST_TIMEOUT,
) -> None:
    """Score a model on labelled records."""
    import eov_jax
    from eov_jax.data.tasks.names import check_tasks
    from eov_jax.evaluate import run
    from eov_jax.evaluate.protocols import find_protocol
    from eov_jax.sharding.hosts import is_leader, join

    join(distributed, coordinator, processes, process_id, host_timeout)
    # A mistake is reported before the weights load.
    check_tasks(task or ())
    find_protocol(protocol)
    sources = run.open_sources(data)
    loaded = eov_jax.load(model, precision=precision)
    scores = run.evaluate(
        loaded, sources, out, tasks=task, limit=limit, max_tokens=max_tokens, protocol=protocol, meteor=meteor
    )
    if is_leader():
        _show(scores, as_json, out)


def score(
    predictions: Annotated[str, typer.Argument(help="A predictions.jsonl, from `eov eval` or any model.")],
    out: Annotated[str | None, typer.Option(help="A folder for scores.json and report.html.")] = None,
    data: Annotated[list[str] | None, typer.Option(help="The records, for the report's pictures.")] = None,
    protocol: ProtocolOption = None,
    meteor: MeteorOption = False,
    as_json: JsonOption = False,
) -> None:
    """Score saved predictions again."""
    from eov_jax.evaluate.run import rescore

    _show(rescore(predictions, out, data=data or (), protocol=protocol, meteor=meteor), as_json, out)


def _show(scores: "Scores", as_json: bool, out: str | None) -> None:
    from eov_jax.evaluate.scores import format_scores

    print(json.dumps(scores, indent=2) if as_json else format_scores(scores))
    if out:
        log.info("Report: %s/report.html", out.rstrip("/"))
