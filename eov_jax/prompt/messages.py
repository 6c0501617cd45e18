"""What a conversation is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from eov_jax.slis.shapes import Shape, Size


@dataclass(frozen=True)
class Panel:
    """One RGB picture of a scene, described without its pixels."""

    size: Size
    name: str = ""  # told to the model just before the picture; empty when the scene has only one
    seconds: float | None = None  # a video frame's time; a video's frames are consecutive panels


@dataclass(frozen=True)
class Picture:
    """Panels as the encoder takes them: a still, or the video frames that share their patches."""

    panels: tuple[int, ...]  # indices among the scene's panels
    size: Size  # after resizing
    heading: str = ""
    is_video: bool = False


Part = str | Shape | Picture


@dataclass(frozen=True)
class Message:
    """One turn. Strings stay text whatever they spell; shapes become spatial tokens, in the order given."""

    role: Literal["system", "user", "assistant"]
    parts: tuple[Part, ...]


def with_pictures(messages: Sequence[Message], pictures: Sequence[Picture]) -> list[Message]:
    """Puts the pictures at the start of the first user turn."""
    first = next(index for index, message in enumerate(messages) if message.role == "user")
    shown = Message("user", (*pictures, *messages[first].parts))
    return [*messages[:first], shown, *messages[first + 1 :]]
