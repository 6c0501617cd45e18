"""One record's texts: a language model writes each, rules filter it, and a vision model checks it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from PIL import Image

from eov_jax.data.endpoint import Reply, RequestFailed, RequestRefused
from eov_jax.data.records import Record, Turn
from eov_jax.data.synthesis import prompts, rules
from eov_jax.data.synthesis.prompts import Draft, Kind
from eov_jax.data.tasks.captions import CAPTION_PROMPTS
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.views import View
from eov_jax.draw import data_uri
from eov_jax.sensors.scene import open_scene

PICTURE_SIDE = 1024  # at most, of what the checker is sent
UNFINISHED = "unfinished"  # the rule of an item that got no reply; the next run asks again


@dataclass(frozen=True)
class Request:
    subject: tuple[object, ...]  # with the prompt, what tells it from every other request
    prompt: str
    pictures: Callable[[], list[str]] | None = None  # for the checker; made only if the request is sent


@dataclass
class Item:
    kind: Kind
    reply: str = ""
    draft: Draft | None = None
    reason: str | None = None  # "rule: cause", if it is not kept


class Author:
    def __init__(self, record: Record, ask: Callable[[Request], Reply], check: bool) -> None:
        self.record, self.items = record, list[Item]()
        self._ask, self._check, self._scene = ask, check, open_scene(record.media)
        self._evidence = Evidence(record, self._scene, View.whole(self._scene.size))
        self._sheet = prompts.fact_sheet(self._evidence)
        self._said = {rules.wording(Draft(caption)) for caption in record.captions}
        # No folder is part of it, so that a run still resumes after its data has moved.
        self._subject = record.dataset, record.id, [os.path.basename(one.path or "") for one in record.media]

    def write(self, kind: Kind, number: int) -> None:
        self.items.append(item := Item(kind))
        try:
            item.reason = self._fault(item, number)
        except RequestFailed as error:
            item.reason = f"{'refused' if isinstance(error, RequestRefused) else UNFINISHED}: {error}"

    def as_record(self, model: str) -> Record:
        """The kept text alone, so that training on it beside the source asks no derived question twice."""
        captions, conversations = [], []
        for draft in (item.draft for item in self.items if item.draft and not item.reason):
            # The `captions` of several dates answer "What changed?", and these need not.
            if draft.question or self._scene.modality == "temporal":
                question = Turn(role="user", content=draft.question or CAPTION_PROMPTS["caption"][0])
                task = "reason" if draft.question else "caption"
                conversations.append((question, Turn(role="assistant", content=draft.text, task=task)))
            else:
                captions.append(draft.text)
        return Record(
            id=self.record.id,
            dataset=self.record.dataset,
            media=self.record.media,
            captions=tuple(captions),
            conversations=tuple(conversations),
            written_by=model,
        )

    def _fault(self, item: Item, number: int) -> str | None:
        if not self._sheet:
            return "no facts: the record has no labels, objects, maps or captions"
        prompt = prompts.writer_prompt(self._scene.modality, self._sheet, item.kind, number)
        reply = self._ask(Request((*self._subject, number), prompt))
        item.reply, item.draft = reply.text, prompts.read_draft(reply.text, item.kind)
        if reply.truncated:
            return "form: the reply was cut at the limit of tokens"
        if item.draft is None:
            return f"form: the reply is not one {item.kind} in the form asked for"
        if rules.wording(item.draft) in self._said:
            return "repeat: the record has this text already"
        self._said.add(rules.wording(item.draft))
        if (objection := rules.objection(item.draft, self._evidence)) or not self._check:
            return objection
        prompt = prompts.checker_prompt(item.draft, [panel.name for panel in self._scene.panels])
        opinion = self._ask(Request(self._subject, prompt, lambda: self._pictures)).text
        if (verdict := prompts.read_verdict(opinion)) is None:
            return f"checker: no verdict in {opinion!r}"
        return None if verdict else f"checker: {opinion!r}"

    @cached_property
    def _pictures(self) -> list[str]:
        images = [Image.fromarray(pixels) for pixels in self._scene.read()]
        for image in images:
            image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        return [data_uri(image) for image in images]
