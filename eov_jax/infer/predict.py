"""`eov predict`: a data file of any size to JSON lines, a row for each question."""

import json
import logging
import tempfile
import time
import zlib
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental.multihost_utils import broadcast_one_to_all

from eov_jax.data.files import is_remote, staged
from eov_jax.data.records import Record
from eov_jax.data.sources import iter_records
from eov_jax.data.tasks.derive import evaluation_conversations
from eov_jax.data.tasks.given import as_messages
from eov_jax.data.tasks.regions import parse_question
from eov_jax.errors import EovError, check_version
from eov_jax.infer.answers import MAX_TOKENS, Inquiry
from eov_jax.infer.model import Model
from eov_jax.infer.requests import Request
from eov_jax.infer.sampling import GREEDY, Sampling
from eov_jax.progress import progress_bar
from eov_jax.prompt.messages import Message
from eov_jax.sensors.scene import Scene
from eov_jax.sharding.hosts import any_host, is_leader
from eov_jax.slis.shapes import Shape

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_UPLOAD_SECONDS = 600

Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What is asked of each record: `questions`, or else its own."""

    questions: tuple[str, ...] = ()
    max_tokens: int = MAX_TOKENS
    sampling: Sampling = GREEDY
    scan: bool = False


def predict(model: Model, data: str, out: str, job: Job) -> Counter[str]:
    """Counts records "answered", "failed" and "done before". Every host calls it; the first writes."""
    counts: Counter[str] = Counter()
    salt = zlib.crc32(repr((model.fingerprint, model.params["decoder.embedding"].dtype, job)).encode())
    asked: deque[tuple[Row, list[Row]]] = deque()  # what the rows of a record under way share, and the rest
    warned = False

    def notice(scene: Scene) -> None:
        nonlocal warned
        warned = warned or model.notice_shrinking(scene)

    def groups(done: Sequence[int]) -> Iterator[list[Request]]:
        for index, (where, record) in enumerate(progress.track(iter_records(data), description="Predicting")):
            head: Row = {"version": FORMAT_VERSION, "record": index, "key": _key(record, salt)}
            if index < len(done) and done[index]:
                if done[index] != head["key"]:
                    raise EovError(
                        f"{out} answers {where} as it was with other data, weights or settings: "
                        "choose another --out, or delete it"
                    )
                counts["done before"] += 1
                continue
            if isinstance(record, Record):
                head |= {"id": record.id, "dataset": record.dataset}
            rows, requests = _ask(model, where, record, job, notice)
            asked.append((head, rows))
            yield requests

    with _journal(out) as (done, write), progress_bar() as progress:
        for answers in model.complete(groups(done)):
            head, rows = asked.popleft()
            for row, answer in zip(rows, answers, strict=False):
                row |= answer.to_json()
            write([{**head, "rows": len(rows), **row} for row in rows])
            counts["failed" if "error" in rows[0] else "answered"] += 1
    return counts


def _ask(
    model: Model, where: str, record: Record | EovError, job: Job, notice: Callable[[Scene], None]
) -> tuple[list[Row], list[Request]]:
    """A record's rows and the requests that will complete them, or its one error row."""
    failure, rows, requests = "", [], []
    try:
        if isinstance(record, EovError):
            raise record
        scene = model.open(record.media)
        conversations = _conversations(record, scene, job.questions)
        rows = [{"question": _spelled(turns[-1]), "size": scene.size} for turns in conversations]
        if job.scan:
            for row in rows:
                row |= model.scan(scene, row["question"], max_tokens=job.max_tokens).to_json()
        else:
            notice(scene)
            inquiry = Inquiry(scene.panels, scene.read(), scene.size, conversations)
            requests = model.requests(inquiry, job.max_tokens, job.sampling)
    except (EovError, OSError) as error:
        failure = str(error) if error is record else f"{where}: {error}"
        log.warning("%s", failure)
    if any_host(bool(failure)):  # hosts stay in step only if they run the same requests
        return [{"error": failure or f"{where}: another host could not read it"}], []
    return rows, requests


def _conversations(record: Record, scene: Scene, questions: Sequence[str]) -> list[Sequence[Message]]:
    def typed(message: Message) -> Message:
        parts = (
            parse_question(part, scene.size) if isinstance(part, str) else [part] for part in message.parts
        )
        return Message(message.role, tuple(part for group in parts for part in group))

    if questions:
        return [[typed(Message("user", (text,)))] for text in questions]
    unanswered = [
        as_messages(turns, scene.size) for turns in record.conversations if turns[-1].role == "user"
    ]
    if unanswered:
        return [[*turns[:-1], typed(turns[-1])] for turns in unanswered]
    if derived := evaluation_conversations(record, scene):
        return [conversation.messages[:-1] for conversation in derived]
    raise EovError("the record has no question, and no labels to derive one from: ask one with -q")


def _spelled(question: Message) -> str:
    return "".join(
        f"<region>{', '.join(f'{value:g}' for value in part.coordinates)}</region>"
        if isinstance(part, Shape)
        else str(part)
        for part in question.parts
    )


def _key(record: Record | EovError, salt: int) -> int:
    """Ties a row to its record and its job, wherever the data lies. It is never 0."""
    if isinstance(record, EovError):
        return 1
    moved = record.map_media(lambda media: media.model_copy(update={"path": Path(media.name).name}))
    return zlib.crc32(moved.to_json().encode(), salt) or 1


@contextmanager
def _journal(out: str) -> Iterator[tuple[Sequence[int], Callable[[list[Row]], None]]]:
    """The key of each record that `out` already answers, else 0, and a way to add a record's rows."""
    if not is_leader():
        if any_host(False):
            raise EovError(f"the first host could not resume {out}")
        count = int(broadcast_one_to_all(np.int32(0)))
        yield broadcast_one_to_all(np.zeros(count + 1, np.uint32)).tolist(), lambda rows: None
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, "rows.jsonl") if is_remote(out) else Path(out)  # object storage cannot append
        try:
            done = _keep_whole_records(epath.Path(out), local)
        except (EovError, OSError):
            any_host(True)
            raise
        if not any_host(False) and jax.process_count() > 1:
            broadcast_one_to_all(np.int32(len(done)))
            broadcast_one_to_all(np.append(done, 0).astype(np.uint32))
        uploaded = time.monotonic()

        def upload() -> None:
            nonlocal uploaded
            if is_remote(out):
                epath.Path(local).copy(out, overwrite=True)
            uploaded = time.monotonic()

        def write(rows: list[Row]) -> None:
            file.writelines(json.dumps(row) + "\n" for row in rows)
            file.flush()
            if time.monotonic() > uploaded + _UPLOAD_SECONDS:
                upload()

        try:
            with local.open("a", encoding="utf-8") as file:
                yield done, write
        finally:
            upload()


def _keep_whole_records(out: epath.Path, kept: Path) -> "array[int]":
    """Copies all but the error rows, whose records are tried again, and a record that was cut short."""
    done = array("I")
    with staged(kept) as draft, draft.open("wb") as file:
        for index, group in groupby(_stored_rows(out), key=lambda pair: pair[0]["record"]):
            rows, lines = zip(*group, strict=True)
            if len(rows) == rows[0]["rows"] and "error" not in rows[0]:
                done.extend([0] * (index + 1 - len(done)))
                done[index] = rows[0]["key"]
                file.writelines(lines)
    return done


def _stored_rows(out: epath.Path) -> Iterator[tuple[Row, bytes]]:
    if not out.exists():
        return
    with out.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line) if line.strip() else None
            except ValueError:
                if not line.endswith(b"\n") and line.startswith(b'{"version"'[: len(line)]):
                    return  # the run was killed while it wrote this line
                row = {}
            if row is None:
                continue
            if not (
                isinstance(row, dict)
                and all(isinstance(row.get(key), int) for key in ("version", "record", "key", "rows"))
            ):
                raise EovError(f"{out}:{number} is not a row of `eov predict`, so the file is left alone")
            check_version(f"{out}:{number}", row["version"], FORMAT_VERSION)
            yield row, line.rstrip() + b"\n"
