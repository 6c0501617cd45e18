"""A request's messages as the model's turns. Only bytes that the request carries are ever opened."""

import base64
import math
import re
from collections.abc import Iterator, Sequence

from eov_jax.data.tasks.regions import parse_question
from eov_jax.errors import EovError
from eov_jax.infer.model import Model
from eov_jax.infer.service import Turn
from eov_jax.sensors.media import Limits, as_media
from eov_jax.sensors.scene import Scene, open_scene
from eov_jax.serve.schema import ChatMessage, FilePart, Refusal, TextPart, Upload
from eov_jax.slis.codec import parse
from eov_jax.slis.shapes import Shape, Size

MOST_FILES = 32
MOST_PIXELS = 128_000_000  # of all the panels of a request; a Sentinel-2 tile has 121 million
LIMITS = Limits(pixels=MOST_PIXELS, picture_pixels=MOST_PIXELS, bands=256, frames=36_000)
CHARACTERS_PER_TOKEN = 16  # at most: longer text cannot fit the prompt, and is refused untokenized

_NOT_DESCRIPTIVE = {"url", "filename", "detail"}
_SPATIAL_STRETCH = re.compile(r"((?:<\|label\|>[^<]*|<\|[/\w]{1,16}\|>)+)")


def uploads_of(message: ChatMessage) -> list[Upload]:
    return [part.upload for part in message.content if isinstance(part, FilePart)]


def open_scenes(model: Model, groups: Sequence[Sequence[Upload]]) -> list[Scene]:
    """A scene for each group of files. Headers alone are read, so a refusal is quick."""
    if sum(map(len, groups)) > MOST_FILES:
        raise Refusal(413, f"a request holds at most {MOST_FILES} files")
    scenes = []
    for uploads in groups:
        media = [
            as_media(_content(upload), path=upload.filename, **upload.model_dump(exclude=_NOT_DESCRIPTIVE))[0]
            for upload in uploads
        ]
        scenes.append(open_scene(media, model.config.sensors, LIMITS))
    pixels = sum(math.prod(panel.size) for scene in scenes for panel in scene.panels)
    if pixels > MOST_PIXELS:
        raise Refusal(413, f"the request's pictures have {pixels:,} pixels, and the limit is {MOST_PIXELS:,}")
    return scenes


def as_turns(model: Model, messages: Sequence[ChatMessage]) -> list[Turn]:
    """The files of a message form one scene, which goes before its text, as in training."""
    texts = ["\n".join(part.text for part in one.content if isinstance(part, TextPart)) for one in messages]
    if sum(map(len, texts)) > (most := CHARACTERS_PER_TOKEN * model.engine.capacity.limit):
        raise Refusal(413, f"the messages hold more than the limit of {most:,} characters")
    if messages[-1].role != "user" or not texts[-1].strip():
        raise EovError("the last message must be a user's, with a question in it")
    if any(uploads_of(message) for message in messages if message.role != "user"):
        raise EovError("only a user's message may hold files")
    scenes = open_scenes(model, [uploads_of(message) for message in messages])
    last = max((index for index, scene in enumerate(scenes) if scene.panels), default=0)
    size = scenes[last].size if scenes[last].panels else None

    turns, shown = [], size
    for message, text, scene in zip(messages, texts, scenes, strict=True):
        shown = scene.size if scene.panels else shown
        if message.role == "assistant":
            turns.append(Turn("assistant", list(_earlier_answer(model, text, size))))
        elif message.role == "user":
            parts = [_rescaled(part, shown, size) for part in parse_question(text, shown)]
            turns.append(Turn("user", [scene, *parts]))
        else:
            turns.append(Turn("system", [text]))
    return turns


def _content(upload: Upload) -> bytes:
    head, _, data = upload.url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise EovError("a file must be given as data:TYPE;base64,BYTES: this server opens no path or address")
    try:
        return base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise EovError(f"{upload.filename or 'a file'} is not valid base64") from None


def _earlier_answer(model: Model, text: str, size: Size | None) -> Iterator[str | Shape]:
    """Its spelled shapes become spatial tokens again."""
    vocabulary = model.prompter.vocabulary
    for index, piece in enumerate(_SPATIAL_STRETCH.split(text)):
        shapes = parse(piece, vocabulary, size).shapes if index % 2 and vocabulary and size else []
        yield from shapes or filter(None, [piece])


def _rescaled(part: object, shown: Size | None, size: Size | None) -> str | Shape:
    """The engine takes every shape in pixels of the last image, though a region may lie in an earlier one."""
    if not isinstance(part, Shape):
        return str(part)
    if not (shown and size) or shown == size:
        return part
    scaled = (value * size[axis % 2] / shown[axis % 2] for axis, value in enumerate(part.coordinates))
    return Shape(part.label, part.kind, tuple(scaled))
