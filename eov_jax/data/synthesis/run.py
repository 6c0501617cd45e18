"""Synthesis: a language model writes from a record's facts, rules filter, and a vision model checks."""

import glob
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from PIL import Image

from eov_jax.data.endpoint import Endpoint, Reply, RequestFailed
from eov_jax.data.files import staged
from eov_jax.data.records import Record, Turn, write_records
from eov_jax.data.sources import Source, open_source
from eov_jax.data.synthesis import prompts, rules
from eov_jax.data.synthesis.journal import Journal
from eov_jax.data.synthesis.prompts import Draft, Kind
from eov_jax.data.tasks.captions import CAPTION_PROMPTS
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.views import View
from eov_jax.draw import data_uri
from eov_jax.errors import EovError
from eov_jax.progress import progress_bar
from eov_jax.sensors.scene import Scene, open_scene

log = logging.getLogger(__name__)

REJECTS_VERSION = 1
PICTURE_SIDE = 1024  # at most, of what the checker is sent
TEMPERATURE = 0.7  # of the writer; the checker is greedy
UNFINISHED = "unfinished"  # the reason of an item whose request failed; the next run asks again


@dataclass
class _Item:
    kind: Kind
    reply: str = ""
    draft: Draft | None = None
    reason: str | None = None  # "rule: cause", if it is not kept


class _Written(NamedTuple):
    record: Record
    where: str
    is_temporal: bool
    items: list[_Item]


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
    counts: Counter[str] = field(default_factory=Counter)  # items kept, and those not kept by rule

    def __post_init__(self) -> None:
        self.rejects = self.out.with_name(f"{self.out.stem}.rejects.jsonl")
        self.journal = self.out.with_name(f"{self.out.stem}.journal.sqlite")
        if not self.journal.exists() and (taken := [p for p in (self.out, self.rejects) if p.exists()]):
            raise EovError(f"{taken[0]} exists with no {self.journal.name} beside it: choose another --out")
        if not self.captions + self.questions:
            raise EovError("there is nothing to write: ask for captions or questions")
        self._sources = [open_source(path) for path in self.data]

    def dry_run(self) -> tuple[int, str]:
        """The most requests that are still needed, retries aside, and the first prompt. Nothing is sent."""
        needed, first = 0, ""
        with closing(Journal(self.journal if self.journal.exists() else None)) as journal:

            def recall(endpoint: Endpoint, request: object, prompt: str, *_: object) -> Reply:
                nonlocal needed, first
                first = first or prompt
                if reply := journal.get(request):
                    return reply
                needed += 2 if endpoint is self.writer and self.checker else 1
                raise RequestFailed("a dry run")

            for place in self._places():
                self._write(*place, recall)
        return needed, first

    def run(self) -> Counter[str]:
        """Writes the output afresh from the journal, and asks only for the replies that it lacks."""
        self.out.parent.mkdir(parents=True, exist_ok=True)
        with closing(Journal(self.journal)) as journal:
            for path in (self.out, self.rejects):  # the drafts of a run that was killed
                for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
                    stale.unlink()

            def ask(
                endpoint: Endpoint, request: object, prompt: str, pictures: Callable[[], list[str]]
            ) -> Reply:
                if (reply := journal.get(request)) is None:
                    writes = endpoint is self.writer
                    reply = endpoint.complete(
                        prompt, pictures(), self.max_tokens, TEMPERATURE if writes else 0
                    )
                    journal.put(request, reply)
                return reply

            results = self.writer.map(lambda place: self._write(*place, ask), self._places())
            with (
                closing(results),
                staged(self.rejects) as draft,
                draft.open("w", encoding="utf-8") as rejects,
            ):
                write_records(self.out, self._keep(results, rejects))
        return self.counts

    def _places(self) -> Iterator[tuple[Source, int]]:
        places = ((source, i) for source in self._sources for i in islice(range(len(source)), self.limit))
        total = sum(min(len(source), self.limit or len(source)) for source in self._sources)
        with progress_bar() as progress:
            yield from progress.track(places, total, description="Synthesising")

    def _write(self, source: Source, index: int, ask: Callable[..., Reply]) -> _Written:
        record, where = source[index], source.describe(index)
        try:
            scene = open_scene(record.media)
            return _Written(
                record, where, scene.modality == "temporal", list(self._items(record, scene, ask))
            )
        except EovError as error:
            raise EovError(f"{where}: {error}") from None

    def _items(self, record: Record, scene: Scene, ask: Callable[..., Reply]) -> Iterator[_Item]:
        evidence = Evidence(record, scene, View.whole(scene.size))
        sheet = prompts.fact_sheet(evidence)
        # No folder is part of a request's identity, so that a run still resumes after its data has moved.
        identity = record.dataset, record.id, [os.path.basename(media.path or "") for media in record.media]
        pictures = cache(lambda: _pictures(scene))
        said = {_wording(Draft(caption)) for caption in record.captions}

        def fault(item: _Item, number: int) -> str | None:
            if not sheet:
                return "no facts: the record has no labels, objects, maps or captions"
            prompt = prompts.writer_prompt(evidence, sheet, item.kind, number)
            reply = ask(
                self.writer, (self.writer.model, identity, number, self.max_tokens, prompt), prompt, list
            )
            item.reply, item.draft = reply.text, prompts.read_draft(reply.text, item.kind)
            if reply.truncated:
                return f"form: the reply was cut at {self.max_tokens} tokens"
            if item.draft is None:
                return f"form: the reply is not one {item.kind} in the form asked for"
            if _wording(item.draft) in said:
                return "repeat: the record has this text already"
            said.add(_wording(item.draft))
            if (objection := rules.objection(item.draft, evidence)) or self.checker is None:
                return objection
            prompt = prompts.checker_prompt(item.draft, [panel.name for panel in scene.panels])
            reply = ask(self.checker, (self.checker.model, identity, prompt), prompt, pictures)
            verdict = prompts.read_verdict(reply.text)
            return (
                None if verdict else f"checker: {'no verdict in ' if verdict is None else ''}{reply.text!r}"
            )

        wanted: dict[Kind, int] = {"caption": self.captions, "question": self.questions}
        for kind, count in wanted.items():
            for number in range(count):
                item = _Item(kind)
                try:
                    item.reason = fault(item, number)
                except RequestFailed as error:
                    item.reason = f"{UNFINISHED}: {error}"
                yield item

    def _keep(self, results: Iterator[_Written], rejects: TextIO) -> Iterator[Record]:
        said: set[int] = set()
        for record, where, is_temporal, items in results:
            kept = []
            for item in items:
                if item.draft and not item.reason and hash(_wording(item.draft)) in said:
                    item.reason = "repeat: an earlier record has this text"
                self.counts[item.reason.partition(":")[0] if item.reason else "kept"] += 1
                if item.reason:
                    row = {"version": REJECTS_VERSION, "where": where, "id": record.id, "kind": item.kind}
                    row |= {"reason": item.reason, "reply": item.reply, "written_by": self.writer.model}
                    rejects.write(json.dumps(row, ensure_ascii=False) + "\n")
                    if item.reason.startswith(UNFINISHED) and self.counts[UNFINISHED] == 1:
                        log.warning("%s: %s", where, item.reason)
                elif item.draft:
                    said.add(hash(_wording(item.draft)))
                    kept.append(item.draft)
            if kept:
                yield _as_record(record, kept, is_temporal, self.writer.model)


def _as_record(record: Record, drafts: list[Draft], is_temporal: bool, model: str) -> Record:
    """The text alone, so that training on it beside the source asks no derived question twice."""

    def turns(draft: Draft) -> tuple[Turn, Turn]:
        question, task = (
            (draft.question, "reason") if draft.question else (CAPTION_PROMPTS["caption"][0], "caption")
        )
        return Turn(role="user", content=question), Turn(role="assistant", content=draft.text, task=task)

    # The `captions` of several dates answer "What changed?", and these need not.
    return Record(
        id=record.id,
        dataset=record.dataset,
        media=record.media,
        captions=tuple(draft.text for draft in drafts if not (draft.question or is_temporal)),
        conversations=tuple(turns(draft) for draft in drafts if draft.question or is_temporal),
        written_by=model,
    )


def _wording(draft: Draft) -> tuple[str, ...]:
    return tuple(rules.tokens(f"{draft.question} {draft.text}"))


def _pictures(scene: Scene) -> list[str]:
    images = [Image.fromarray(pixels) for pixels in scene.read()]
    for image in images:
        image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    return [data_uri(image) for image in images]
