"""`eov eval` and `eov score`: ask, judge, score and write."""

import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from etils import epath

from eov_jax.config import SensorRecipe
from eov_jax.data.endpoint import Endpoint
from eov_jax.data.files import staged
from eov_jax.data.sources import MANIFEST, Source, open_source
from eov_jax.errors import EovError
from eov_jax.evaluate.judge import judge
from eov_jax.evaluate.predictions import Prediction, check_convention, read_predictions, with_text_boxes
from eov_jax.evaluate.protocols import NO_PROTOCOL, Protocol
from eov_jax.evaluate.report import render_report
from eov_jax.evaluate.scores import Scores, score

if TYPE_CHECKING:
    from eov_jax.infer.model import Model

MAX_TOKENS = 1024


@dataclass(frozen=True)
class Scoring:
    """What is measured beyond the usual metrics."""

    protocol: Protocol = NO_PROTOCOL
    judge: Endpoint | None = None
    meteor: bool = False
    boxes: str | None = None  # the convention of a model that writes its boxes as text

    def __post_init__(self) -> None:
        check_convention(self.boxes)


USUAL = Scoring()


def evaluate(
    model: "Model",
    data: Sequence[str | Source],
    out: epath.PathLike,
    metrics_log: epath.PathLike | None = None,
    *,
    tasks: Collection[str] | None = None,
    limit: int | None = None,
    max_tokens: int = MAX_TOKENS,
    scoring: Scoring = USUAL,
) -> Scores:
    """Scores a model, and writes predictions.jsonl, scores.json and report.html to `out`.

    Every host calls it; the first alone judges and writes. `limit` is the most records to take from each
    of `data`, and `metrics_log` is the metrics.jsonl whose losses the report plots.
    """
    from eov_jax.evaluate.answering import Survey
    from eov_jax.sharding.hosts import barrier, is_leader

    tasks = tasks or scoring.protocol.tasks or None
    sources = open_sources(data)
    epath.Path(out).mkdir(parents=True, exist_ok=True)  # a bad path fails now, not after the last answer
    rows = [row for source in sources for row in Survey(model, source, tasks, limit, max_tokens).run()]
    if not rows:
        wanted = f"the tasks {', '.join(tasks)}" if tasks else "the default tasks"
        raise EovError(f"{', '.join(source.name for source in sources)} gave no question of {wanted}")
    if is_leader():
        _write_predictions(out, rows)  # at once, so that no later failure loses the answers
        scores = _finish(rows, scoring, out, sources, model.config.sensors, metrics_log)
    else:
        scores = _finish(rows, Scoring(scoring.protocol, boxes=scoring.boxes))
    barrier("the report")  # a host that left early would soon take the leader with it
    return scores


def rescore(
    path: epath.PathLike,
    out: epath.PathLike | None = None,
    *,
    data: Sequence[str | Source] = (),
    scoring: Scoring = USUAL,
) -> Scores:
    """Scores saved predictions. The report, if there is an `out`, takes its pictures from `data`."""
    if scoring.judge and not out:
        raise EovError("--judge needs --out, where its judgements are kept")
    return _finish(read_predictions(epath.Path(path)), scoring, out, open_sources(data))


def open_sources(data: Sequence[str | Source]) -> list[Source]:
    sources: dict[str, Source] = {}
    for each in data:
        source = each if isinstance(each, Source) else open_source(each)
        if source.fingerprint in sources:
            raise EovError(f"{source.name} repeats the records of {sources[source.fingerprint].name}")
        sources[source.fingerprint] = source
    return list(sources.values())


def import_benchmark(data: Sequence[str], protocol: Protocol, out: epath.PathLike) -> list[str]:
    """`data` as records. What is laid out as the benchmark publishes it is imported into `out`."""
    from eov_jax.data.importers.job import Job
    from eov_jax.data.importers.run import import_records
    from eov_jax.sharding.hosts import barrier, is_leader

    paths = list(data)
    for index, path in enumerate(map(Path, data)):
        if (
            protocol.format
            and path.exists()
            and path.suffix.lower() != ".jsonl"
            and not (path / MANIFEST).exists()
        ):
            paths[index] = os.fspath(epath.Path(out) / "data" / f"{index}-{path.stem}.jsonl")
            job = Job(path, [{"sensor": protocol.sensor} if protocol.sensor else {}], split=protocol.split)
            if is_leader():
                import_records(protocol.format, job, paths[index], protocol.name)
    barrier("importing the benchmark")
    return paths


def _finish(
    rows: Sequence[Prediction],
    scoring: Scoring,
    out: epath.PathLike | None = None,
    sources: Sequence[Source] = (),
    recipe: SensorRecipe | None = None,
    metrics_log: epath.PathLike | None = None,
) -> Scores:
    if scoring.judge and out:
        rows = judge(rows, scoring.protocol, scoring.judge)
        _write_predictions(out, rows)
    if scoring.boxes:
        rows = [with_text_boxes(row, scoring.boxes) for row in rows]
    entries = score(rows, scoring.protocol, scoring.meteor)
    scores = {name: entry.scores for name, entry in entries.items()}
    if out:
        _write(epath.Path(out) / "scores.json", [json.dumps(scores, indent=2), "\n"])
        _write(epath.Path(out) / "report.html", [render_report(entries, sources, recipe, metrics_log)])
    return scores


def _write_predictions(out: epath.PathLike, rows: Sequence[Prediction]) -> None:
    _write(epath.Path(out) / "predictions.jsonl", (f"{row.to_json()}\n" for row in rows))


def _write(path: epath.Path, pieces: Iterable[str]) -> None:
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(pieces)
