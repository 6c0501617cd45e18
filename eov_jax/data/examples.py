"""An example: one view of a record, and the conversations that are true of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from eov_jax.data.views import View
from eov_jax.prompt.messages import Message


@dataclass(frozen=True)
class Conversation:
    """Turns without their pictures. Shapes are in pixels of the view, and the last turn is an answer."""

    task: str
    messages: tuple[Message, ...]
    references: Sequence[str] = ()  # every right answer, where there are several
    group: str | None = None  # the benchmark's own question type


@dataclass(frozen=True)
class Example:
    view: View
    conversations: tuple[Conversation, ...]
