"""A page of records: what the model will see, the labels drawn over it, and some of what it will be asked."""

from importlib import resources
from typing import Any

import jinja2
import numpy as np
from etils import epath

from eov_jax.config import QuestionConfig
from eov_jax.data.facts import shapes_of
from eov_jax.data.files import staged
from eov_jax.data.sources import Source
from eov_jax.data.tasks.derive import derive
from eov_jax.draw import contact_sheet, data_uri, draw_shapes
from eov_jax.errors import EovError
from eov_jax.progress import progress_bar
from eov_jax.prompt.messages import Message
from eov_jax.sensors.scene import open_scene
from eov_jax.slis.shapes import Shape

PARTS_SHOWN = 12  # of a turn
LONGEST_SIDE = 1400  # of a picture on the page


def show(source: Source, out: epath.PathLike, count: int = 24) -> int:
    """Writes one self-contained page of records, evenly spread. Returns how many could not be drawn."""
    if epath.Path(out).suffix.lower() not in (".html", ".htm"):
        raise EovError(f"{out} must end in .html")
    chosen = np.unique(np.linspace(0, len(source) - 1, min(count, len(source))).round().astype(int)).tolist()
    with progress_bar() as progress:
        cards = [_card(source, index) for index in progress.track(chosen, description="Drawing")]
    template = jinja2.Template(
        (resources.files(__package__) / "show.html").read_text("utf-8"), autoescape=True
    )
    with staged(out) as draft:
        draft.write_text(template.render(name=source.name, total=len(source), cards=cards), encoding="utf-8")
    return sum("error" in card for card in cards)


def _card(source: Source, index: int) -> dict[str, Any]:
    card: dict[str, Any] = {"where": source.describe(index)}
    try:
        record = card["record"] = source[index]
        scene = card["scene"] = open_scene(record.media)
        if pictures := list[Any](scene.read()):
            shapes = shapes_of(record, scene)
            shared = record.change_map or (scene.modality == "fusion" and scene.has_one_grid)
            for panel in range(len(pictures)) if shared else [scene.first_panel]:
                pictures[panel] = draw_shapes(pictures[panel], shapes, scene.size)
            names = [
                panel.name if panel.seconds is None else f"{panel.seconds:.1f} s" for panel in scene.panels
            ]
            picture = contact_sheet(pictures, names) if len(pictures) > 1 else pictures[0]
            picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            card["picture"] = data_uri(picture)
        examples = derive(record, scene, QuestionConfig(flips=False), np.random.default_rng(index))
        one_each = {one.task: one for example in examples for one in reversed(example.conversations)}
        card["questions"] = {
            task: [_spell(turn) for turn in one.messages] for task, one in sorted(one_each.items())
        }
    except (EovError, OSError) as error:
        card["error"] = str(error)
    return card


def _spell(message: Message) -> tuple[str, str]:
    def spell(part: object) -> str:
        if not isinstance(part, Shape):
            return str(part)
        return f"⟨{part.label} {part.kind} {' '.join(f'{value:.0f}' for value in part.coordinates)}⟩"

    more = len(message.parts) - PARTS_SHOWN
    return message.role, "".join(map(spell, message.parts[:PARTS_SHOWN])) + (
        f" and {more} more" if more > 0 else ""
    )
