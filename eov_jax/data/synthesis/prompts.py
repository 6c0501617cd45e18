"""What the writer and the checker are told, and how their replies are read."""

import re
from dataclasses import dataclass
from typing import Literal

from eov_jax.config import Modality
from eov_jax.data.tasks.captions import changes, details, summary
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.tasks.words import listed, plural, words

Kind = Literal["caption", "question"]

_IMAGERY = {
    "natural": "a photograph",
    "optical": "an overhead optical image",
    "sar": "an overhead radar (SAR) image",
    "infrared": "a thermal infrared image",
    "multispectral": "a multispectral satellite image",
    "temporal": "overhead images of one place at several dates",
    "video": "an overhead video",
    "fusion": "overhead images of one place from several sensors",
}
_AIMS: dict[Kind, tuple[str, ...]] = {
    "caption": (
        "Write a caption of one sentence.",
        "Write a caption of two or three sentences that says where things are.",
    ),
    "question": (
        "Write one question about what the place is used for, and its answer with a short reason.",
        "Write one question about how things are laid out, and its answer with a short reason.",
        "Write one question about a risk, a route or access there, and its answer with a short reason.",
    ),
}
_FORMS: dict[Kind, str] = {
    "caption": "Reply with the caption alone.",
    "question": 'Reply with a line that starts "Question:", then a line that starts "Answer:".',
}
_LEADS = re.compile(r"(?:^|\s)[*#]*(question|answer|q|a)\**:\**", re.IGNORECASE)


@dataclass(frozen=True)
class Draft:
    text: str  # a caption, or an answer
    question: str = ""


def fact_sheet(evidence: Evidence) -> list[str]:
    """What is known of a scene, a sentence an entry. Empty if nothing is."""
    absent = [*map(plural, evidence.absent), *map(words, evidence.cover.absent if evidence.cover else ())]
    sheet = [summary(evidence), *details(evidence), changes(evidence), *evidence.record.captions]
    if not any(sheet):
        return []
    return [*filter(None, sheet), *([f"Absent: {listed(absent)}."] if absent else [])]


def writer_prompt(modality: Modality, sheet: list[str], kind: Kind, number: int) -> str:
    aims = _AIMS[kind]
    return "\n".join(
        [
            f"These facts are true of {_IMAGERY[modality]}:",
            *(f"- {fact}" for fact in sheet),
            aims[number % len(aims)],
            "Write as one who sees it. Keep every count, class and position, and add no object or colour.",
            _FORMS[kind],
        ]
    )


def checker_prompt(draft: Draft, panel_names: list[str]) -> str:
    pictures = [f"The pictures, in order: {'; '.join(panel_names)}."] if all(panel_names) else []
    if draft.question:
        claim = [f"Question: {draft.question}", f"Answer: {draft.text}", "Is this answer true of the image?"]
    else:
        claim = [f"Caption: {draft.text}", "Is this caption true of the image?"]
    return "\n".join([*pictures, *claim, "Answer yes or no."])


def read_draft(reply: str, kind: Kind) -> Draft | None:
    """None if the reply is not in the form asked for."""
    reply = " ".join(reply.split())
    if kind == "caption":
        text = re.sub(r"^\**caption\**:\**", "", reply, flags=re.IGNORECASE).strip(' "')
        return Draft(text) if text else None
    pieces = [piece.strip() for piece in _LEADS.split(reply)[1:]]
    if [lead[0].lower() for lead in pieces[0::2]] != ["q", "a"] or not all(pieces):
        return None
    return Draft(pieces[3], question=pieces[1])


def read_verdict(reply: str) -> bool | None:
    """None unless the reply opens with yes or no."""
    found = re.match(r"\W*(?:answer\W+)?(yes|no)\b", reply, re.IGNORECASE)
    return found[1].lower() == "yes" if found else None
