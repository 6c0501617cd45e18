"""The answers of a scan so far, a line each, so that an interrupted scan goes on where it stopped."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eov_jax.errors import check_version
from eov_jax.infer.answers import Answer
from eov_jax.slis.shapes import Shape, Window

JOURNAL_VERSION = 1


def append(path: Path, window: Window, answer: Answer) -> None:
    exact = [
        shape.to_json() | {"coordinates": shape.coordinates, "score": shape.score} for shape in answer.objects
    ]
    fields = {"version": JOURNAL_VERSION, "window": window, **answer.to_json(), "objects": exact}
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" + json.dumps(fields))  # the line break comes first, to end a line that was cut off


def read(path: Path) -> Iterator[tuple[Window, Answer]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                fields = json.loads(line)
            except ValueError:
                continue  # cut off by the interruption, so its window is asked again
            check_version(str(path), fields["version"], JOURNAL_VERSION)
            answer = Answer(fields["text"], truncated=fields["truncated"], looped=fields["looped"])
            yield tuple(fields["window"]), replace(answer, objects=[*map(Shape.from_json, fields["objects"])])
