"""One pass over records that finds what would stop or spoil a run, and counts what they hold."""

import contextlib
import hashlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from eov_jax.config import QuestionConfig, SensorRecipe
from eov_jax.data.examples import Example
from eov_jax.data.findings import Findings
from eov_jax.data.importers.geometry import centre, has_area, is_inside
from eov_jax.data.records import Object, Record
from eov_jax.data.sources import iter_records
from eov_jax.data.tasks.derive import derive
from eov_jax.data.tasks.names import TASKS
from eov_jax.errors import EovError
from eov_jax.progress import progress_bar
from eov_jax.sensors.labels import read_label_map
from eov_jax.sensors.scene import Scene, open_scene
from eov_jax.slis.shapes import Size

if TYPE_CHECKING:
    from eov_jax.prompt.prompter import Prompter

MARGIN = 1.0  # pixels by which a shape may pass the edge
LONGEST_ROW = 4096  # of any preset. With no tokenizer at hand, a word counts as one token
QUESTIONS_MEASURED = 8.0  # of each task in a view
_CHUNK = 32  # records that a thread takes at once
_PLAIN = QuestionConfig(flips=False)


class Run(NamedTuple):
    """As much of a training run as decides whether an example fits."""

    prompter: "Prompter"
    recipe: SensorRecipe
    questions: QuestionConfig
    row_tokens: int


@dataclass
class Report:
    problems: Findings = field(default_factory=Findings)
    warnings: Findings = field(default_factory=Findings)
    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def describe(self, most: int | None = None) -> str:
        lines = []
        for heading, counts in self.counts.items():
            lines += [
                heading,
                *(f"  {count:>10,}  {name}" for name, count in counts.most_common(most and 50)),
            ]
            if most and len(counts) > 50:
                lines.append(f"  and {len(counts) - 50:,} more")
        for heading, findings in (("Warnings", self.warnings), ("Problems", self.problems)):
            lines += [f"\n{heading}: {len(findings):,}", findings.describe(most)]
        return "\n".join(filter(None, lines))


@dataclass
class _Seen:
    """What one record showed."""

    where: str
    problems: list[tuple[str, str]] = field(default_factory=list)
    counts: list[tuple[str, str]] = field(default_factory=list)
    pixels: bytes | None = None  # a digest; empty for a blank scene


def check(training: Sequence[str], validation: Sequence[str] = (), run: Run | None = None) -> Report:
    report, first_seen = Report(), dict[bytes, tuple[int, str]]()
    report.counts.update({f"Records by {what}": Counter() for what in ("file", "sensor", "task")})
    with progress_bar() as progress:
        for number, path in enumerate((*training, *validation)):
            total = 0
            try:
                for seen in progress.track(_inspect_all(path, run), description=os.path.basename(path)):
                    total += 1
                    for kind, cause in seen.problems:
                        report.problems.add(
                            kind, cause if kind == "malformed record" else f"{seen.where}: {cause}"
                        )
                    for heading, name in seen.counts:
                        report.counts[heading][name] += 1
                    if seen.pixels == b"":
                        report.warnings.add("blank image", seen.where)
                    elif seen.pixels and seen.pixels not in first_seen:
                        first_seen[seen.pixels] = number, seen.where
                    elif seen.pixels:
                        earlier, where = first_seen[seen.pixels]
                        if earlier < len(training) <= number:
                            report.problems.add(
                                "same image in training and validation", f"{where} = {seen.where}"
                            )
                        else:
                            report.warnings.add("duplicate image", f"{where} = {seen.where}")
                if not total:
                    raise EovError(f"{path} holds no records")
            except (EovError, OSError) as error:
                report.problems.add("unreadable file", error)
            report.counts["Records by file"][path] += total
    return report


def sample_texts(paths: Sequence[str], questions: QuestionConfig) -> Iterator[str]:
    """The words of each file's first sound records, for a new model to learn its tokens from."""
    for _, record in (entry for path in paths for entry in itertools.islice(iter_records(path), 500)):
        if isinstance(record, Record):
            with contextlib.suppress(EovError, OSError, ValueError):  # `check` reports it
                examples = derive(record, open_scene(record.media), questions, np.random.default_rng(0))
                turns = (turn for view in examples for one in view.conversations for turn in one.messages)
                yield from (getattr(part, "label", str(part)) for turn in turns for part in turn.parts)


def _inspect_all(path: str, run: Run | None) -> Iterator[_Seen]:
    """In order, and with only a few records in memory. Threads help because decoders release the GIL."""
    entries, threads = iter_records(path), min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(threads) as pool:
        while chunks := [chunk for _ in range(threads) if (chunk := list(itertools.islice(entries, _CHUNK)))]:
            for results in pool.map(lambda chunk: [_inspect(at, one, run) for at, one in chunk], chunks):
                yield from results


def _inspect(where: str, record: Record | EovError, run: Run | None) -> _Seen:
    if isinstance(record, EovError):
        return _Seen(where, [("malformed record", str(record))])
    seen = _Seen(f"{where} ({os.path.basename(record.media[0].name)})" if record.media else where)
    seen.counts += [("Scenes by label", label) for label in record.labels]
    seen.counts += [("Objects by class", thing.label) for thing in record.objects]
    size, scene = record.media[0].size if record.media else None, None
    try:
        opened = open_scene(record.media, run.recipe) if run else open_scene(record.media)
        size, seen.pixels = opened.size, _digest(opened)
        for raster in filter(None, (record.label_map, record.change_map)):
            present = np.unique(read_label_map(raster.media, opened)).tolist()
            names = {raster.classes[value] for value in present if value in raster.classes}
            seen.counts += [("Masks by class", name) for name in sorted(names)]
        scene = opened
    except (EovError, OSError) as error:
        seen.problems.append(("unreadable media", str(error)))

    said = (part for turns in record.conversations for turn in turns for part in _objects_in(turn.content))
    faults = [fault for thing in (*record.objects, *said) for fault in _faults(thing, size)] if size else []
    seen.problems += faults
    if scene:
        seen.counts.append(("Records by sensor", scene.modality))
        if not any(kind == "malformed mask" for kind, _ in faults):
            _ask(record, scene, run, seen)
    return seen


def _objects_in(content: str | tuple[str | Object, ...]) -> list[Object]:
    return [] if isinstance(content, str) else [part for part in content if isinstance(part, Object)]


def _digest(scene: Scene) -> bytes | None:
    """Of the pixels, so that a copy in another lossless format matches."""
    pictures, digest = scene.read(), hashlib.sha256(repr(scene.size).encode())
    if pictures and all(picture.min() == picture.max() for picture in pictures):
        return b""
    for picture in pictures:
        digest.update(np.ascontiguousarray(picture).data)
    return digest.digest()[:16] if pictures else None


def _faults(thing: Object, size: Size) -> Iterator[tuple[str, str]]:
    image = f"{size[0]} x {size[1]} image"
    # The corners of a rotated box rightly pass the edge when its object is cut by it.
    placed = (thing.box, thing.point, thing.rotated_box and centre(thing.rotated_box), *thing.polygons)
    if outside := [part for part in placed if part and not is_inside(part, size, MARGIN)]:
        yield "shape outside the image", f"{thing.label} at {list(outside[0][:8])} in a {image}"
    if flat := [part for part in (thing.box, thing.rotated_box) if part and not has_area(part)]:
        yield "shape with no area", f"{thing.label} at {list(flat[0])}"
    if thing.rle and (thing.rle.size[::-1] != size or thing.rle.pixels != size[0] * size[1]):
        yield "malformed mask", f"the runs of {thing.label} do not cover a {image}"


def _ask(record: Record, scene: Scene, run: Run | None, seen: _Seen) -> None:
    """Derives a visit's questions as training would, to count their tasks and measure them."""
    questions = _PLAIN
    if run:
        rates = {task: run.questions.tasks.get(task, run.questions.other_tasks) for task in TASKS}
        more = {task: rate and max(rate, QUESTIONS_MEASURED) for task, rate in rates.items()}
        questions = run.questions.model_copy(update={"tasks": more})
    try:
        examples = derive(record, scene, questions, np.random.default_rng(0))
    except EovError as error:
        seen.problems.append(("nothing to ask", str(error)))
        return
    tasks = {conversation.task for example in examples for conversation in example.conversations}
    seen.counts += [("Records by task", task) for task in sorted(tasks)]
    length, task = max(length for example in examples for length in _lengths(example, scene, run))
    if length > (limit := run.row_tokens if run else LONGEST_ROW):
        amount = f"{length:,}" if run else f"at least {length:,}"
        seen.problems.append(("overlong example", f"{task} takes {amount} tokens, and a row has {limit:,}"))


def _lengths(example: Example, scene: Scene, run: Run | None) -> Iterator[tuple[int, str]]:
    if run:
        from eov_jax.data.packing import encode_example

        for branch in encode_example(example, scene, run.prompter):
            yield len(branch.encoded.ids), branch.task
        return
    for conversation in example.conversations:
        parts = (part for message in conversation.messages for part in message.parts)
        sizes = (len(p.split()) if isinstance(p, str) else len(getattr(p, "coordinates", ())) for p in parts)
        yield sum(sizes), conversation.task
