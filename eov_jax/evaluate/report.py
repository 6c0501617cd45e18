"""The report: one HTML file of scores, loss curves, confusion matrices, and answers beside the truth."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from etils import epath
from PIL import Image

from eov_jax.config import SensorRecipe
from eov_jax.data.sources import Source
from eov_jax.draw import data_uri, draw_shapes
from eov_jax.errors import EovError
from eov_jax.evaluate import scores
from eov_jax.evaluate.predictions import Prediction, Said
from eov_jax.evaluate.scores import Entry
from eov_jax.evaluate.words import normalise
from eov_jax.sensors.scene import open_scene

log = logging.getLogger(__name__)

EXAMPLES = 96  # shared among the entries, though each shows at least its best answer and its worst
PICTURE_SIDE = 640
MOST_CLASSES = 50  # in a confusion matrix
CURVE_POINTS = 400
OTHER = "(other)"


def render_report(
    entries: Mapping[str, Entry],
    sources: Sequence[Source] = (),
    recipe: SensorRecipe | None = None,
    metrics_log: epath.PathLike | None = None,
) -> str:
    """Pictures are shown for the predictions whose data is among `sources`."""
    by_hash = {source.fingerprint: source for source in sources}
    each_end = int(np.clip(EXAMPLES // (2 * len(entries)), 1, 4))
    sections = [
        {
            "name": name,
            "task": entry.rows[0].task,
            "dataset": entry.rows[0].dataset,
            "sensors": ", ".join(sorted({row.modality for row in entry.rows} - {""})),
            "scores": entry.scores,
            "confusion": _confusion(entry.rows) if entry.rows[0].task in scores.CLASSIFYING else None,
            "examples": [
                (rank, row, _pictures(row, by_hash.get(row.data_hash), recipe or SensorRecipe()))
                for rank, row in _extremes(entry, each_end)
            ],
        }
        for name, entry in entries.items()
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eov_jax.evaluate", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        sections=sections,
        cells={(section["task"], section["dataset"]): section for section in sections},
        chart=_loss_chart(epath.Path(metrics_log)) if metrics_log else None,
        show=scores,
        brief=_brief,
    )


def _brief(said: Said) -> str:
    counts = Counter(f"{shape.label} {shape.kind.replace('_', ' ')}".strip() for shape in said.objects)
    return " ".join(
        [said.words.strip(), *(f"[{count} \u00d7 {name}]" for name, count in counts.items())]
    ).strip()


def _extremes(entry: Entry, each_end: int) -> Iterator[tuple[str, Prediction]]:
    # Rightly finding nothing scores well, but shows little.
    best = np.lexsort(np.array([-entry.quality, [not row.truth.objects for row in entry.rows]]))[:each_end]
    worst = [index for index in np.argsort(entry.quality, kind="stable") if index not in best][:each_end]
    yield from (("best", entry.rows[index]) for index in best)
    yield from (("worst", entry.rows[index]) for index in worst)


def _pictures(row: Prediction, source: Source | None, recipe: SensorRecipe) -> list[str]:
    """The scene's first panel, and its last."""
    if source is None or row.record is None:
        return []
    try:
        scene = open_scene(source[row.record].media, recipe)
        panels = scene.read()
    except (EovError, OSError) as error:
        log.warning("the report lacks a picture: %s", error)
        return []
    shown = (
        [panels[0], panels[-1]] if len(panels) > 1 and scene.has_one_grid else panels[scene.first_panel :][:1]
    )
    said, true = (*row.question.objects, *row.answer.objects), row.truth.objects
    pictures = []
    for pixels in shown:
        picture = Image.fromarray(pixels)
        picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        pictures.append(data_uri(draw_shapes(picture, said, row.size, true)))
    return pictures


def _confusion(rows: Sequence[Prediction]) -> dict[str, Any] | None:
    names = {normalise(row.truth.text): row.truth.text for row in rows}
    if not 1 < len(names) <= MOST_CLASSES:
        return None
    counts = Counter(
        (names[normalise(row.truth.text)], names.get(normalise(row.answer.text))) for row in rows
    )
    classes = sorted(names.values())
    return {
        "columns": [*classes, OTHER],
        "rows": [(true, [counts[true, said] for said in (*classes, None)]) for true in classes],
    }


def _loss_chart(path: epath.Path) -> dict[str, Any] | None:
    """Curves as points from 0 to 1, with the loss on a logarithmic scale."""
    rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    curves = {}
    for key, name in (("loss", "training"), ("val_loss", "validation")):
        if points := [(row["step"], row[key]) for row in rows if row.get(key, 0) > 0]:
            parts = np.array_split(np.array(points), min(len(points), CURVE_POINTS))
            curves[name] = np.array([part.mean(0) for part in parts])
    if not curves:
        return None
    steps, losses = np.concatenate(list(curves.values())).T
    last, low, high = max(steps.max(), 1), losses.min() / 1.1, losses.max() * 1.1

    def height(loss: Any) -> Any:
        return np.log(loss / low) / np.log(high / low)

    first_stage = [row["step"] for row in rows if row.get("stage") == 1]
    return {
        "curves": {name: np.c_[xy[:, 0] / last, height(xy[:, 1])] for name, xy in curves.items()},
        "losses": [(height(loss), f"{loss:.3g}") for loss in np.geomspace(low, high, 5)],
        "steps": [(share, f"{share * last:,.0f}") for share in np.linspace(0, 1, 5)],
        "stage_change": max(first_stage) / last if first_stage and max(first_stage) < last else None,
    }
