"""`eov eval` and `eov score`."""

import json
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from eov_jax.cli import ask, hosts

if TYPE_CHECKING:
    from eov_jax.evaluate.run import Scoring
    from eov_jax.evaluate.scores import Scores

log = logging.getLogger(__name__)

_PROTOCOLS = "opt-rsvg, dior-rsvg, vrsbench, rsvqa-lr, rsvqa-hr, bigearthnet, sarlang or earthmind"
_BOXES = "For a model that writes boxes as text: qwen, geochat, vrsbench, 0-1, 0-100, 0-1000 or pixels."
_JUDGE = "An OpenAI-compatible address that judges open answers. Its key is read from OPENAI_API_KEY."

ProtocolOption = Annotated[str | None, typer.Option(help=f"A benchmark's tasks and rules: {_PROTOCOLS}.")]
JudgeOption = Annotated[str | None, typer.Option(metavar="URL", help=_JUDGE)]
JudgeModelOption = Annotated[str | None, typer.Option(metavar="NAME", help="The judge's model.")]
MeteorOption = Annotated[bool, typer.Option("--meteor", help="Also score captions by METEOR; needs Java.")]
BoxesOption = Annotated[str | None, typer.Option(help=_BOXES)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print every metric, as scores.json has them.")]


def evaluate(
    model: ask.ModelArgument,
    data: Annotated[list[str], typer.Argument(help="Records; or, with --protocol, the benchmark's files.")],
    out: Annotated[str, typer.Option(help="The folder for scores.json, predictions.jsonl and report.html.")],
    task: Annotated[list[str] | None, typer.Option(help="Ask only this task; may be repeated.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most records to take from each DATA.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 1024,
    precision: ask.PrecisionOption = None,
    tensor: ask.TensorOption = 1,
    protocol: ProtocolOption = None,
    judge: JudgeOption = None,
    judge_model: JudgeModelOption = None,
    meteor: MeteorOption = False,
    boxes: BoxesOption = None,
    as_json: JsonOption = False,
    distributed: hosts.DistributedOption = False,
    coordinator: hosts.CoordinatorOption = None,
    processes: hosts.ProcessesOption = None,
    process_id: hosts.ProcessIdOption = None,
    host_timeout: hosts.HostTimeoutOption = hosts.HOST_TIMEOUT,
) -> None:
    """Score a model on labelled records."""
    import eov_jax
    from eov_jax.config import MeshConfig
    from eov_jax.data.tasks.names import check_tasks
    from eov_jax.evaluate import run
    from eov_jax.sharding.hosts import is_leader, join

    # A mistake is reported before the weights load.
    check_tasks(task or ())
    scoring = _scoring(protocol, judge, judge_model, meteor, boxes)
    join(distributed, coordinator, processes, process_id, host_timeout)
    sources = run.open_sources(run.import_benchmark(data, scoring.protocol, out))
    loaded = eov_jax.load(model, precision, MeshConfig(tensor=tensor))
    scores = run.evaluate(
        loaded, sources, out, tasks=task, limit=limit, max_tokens=max_tokens, scoring=scoring
    )
    if is_leader():
        _show(scores, scoring, as_json, out)


def score(
    predictions: Annotated[str, typer.Argument(help="A predictions.jsonl, from `eov eval` or any model.")],
    out: Annotated[str | None, typer.Option(help="A folder for scores.json and report.html.")] = None,
    data: Annotated[list[str] | None, typer.Option(help="The records, for the report's pictures.")] = None,
    protocol: ProtocolOption = None,
    judge: JudgeOption = None,
    judge_model: JudgeModelOption = None,
    meteor: MeteorOption = False,
    boxes: BoxesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score saved predictions again."""
    from eov_jax.evaluate.run import rescore

    scoring = _scoring(protocol, judge, judge_model, meteor, boxes)
    _show(rescore(predictions, out, data=data or (), scoring=scoring), scoring, as_json, out)


def _scoring(
    protocol: str | None, judge: str | None, judge_model: str | None, meteor: bool, boxes: str | None
) -> "Scoring":
    from eov_jax.data.endpoint import Endpoint
    from eov_jax.evaluate.protocols import find_protocol
    from eov_jax.evaluate.run import Scoring

    if bool(judge) != bool(judge_model):
        raise typer.BadParameter("give --judge and --judge-model together")
    endpoint = Endpoint(judge, judge_model) if judge and judge_model else None
    return Scoring(find_protocol(protocol), endpoint, meteor, boxes)


def _show(scores: "Scores", scoring: "Scoring", as_json: bool, out: str | None) -> None:
    from eov_jax.errors import EovError
    from eov_jax.evaluate.scores import format_scores

    print(json.dumps(scores, indent=2) if as_json else format_scores(scores))
    if out:
        log.info("Report: %s/report.html", out.rstrip("/"))
    if scoring.judge and scoring.judge.halted:
        raise EovError(f"the judge did not finish: {scoring.judge.halted}")
