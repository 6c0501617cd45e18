"""A record's own text as conversations. It is true only of the whole image, as it was taken."""

from collections.abc import Sequence

from eov_jax.data.examples import Conversation
from eov_jax.data.facts import given_kind, shape_of
from eov_jax.data.records import Object, Turn
from eov_jax.prompt.messages import Message, Part
from eov_jax.slis.shapes import Size


def as_messages(turns: Sequence[Turn], size: Size) -> tuple[Message, ...]:
    """Turns as messages. An object in the text becomes its most exact shape."""

    def as_part(part: str | Object) -> Part:
        if isinstance(part, str):
            return part
        kind = given_kind(part)
        return (kind and shape_of(part, kind, size)) or part.label

    return tuple(
        Message(
            turn.role, (turn.content,) if isinstance(turn.content, str) else tuple(map(as_part, turn.content))
        )
        for turn in turns
    )


def as_conversation(turns: Sequence[Turn], size: Size) -> Conversation:
    """It belongs to the task of its last answer."""
    return Conversation(turns[-1].task or "vqa", as_messages(turns, size), group=turns[-1].group)
