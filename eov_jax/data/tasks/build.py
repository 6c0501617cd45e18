"""Derived conversations written out: as records to inspect, or as pictures and text for another trainer."""

import contextlib
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from eov_jax.config import QuestionConfig
from eov_jax.data.examples import Conversation, Example
from eov_jax.data.files import staged
from eov_jax.data.records import Object, Record, RunLengths, Turn, write_records
from eov_jax.data.sources import MAX_LINE_BYTES, open_source
from eov_jax.data.tasks.derive import NothingToAsk, derive
from eov_jax.data.tasks.names import check_tasks
from eov_jax.errors import EovError
from eov_jax.progress import progress_bar
from eov_jax.prompt.messages import Part
from eov_jax.sensors.scene import Scene, open_scene
from eov_jax.slis.codec import encode_shapes
from eov_jax.slis.shapes import Shape, Size
from eov_jax.slis.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_LISTED = 10  # skipped records that are named


def build(
    data: Sequence[str],
    out: Path,
    settings: QuestionConfig,
    form: Literal["records", "messages"] = "records",
    seed: int = 0,
) -> Counter[str]:
    """Writes one visit to each record, and returns the number of conversations of each task."""
    check_tasks(settings.tasks)
    if out.exists() and not _is_built(out):
        raise EovError(f"{out} exists and does not hold built conversations, so it is not replaced")
    if form == "records" and (settings.flips or settings.windows):
        raise EovError("records point to whole images: flips and windows need `--format messages`")
    counts = Counter[str]()
    visits = _visits(data, settings, seed, counts)
    if form == "records":
        write_records(out, (_as_record(record, example) for record, _, example in visits))
        return counts
    folder = out.with_name(f"{out.stem}_images")
    if folder.exists():
        raise EovError(f"{folder} exists, and its pictures would be overwritten: remove it, or change --out")
    with staged(out) as draft, draft.open("w", encoding="utf-8") as file, _staged_folder(folder) as pictures:
        for number, (record, scene, example) in enumerate(visits):
            view = example.view
            panels = scene.read(None if view.is_whole(scene.size) else view.window)
            names = [f"{number}_{index}.png" for index in range(len(panels))]
            for name, pixels in zip(names, panels, strict=True):
                Image.fromarray(view.apply(pixels)).save(pictures / name, compress_level=1)
            shared = {
                "id": record.id,
                "dataset": record.dataset,
                "images": [f"{folder.name}/{n}" for n in names],
            }
            shared |= {"written_by": record.written_by} if record.written_by else {}
            for conversation in example.conversations:
                row = {
                    **shared,
                    "task": conversation.task,
                    "messages": _as_text(conversation, scene, view.size),
                }
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return counts


def _is_built(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline(MAX_LINE_BYTES)
    return not line or (b'"task":' in line and b'"role":' in line)


@contextlib.contextmanager
def _staged_folder(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as parent:
        (draft := Path(parent) / folder.name).mkdir()
        yield draft
        draft.rename(folder)


def _visits(
    data: Sequence[str], settings: QuestionConfig, seed: int, counts: Counter[str]
) -> Iterator[tuple[Record, Scene, Example]]:
    skipped = []
    with progress_bar() as progress:
        for number, source in enumerate(map(open_source, data)):
            for index in progress.track(range(len(source)), description=source.name):
                record = source[index]
                try:
                    scene = open_scene(record.media)
                    examples = derive(record, scene, settings, np.random.default_rng([seed, number, index]))
                except NothingToAsk:
                    skipped.append(source.describe(index))
                    continue
                except EovError as error:
                    raise EovError(f"{source.describe(index)}: {error}") from None
                for example in examples:
                    counts.update(conversation.task for conversation in example.conversations)
                    yield record, scene, example
    if not counts:
        raise EovError(f"no enabled task applies to any record of {', '.join(data)}")
    if skipped:
        named = ", ".join(skipped[:_LISTED]) + (" and more" if skipped[_LISTED:] else "")
        log.warning("no enabled task applies to %d records, which are left out: %s", len(skipped), named)


def _as_record(record: Record, example: Example) -> Record:
    def as_turns(conversation: Conversation) -> Iterator[Turn]:
        for message in conversation.messages:
            parts = tuple(
                _as_object(part) if isinstance(part, Shape) else str(part) for part in message.parts
            )
            content = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts
            if message.role == "assistant":
                yield Turn(
                    role=message.role, content=content, task=conversation.task, group=conversation.group
                )
            else:
                yield Turn(role=message.role, content=content)

    return Record(
        id=record.id,
        dataset=record.dataset,
        media=record.media,
        conversations=tuple(tuple(as_turns(conversation)) for conversation in example.conversations),
        written_by=record.written_by,
    )


def _as_object(shape: Shape) -> Object:
    if shape.kind != "mask":
        return Object.model_validate(
            {"label": shape.label, shape.kind: np.round(shape.coordinates, 3).tolist()}
        )
    from pycocotools import mask as coco

    runs = coco.encode(np.asfortranarray(shape.mask, np.uint8))
    return Object(label=shape.label, rle=RunLengths.model_validate(runs))


def _as_text(conversation: Conversation, scene: Scene, size: Size) -> list[dict[str, str]]:
    """Turns with shapes in SLIS spelling, and an `<image>` for each panel before the first question."""
    vocabulary = Vocabulary(first_id=0)

    def spell(parts: Sequence[Part]) -> Iterator[str]:
        for _, group in groupby(parts, key=type):
            members = list(group)
            shapes = [part for part in members if isinstance(part, Shape)]
            yield from (
                map(vocabulary.spell, encode_shapes(shapes, vocabulary, size))
                if shapes
                else map(str, members)
            )

    turns = [
        {"role": message.role, "content": "".join(spell(message.parts))} for message in conversation.messages
    ]
    shown = "".join(
        (f"{panel.name}:" if panel.name else "")
        + ("" if panel.seconds is None else f"<{panel.seconds:.1f} seconds>")
        + "<image>"
        for panel in scene.panels
    )
    first = next(turn for turn in turns if turn["role"] == "user")
    first["content"] = shown + first["content"]
    return turns
