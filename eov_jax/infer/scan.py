"""Scanning: one question put to every window of a scene, and the answers merged."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from eov_jax.config import ModelConfig, WindowConfig
from eov_jax.data.tasks.dice import NOTHING
from eov_jax.errors import EovError
from eov_jax.infer import scan_journal
from eov_jax.infer.answers import MAX_TOKENS, Answer, Inquiry
from eov_jax.infer.scan_merge import Report, merge
from eov_jax.infer.scan_windows import Tiling, read_ahead
from eov_jax.prompt.messages import Message
from eov_jax.sensors.scene import Scene
from eov_jax.slis.shapes import Shape, Window

if TYPE_CHECKING:
    from eov_jax.infer.model import Model
    from eov_jax.infer.scan_regions import Region

log = logging.getLogger(__name__)

_WHOLE_WINDOW = np.ones((1, 1), bool)


@dataclass
class Survey:
    """What a scan found, in scene pixels."""

    shapes: list[Shape] = field(default_factory=list)  # boxes and points
    regions: "list[Region]" = field(default_factory=list)  # masks and classes
    has_masks: bool = False  # whether any window gave one, even if no region came of it
    truncated: int = 0  # windows whose answers reached the limit of tokens
    looped: int = 0

    @property
    def summary(self) -> str:
        counts = Counter([shape.label for shape in self.shapes] + [region.label for region in self.regions])
        return ", ".join(f"{label or 'object'}: {count}" for label, count in counts.most_common()) or NOTHING


def scan(
    model: "Model", scene: Scene, question: str, threshold: float | None = None, max_tokens: int = MAX_TOKENS
) -> Answer:
    """The objects that score at least `threshold`, by default the model's, from the highest score down."""
    tiling = tiling_of(model.config, scene)
    found = combine(ask_windows(model, scene, question, tiling, max_tokens), tiling, model.config, threshold)
    objects = [*found.shapes, *(region.shape(scene.size) for region in found.regions)]
    objects.sort(key=lambda shape: -shape.score)
    return Answer(found.summary, objects, truncated=bool(found.truncated), looped=bool(found.looped))


def tiling_of(config: ModelConfig, scene: Scene) -> Tiling:
    """Windows of the sides that the model was trained on, or else of its largest picture."""
    if not scene.panels:
        raise EovError("a scan needs an image")
    return Tiling(
        scene.size, config.windows.scan_sides if config.windows else [math.isqrt(config.pixels.max_area)]
    )


def ask_windows(
    model: "Model",
    scene: Scene,
    question: str,
    tiling: Tiling,
    max_tokens: int = MAX_TOKENS,
    journal: Path | None = None,
    advance: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Window, Answer]]:
    """The answer of each window that has data. Those in `journal` are not asked again; the rest join it."""
    if not question.strip():
        raise EovError("a question must not be empty")
    done = set()
    for window, answer in scan_journal.read(journal) if journal else ():
        if window not in done:
            done.add(window)
            advance()
            yield window, answer
    if done:
        log.info("Resumed after %s of %s windows.", f"{len(done):,}", f"{len(tiling):,}")
    blocks = filter(None, ([window for window in block if window not in done] for block in tiling.blocks()))
    conversations, asked = [[Message("user", (question,))]], deque[Window]()

    def inquiries() -> Iterator[Inquiry]:
        for window, pixels in read_ahead(scene, blocks):
            if not any(panel.any() for panel in pixels):
                advance()
                continue
            asked.append(window)
            size = window[2] - window[0], window[3] - window[1]
            panels = [replace(panel, size=size) for panel in scene.panels]
            yield Inquiry(panels, pixels, size, conversations, scene.name)

    for (answer,) in model.answer(inquiries(), max_tokens=max_tokens):
        window = asked.popleft()
        if journal:
            scan_journal.append(journal, window, answer)
        advance()
        yield window, answer


def combine(
    answers: Iterable[tuple[Window, Answer]],
    tiling: Tiling,
    config: ModelConfig,
    threshold: float | None = None,
) -> Survey:
    """Merges the windows' shapes. If they all answer in words alone, each answer is its window's class."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise EovError(f"a threshold is a score from 0 to 1, not {threshold}")
    found, objects, masks = Survey(), defaultdict[tuple[str, str], list[Report]](list), list[Report]()
    words: list[tuple[Window, str]] | None = []
    for window, answer in answers:
        found.truncated += answer.truncated
        found.looped += answer.looped
        for shape in answer.objects:
            moved = tuple(value + window[axis % 2] for axis, value in enumerate(shape.coordinates))
            reports = masks if shape.kind == "mask" else objects[shape.label, shape.kind]
            reports.append((window, replace(shape, coordinates=moved, image_size=tiling.size)))
        if answer.objects or answer.text == NOTHING:
            words = None
        elif words is not None and answer.text and not answer.truncated:
            words.append((window, answer.text.removesuffix(".")))
    if words:
        masks = [(window, Shape(text, "mask", window, cells=_WHOLE_WINDOW)) for window, text in words]
        log.info("The windows were answered in words alone, so each answer is taken as its window's class.")
        threshold = threshold or 0.0  # the commonest class wins, however narrowly
    if threshold is None:
        threshold = (
            config.windows.threshold if config.windows else WindowConfig.model_fields["threshold"].default
        )
    found.shapes = [shape for key in sorted(objects) for shape in merge(objects[key], tiling, threshold)]
    if masks:
        from eov_jax.infer.scan_regions import vote

        found.regions, found.has_masks = vote(masks, tiling, threshold), True
    return found
