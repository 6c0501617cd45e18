"""`eov eval` and `eov score`: ask, judge, score and write."""

import json
import logging
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from etils import epath

from eov_jax.config import SensorRecipe
from eov_jax.data.files import staged
from eov_jax.data.sources import Source, open_source
from eov_jax.errors import EovError
from eov_jax.evaluate.predictions import Prediction, read_predictions
from eov_jax.evaluate.protocols import find_protocol
from eov_jax.evaluate.report import render_report
from eov_jax.evaluate.scores import Entry, Scores, score

if TYPE_CHECKING:
    from eov_jax.infer.model import Model

log = logging.getLogger(__name__)

MAX_TOKENS = 1024


def evaluate(
    model: "Model",
    data: Sequence[str | Source],
    out: epath.PathLike,
    metrics_log: epath.PathLike | None = None,
    *,
    tasks: Collection[str] | None = None,
    limit: int | None = None,
    max_tokens: int = MAX_TOKENS,
    protocol: str | None = None,
    meteor: bool = False,
) -> Scores:
    """Scores a model, and writes predictions.jsonl, scores.json and report.html to `out`.

    Every host calls it, and the first writes. `limit` is the most records to take from each of `data`,
    and `metrics_log` is the metrics.jsonl whose losses the report plots.
    """
    from eov_jax.evaluate.answering import Survey
    from eov_jax.sharding.hosts import is_leader

    rules = find_protocol(protocol)
    tasks = tasks or rules.tasks or None
    sources = open_sources(data)
    predictions = [row for source in sources for row in Survey(model, source, tasks, limit, max_tokens).run()]
    if not predictions:
        wanted = f"the tasks {', '.join(tasks)}" if tasks else "the default tasks"
        raise EovError(f"{', '.join(source.name for source in sources)} gave no question of {wanted}")
    if is_leader():  # before scoring, so that no failure there loses the answers
        _write_predictions(out, predictions)
    entries = score(predictions, rules, meteor)
    if is_leader():
        _write_scores(out, entries, sources, model.config.sensors, metrics_log)
    return _scores_of(entries)


def rescore(
    path: epath.PathLike,
    out: epath.PathLike | None = None,
    *,
    data: Sequence[str | Source] = (),
    protocol: str | None = None,
    meteor: bool = False,
) -> Scores:
    """Scores saved predictions. The report, if there is an `out`, takes its pictures from `data`."""
    rules, sources = find_protocol(protocol), open_sources(data)
    predictions = read_predictions(epath.Path(path))
    entries = score(predictions, rules, meteor)
    if out:
        _write_scores(out, entries, sources)
    return _scores_of(entries)


def open_sources(data: Sequence[str | Source]) -> list[Source]:
    sources: dict[str, Source] = {}
    for each in data:
        source = each if isinstance(each, Source) else open_source(each)
        if sources.setdefault(source.fingerprint, source) is not source:
            raise EovError(f"{source.name} repeats the records of {sources[source.fingerprint].name}")
    return list(sources.values())


def _scores_of(entries: dict[str, Entry]) -> Scores:
    return {name: entry.scores for name, entry in entries.items()}


def _write_predictions(out: epath.PathLike, predictions: Sequence[Prediction]) -> None:
    _write(epath.Path(out) / "predictions.jsonl", (f"{row.to_json()}\n" for row in predictions))


def _write_scores(
    out: epath.PathLike,
    entries: dict[str, Entry],
    sources: Sequence[Source],
    recipe: SensorRecipe | None = None,
    metrics_log: epath.PathLike | None = None,
) -> None:
    _write(epath.Path(out) / "scores.json", [json.dumps(_scores_of(entries), indent=2), "\n"])
    _write(epath.Path(out) / "report.html", [render_report(entries, sources, recipe, metrics_log)])


def _write(path: epath.Path, pieces: Iterable[str]) -> None:
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(pieces)
