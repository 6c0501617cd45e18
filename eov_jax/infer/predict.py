"""`eov predict`: a data file of any size to JSON lines, a row for each question."""

import logging
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from eov_jax.data.records import Record
from eov_jax.data.sources import iter_records
from eov_jax.data.tasks.derive import evaluation_conversations
from eov_jax.data.tasks.given import as_messages
from eov_jax.data.tasks.regions import parse_question
from eov_jax.errors import EovError
from eov_jax.infer.answers import MAX_TOKENS, Inquiry
from eov_jax.infer.journal import Done, Row, open_journal
from eov_jax.infer.model import Model
from eov_jax.infer.requests import Request
from eov_jax.infer.sampling import GREEDY, Sampling
from eov_jax.progress import progress_bar
from eov_jax.prompt.messages import Message
from eov_jax.sensors.scene import Scene
from eov_jax.sharding.hosts import any_host
from eov_jax.slis.shapes import Shape

log = logging.getLogger(__name__)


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
    asked: deque[tuple[int, int, list[Row]]] = deque()
    warned = False

    def notice(scene: Scene) -> None:
        nonlocal warned
        warned = warned or model.notice_shrinking(scene)

    def groups(done: Done) -> Iterator[list[Request]]:
        records = progress.track(iter_records(data, unanswered=True), description="Predicting")
        for index, (where, record) in enumerate(records):
            if index < len(done) and done[index]:
                counts["done before"] += 1
                continue
            rows, requests = _ask(model, where, record, job, notice)
            names = {"id": record.id, "dataset": record.dataset} if isinstance(record, Record) else {}
            asked.append((index, _key(record, salt), [names | row for row in rows]))
            yield requests

    keys = (_key(record, salt) for _, record in iter_records(data, unanswered=True))
    with open_journal(out, keys) as (done, write), progress_bar() as progress:
        for answers in model.complete(groups(done)):
            index, key, rows = asked.popleft()
            for row, answer in zip(rows, answers, strict=False):
                row |= answer.to_json()
            write(index, key, rows)
            counts["failed" if "error" in rows[0] else "answered"] += 1
    return counts


def _ask(
    model: Model, where: str, record: Record | EovError, job: Job, notice: Callable[[Scene], None]
) -> tuple[list[Row], list[Request]]:
    """A record's rows and the requests that will complete them, or its one error row."""
    failure, rows, requests = "", list[Row](), list[Request]()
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
