"""A run of synthesis over files of records. It pays for each reply once, however often it is started."""

import glob
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TextIO

from eov_jax.data.endpoint import Endpoint, Reply, RequestFailed
from eov_jax.data.files import staged
from eov_jax.data.records import Record, write_records
from eov_jax.data.sources import Source, open_source
from eov_jax.data.synthesis.author import UNFINISHED, Author, Request
from eov_jax.data.synthesis.journal import Journal
from eov_jax.data.synthesis.rules import wording
from eov_jax.errors import EovError
from eov_jax.progress import progress_bar

log = logging.getLogger(__name__)

REJECTS_VERSION = 1
TEMPERATURE = 0.7  # of the writer; the checker is greedy


@dataclass
class Synthesis:
    data: Sequence[str]
    out: Path
    writer: Endpoint
    checker: Endpoint | None = None
    captions: int = 1  # asked for each record
    questions: int = 1
    limit: int | None = None  # records of each file
    max_tokens: int = 256
    counts: Counter[str] = field(default_factory=Counter)  # texts "kept", and the others by rule

    def __post_init__(self) -> None:
        self.rejects = self.out.with_name(f"{self.out.stem}.rejects.jsonl")
        self.journal = self.out.with_name(f"{self.out.stem}.journal.sqlite")
        if not self.journal.exists() and (taken := [p for p in (self.out, self.rejects) if p.exists()]):
            raise EovError(f"{taken[0]} exists with no {self.journal.name} beside it: choose another --out")
        if not self.captions + self.questions:
            raise EovError("there is nothing to write: ask for captions or questions")
        self._sources = [(source, range(len(source))[: self.limit]) for source in map(open_source, self.data)]

    def dry_run(self) -> tuple[int, str]:
        """The most requests that are still needed, retries aside, and the first prompt. Nothing is sent."""
        needed, first = 0, ""

        def recall(request: Request) -> Reply:
            nonlocal needed, first
            first = first or request.prompt
            if reply := journal.get(self._route(request)[1]):
                return reply
            needed += 2 if self.checker and not request.pictures else 1
            raise RequestFailed("a dry run")

        with closing(Journal(self.journal if self.journal.exists() else None)) as journal:
            for place in self._places():
                self._write(recall, place)
        return needed, first

    def run(self) -> Counter[str]:
        """Writes the output afresh from the journal, and asks only for the replies that it lacks."""
        self.out.parent.mkdir(parents=True, exist_ok=True)
        with closing(Journal(self.journal)) as journal, progress_bar() as progress:
            for path in (self.out, self.rejects):  # the drafts of a run that was killed
                for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
                    stale.unlink()
            results = self.writer.map(partial(self._write, partial(self._ask, journal)), self._places())
            total = sum(len(indices) for _, indices in self._sources)
            with closing(results), staged(self.rejects) as draft, draft.open("w", encoding="utf-8") as file:
                write_records(
                    self.out, self._keep(progress.track(results, total, description="Writing"), file)
                )
        return self.counts

    def _places(self) -> Iterator[tuple[Source, int]]:
        return ((source, index) for source, indices in self._sources for index in indices)

    def _route(self, request: Request) -> tuple[Endpoint, object]:
        """Who answers a request, and its key in the journal."""
        endpoint = self.checker if self.checker and request.pictures else self.writer
        return endpoint, (endpoint.model, self.max_tokens, request.subject, request.prompt)

    def _ask(self, journal: Journal, request: Request) -> Reply:
        endpoint, key = self._route(request)
        if reply := journal.get(key):
            return reply
        # Once either has halted nothing can be finished, so nothing more is paid for.
        if cause := self.writer.halted or (self.checker and self.checker.halted):
            raise RequestFailed(cause)
        pictures, temperature = (request.pictures(), 0.0) if request.pictures else ([], TEMPERATURE)
        reply = endpoint.complete(request.prompt, pictures, self.max_tokens, temperature)
        journal.put(key, reply)
        return reply

    def _write(self, ask: Callable[[Request], Reply], place: tuple[Source, int]) -> tuple[str, Author]:
        source, index = place
        record, where = source[index], source.describe(index)
        try:
            author = Author(record, ask, check=self.checker is not None)
            for number in range(self.captions):
                author.write("caption", number)
            for number in range(self.questions):
                author.write("question", number)
        except EovError as error:
            raise EovError(f"{where}: {error}") from None
        return where, author

    def _keep(self, results: Iterable[tuple[str, Author]], rejects: TextIO) -> Iterator[Record]:
        said: set[int] = set()
        for where, author in results:
            for item in author.items:
                if item.draft and not item.reason:
                    if (text := hash(wording(item.draft))) in said:
                        item.reason = "repeat: an earlier record has this text"
                    said.add(text)
                rule = item.reason.partition(":")[0] if item.reason else "kept"
                self.counts[rule] += 1
                if rule in (UNFINISHED, "refused") and self.counts[rule] == 1:
                    log.warning("%s: %s", where, item.reason)
                if rule not in (UNFINISHED, "kept"):
                    row = {"version": REJECTS_VERSION, "where": where, "id": author.record.id}
                    row |= {"kind": item.kind, "reason": item.reason, "reply": item.reply}
                    rejects.write(
                        json.dumps(row | {"written_by": self.writer.model}, ensure_ascii=False) + "\n"
                    )
            if not all(item.reason for item in author.items):
                yield author.as_record(self.writer.model)
