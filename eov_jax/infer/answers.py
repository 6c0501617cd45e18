"""What a model is asked, and what it answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from eov_jax.prompt.messages import Message, Panel
from eov_jax.slis.shapes import Shape, Size

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import UInt8

MAX_TOKENS = 512  # the default length of an answer: about six masks, or eighty boxes
_SPATIAL = re.compile(r"<\|(?:loc\d+|o(?:n|ff)\d+|/?label|box|rotated_box|point|mask|/shape)\|>")
_ONLY_OBJECTS = re.compile(rf"(?:<\|label\|>[^<]*+|{_SPATIAL.pattern}|\s)*")


@dataclass(frozen=True)
class Inquiry:
    """One view and its questions. The pictures go at the start of each conversation's first user turn."""

    panels: Sequence[Panel]
    pixels: Sequence["UInt8[np.ndarray, 'height width 3']"]  # an array for each panel
    size: Size  # of the image that shapes, asked about or answered, refer to
    conversations: Sequence[Sequence[Message]]  # each ends in a user's turn
    name: str = ""  # what an error calls it


@dataclass(frozen=True)
class Answer:
    text: str  # with the spatial tokens spelled out
    objects: list[Shape] = field(default_factory=list)
    truncated: bool = False  # it reached its limit of tokens; the objects that were whole by then are kept
    looped: bool = False  # it repeats itself
    tokens: tuple[int, ...] = field(default=(), repr=False)  # as generated, the end marker included
    prompt_tokens: int = field(default=0, repr=False)

    @property
    def words(self) -> str:
        """The text without its spatial tokens; empty if it is a bare list of objects."""
        return "" if self.objects and _ONLY_OBJECTS.fullmatch(self.text) else _SPATIAL.sub("", self.text)

    def to_json(self) -> dict[str, Any]:
        objects = [shape.to_json() for shape in self.objects]
        return {"text": self.text, "objects": objects, "truncated": self.truncated, "looped": self.looped}
