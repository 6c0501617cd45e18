"""Asks a model the evaluation questions of some records."""

import logging
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from eov_jax.data import facts
from eov_jax.data.examples import Conversation
from eov_jax.data.records import Record
from eov_jax.data.sources import Source
from eov_jax.data.tasks.derive import evaluation_conversations
from eov_jax.errors import EovError
from eov_jax.evaluate.predictions import Prediction, Said
from eov_jax.infer.answers import Answer, Inquiry
from eov_jax.progress import progress_bar
from eov_jax.prompt.messages import Message
from eov_jax.sensors.labels import UNLABELLED, read_label_map
from eov_jax.sensors.scene import Scene, open_scene
from eov_jax.slis.shapes import Shape, mask_shape

if TYPE_CHECKING:
    from eov_jax.infer.model import Model

log = logging.getLogger(__name__)

# Their answer about an image is the union of their answers about its windows.
SCANNED = (
    "detect",
    "detect_rotated",
    "detect_points",
    "segment",
    "segment_semantic",
    "change_mask",
    "change_boxes",
)
# A model trained on windows has never been asked these of a whole image, and windows cannot answer them.
UNSCANNABLE = ("count", "ground")


class Survey:
    """One pass over one source, in which every question is asked once."""

    def __init__(
        self,
        model: "Model",
        source: Source,
        tasks: Collection[str] | None,
        limit: int | None,
        max_tokens: int,
    ) -> None:
        self.model, self.source, self.tasks, self.max_tokens = model, source, tasks, max_tokens
        count = min(limit or len(source), len(source))
        # Spread evenly, since files are often sorted by class.
        self.indices = [position * len(source) // count for position in range(count)]
        self.left_out: Counter[str] = Counter()

    def run(self) -> list[Prediction]:
        """Questions about whole images go first, as one stream, so that the model's batch stays full."""
        predictions: list[Prediction] = []
        waiting: deque[list[Prediction]] = deque()
        scans: dict[int, list[Prediction]] = {}

        def inquiries() -> Iterator[Inquiry]:
            for index in progress.track(self.indices, description=f"Asking about {self.source.name}"):
                with self._scene(index) as (record, scene):
                    asked = list(self._questions(index, record, scene))
                    scans[index] = [row for _, row in asked if row.scanned]
                    whole = [(conversation, row) for conversation, row in asked if not row.scanned]
                    pixels = scene.read() if whole else []
                if whole:
                    waiting.append([row for _, row in whole])
                    turns = [conversation.messages[:-1] for conversation, _ in whole]
                    yield Inquiry(scene.panels, pixels, scene.size, turns, self.source.describe(index))

        with progress_bar() as progress:
            for answers in self.model.answer(inquiries(), max_tokens=self.max_tokens):
                predictions += (_answered(*pair) for pair in zip(waiting.popleft(), answers, strict=True))
            if pending := [(index, rows) for index, rows in scans.items() if rows]:
                for index, rows in progress.track(pending, description=f"Scanning {self.source.name}"):
                    predictions += self._scan(index, rows)
        if self.left_out:
            log.info(
                "%s: %s questions are left out: they are about whole images, and this model was trained on "
                "windows. `count_error` under `detect` scores counting by scan; --task asks them anyway.",
                self.source.name,
                " and ".join(f"{count:,} {task}" for task, count in self.left_out.items()),
            )
        return sorted(predictions, key=lambda row: row.record or 0)

    @contextmanager
    def _scene(self, index: int) -> Iterator[tuple[Record, Scene]]:
        record = self.source[index]
        try:
            yield record, open_scene(record.media, self.model.config.sensors)
        except (EovError, OSError) as error:
            raise EovError(f"{self.source.describe(index)}: {error}") from None

    def _questions(
        self, index: int, record: Record, scene: Scene
    ) -> Iterator[tuple[Conversation, Prediction]]:
        windows = self.model.config.windows
        # Given text speaks of the whole image, and is trained on with the whole image.
        given = {turn.task for turns in record.conversations for turn in turns}
        given |= {"ground", "segment"} if any(item.phrases for item in record.objects) else set()
        is_large = bool(windows and scene.has_one_grid and max(scene.size) > windows.min_side)
        for conversation in evaluation_conversations(record, scene, self.tasks):
            task = conversation.task
            needs_windows = is_large and task not in given
            if needs_windows and task in UNSCANNABLE and self.tasks is None:
                self.left_out[task] += 1
                continue
            truth = _said(conversation.messages[-1])
            row = Prediction(
                id=record.id,
                dataset=record.dataset,
                task=task,
                group=conversation.group,
                modality=scene.modality,
                size=scene.size,
                question=_said(conversation.messages[-2]),
                truth=truth,
                answer=Said(),
                references=tuple(conversation.references),
                labels=tuple(sorted(record.labels)) if task == "classify_multi" else (),
                label_choices=record.label_choices if task == "classify_multi" else (),
                ignored=_unlabelled(record, scene, task),
                difficult=_difficult(record, scene, truth.objects),
                scanned=needs_windows and task in SCANNED,
                record=index,
                data_hash=self.source.fingerprint,
                weights_hash=self.model.fingerprint,
            )
            yield conversation, row

    def _scan(self, index: int, rows: Sequence[Prediction]) -> list[Prediction]:
        from eov_jax.infer.scan import scan

        with self._scene(index) as (_, scene):
            return [
                _answered(row, scan(self.model, scene, row.question.text, max_tokens=self.max_tokens))
                for row in rows
            ]


def _said(message: Message) -> Said:
    """The words of a turn and its shapes. A question spells its regions as a user would type them."""

    def spell(shape: Shape) -> str:
        numbers = ", ".join(f"{value:g}" for value in shape.coordinates)
        return f"<region>{numbers}</region>" if message.role == "user" else ""

    text = "".join(spell(part) if isinstance(part, Shape) else str(part) for part in message.parts)
    return Said(text=text, objects=tuple(part for part in message.parts if isinstance(part, Shape)))


def _answered(row: Prediction, answer: Answer) -> Prediction:
    said = Said(text=answer.text, objects=tuple(answer.objects), truncated=answer.truncated)
    # Scores come from the row as it is stored, rounded, so that `eov score` repeats them exactly.
    return Prediction.model_validate_json(row.model_copy(update={"answer": said}).to_json())


def _unlabelled(record: Record, scene: Scene, task: str) -> tuple[Shape, ...]:
    maps = dict.fromkeys(("segment", "segment_semantic"), record.label_map)
    label_map = record.change_map if task in ("change_mask", "change_boxes") else maps.get(task)
    if label_map is None:
        return ()
    mask = mask_shape("", np.isin(read_label_map(label_map.media, scene), (UNLABELLED, *label_map.ignore)))
    return (mask,) if mask else ()


def _difficult(record: Record, scene: Scene, truth: Sequence[Shape]) -> tuple[int, ...]:
    kinds = {shape.kind for shape in truth}
    marked = [
        facts.shape_of(item, kind, scene.size) for item in record.objects if item.difficult for kind in kinds
    ]
    places = {(shape.label, *np.round(shape.bounds, 2)) for shape in marked if shape}
    return tuple(
        index for index, shape in enumerate(truth) if (shape.label, *np.round(shape.bounds, 2)) in places
    )
