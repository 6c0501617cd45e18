"""Conversations to tokens and positions, pictures to patches, and generated tokens back to answers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from eov_jax.config import ModelConfig
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Message, Panel, Part, Picture
from eov_jax.prompt.patches import Patches, patchify
from eov_jax.prompt.resize import fit_picture, resize
from eov_jax.prompt.strips import strip_length
from eov_jax.prompt.templates import TEMPLATES
from eov_jax.slis.codec import Piece, encode_shapes, parse
from eov_jax.slis.shapes import Shape, Size
from eov_jax.slis.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxtyping import Bool, Int, UInt8


@dataclass(frozen=True)
class Encoded:
    ids: "Int[np.ndarray, ' tokens']"
    supervised: "Bool[np.ndarray, ' tokens']"  # the answers, each with its end marker
    positions: "Int[np.ndarray, 'tokens 3']"  # time, height, width; the next token takes the last's, plus one
    visual: "Bool[np.ndarray, ' tokens']"  # filled, in order, by the tokens of `pictures`
    pictures: tuple[Picture, ...]
    prefix: int  # tokens up to the end of the last picture before any answer; other questions can share them


class Prompter:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.template = TEMPLATES[config.family]
        self.vocabulary = Vocabulary(**config.slis.model_dump()) if config.slis else None
        ids = {marker: tokenizer.token_to_id(marker) for marker in self.template.markers}
        self.markers = {marker: token for marker, token in ids.items() if token is not None}
        if missing := [marker for marker in ids if marker not in self.markers]:
            raise EovError(f"the tokenizer lacks the {config.family} chat markers {', '.join(missing)}")
        self.end_id = self.markers[self.template.turn_end]
        self.padding_id = self.markers[self.template.padding]
        # The same model with no added tokens: whatever a user types stays text.
        self._words = Tokenizer(tokenizer.model)
        self._words.normalizer, self._words.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._word_ids = lru_cache(maxsize=2**14)(self._encode_words)

    @property
    def strip_length(self) -> int:
        return strip_length(self.config)

    def patch_count(self, picture: Picture) -> int:
        return picture.size[0] * picture.size[1] // self.config.encoder.patch**2

    def pictures(self, panels: Sequence[Panel]) -> list[Picture]:
        """Each still by itself, and a video's frames in groups that share their patches."""
        pictures: list[Picture] = []
        start = 0
        while start < len(panels):
            stop = start + 1
            while stop < len(panels) and _is_next_frame(panels[stop - 1], panels[stop]):
                stop += 1
            first = panels[start]
            heading = f"{first.name}:" if first.name else ""
            if first.seconds is None:
                pictures.append(Picture((start,), self._fit(first.size), heading))
            else:
                pictures += self._video(panels, range(start, stop), heading)
            start = stop
        return pictures

    def patches(self, picture: Picture, pixels: Sequence["UInt8[np.ndarray, 'height width 3']"]) -> Patches:
        """`pixels` has an array for each of the scene's panels."""
        encoder, settings = self.config.encoder, self.config.pixels
        frames = [
            resize(pixels[panel], picture.size, settings.resample, settings.staging_edge)
            for panel in picture.panels
        ]
        frames += frames[-1:] * (encoder.frames - len(frames))
        return patchify(frames, encoder.patch, encoder.merge)

    def encode(self, messages: Sequence[Message], size: Size | None = None) -> Encoded:
        """Shapes refer to an image of `size`. The result is open for an answer, unless it ends in one."""
        ids: list[int] = []
        answers: list[slice] = []
        spans: list[tuple[int, Picture]] = []
        prefix = 0
        for is_answer, pieces in self._stretches(messages, size):
            start = len(ids)
            for is_text, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
                if is_text:
                    ids += self._word_ids("".join(map(str, group)))
                    continue
                for piece in group:
                    if isinstance(piece, Picture):
                        spans.append((len(ids) + len(self.template.picture_start), piece))
                        ids += self._picture_ids(piece)
                        prefix = prefix if answers else len(ids)
                    else:
                        ids.append(int(piece))
            if is_answer:
                answers.append(slice(start, len(ids)))
        supervised = np.zeros(len(ids), bool)
        for answer in answers:
            supervised[answer] = True
        positions, visual = self._positions(len(ids), spans)
        pictures = tuple(picture for _, picture in spans)
        return Encoded(np.array(ids, np.int32), supervised, positions, visual, pictures, prefix)

    def decode(
        self, ids: Sequence[int], size: Size | None = None, confidences: Sequence[float] | None = None
    ) -> tuple[str, list[Shape]]:
        """An answer's text, with spatial tokens spelled out, and its whole shapes in an image of `size`."""
        vocabulary = self.vocabulary
        if vocabulary is None:
            return self.tokenizer.decode(list(ids)).strip(), []
        pieces: list[Piece] = []
        piece_confidences: list[float] = []
        spatial = vocabulary.ids
        scored = zip(map(int, ids), [1.0] * len(ids) if confidences is None else confidences, strict=True)
        for is_spatial, group in groupby(scored, key=lambda pair: pair[0] in spatial):
            tokens, scores = zip(*group, strict=True)
            pieces += tokens if is_spatial else [self.tokenizer.decode(list(tokens))]
            piece_confidences += map(float, scores) if is_spatial else [1.0]
        shapes = parse(pieces, vocabulary, size, piece_confidences).shapes if size else []
        return "".join(map(vocabulary.spell, pieces)).strip(), shapes

    def _stretches(
        self, messages: Sequence[Message], size: Size | None
    ) -> Iterator[tuple[bool, list[Piece | Picture]]]:
        """Prompts and answers in turn. They are tokenized apart, as they are when the model answers."""
        template = self.template
        prompt: list[Piece | Picture] = [*self._ids(template.chat_start)]
        for message in messages:
            prompt += [*self._ids(template.turn_start), template.headers[message.role]]
            content = self._content(message.parts, size)
            lead = "" if content and isinstance(content[0], Picture) else template.text_lead
            if message.role == "assistant":
                yield False, prompt
                yield True, [lead, *content, self.end_id]
                prompt = ["\n"]
            else:
                prompt += [lead, *content, self.end_id, "\n"]
        if messages[-1].role != "assistant":
            yield False, [*prompt, *self._ids(template.turn_start), template.headers["assistant"]]

    def _content(self, parts: Sequence[Part], size: Size | None) -> list[Piece | Picture]:
        content: list[Piece | Picture] = []
        for is_shape, group in groupby(parts, key=lambda part: isinstance(part, Shape)):
            members = list(group)
            if is_shape:
                if self.vocabulary is None:
                    raise EovError("this model has no spatial tokens, so it cannot be given a region")
                if size is None:
                    raise EovError("a region needs an image to lie in")
                shapes = [part for part in members if isinstance(part, Shape)]
                content += encode_shapes(shapes, self.vocabulary, size)
            for part in members:
                if isinstance(part, Picture):
                    content += [part.heading, part] if part.heading else [part]
                elif isinstance(part, str):
                    content.append(part)
        return content

    def _positions(
        self, length: int, spans: Sequence[tuple[int, Picture]]
    ) -> tuple["Int[np.ndarray, 'tokens 3']", "Bool[np.ndarray, ' tokens']"]:
        """M-RoPE: a picture at p has (p, p + row, p + column), and text resumes at p + its longer side."""
        positions = np.arange(length, dtype=np.int32).repeat(3).reshape(length, 3)
        visual = np.zeros(length, bool)
        for start, picture in spans:
            columns, rows = self._token_grid(picture)
            stop = start + rows * columns
            visual[start:stop] = True
            if self.config.decoder.mrope_sections:
                positions[start:stop] = positions[start, 0] + _grid_offsets(rows, columns)
                positions[stop:] -= rows * columns - max(rows, columns)
        return positions, visual

    def _picture_ids(self, picture: Picture) -> list[int]:
        template = self.template
        filler = self.markers[template.video if picture.is_video else template.image]
        body = [filler] * math.prod(self._token_grid(picture))
        return [*self._ids(template.picture_start), *body, *self._ids(template.picture_end)]

    def _token_grid(self, picture: Picture) -> Size:
        unit = self.config.encoder.patch * self.config.encoder.merge
        return picture.size[0] // unit, picture.size[1] // unit

    def _video(self, panels: Sequence[Panel], frames: range, heading: str) -> Iterator[Picture]:
        step = self.config.encoder.frames
        size = self._fit(panels[frames.start].size, math.ceil(len(frames) / step) * step)
        for start in frames[::step]:
            group = tuple(range(start, min(start + step, frames.stop)))
            seconds = ((panels[group[0]].seconds or 0) + (panels[group[-1]].seconds or 0)) / 2
            yield Picture(group, size, f"{heading}<{seconds:.1f} seconds>", is_video=True)
            heading = ""

    def _fit(self, size: Size, video_frames: int = 0) -> Size:
        encoder = self.config.encoder
        try:
            return fit_picture(size, encoder.patch * encoder.merge, vars(self.config.pixels), video_frames)
        except ValueError as error:
            raise EovError(str(error)) from None

    def _ids(self, markers: Sequence[str]) -> list[int]:
        return [self.markers[marker] for marker in markers]

    def _encode_words(self, text: str) -> list[int]:
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise EovError(f"the text {text[:60]!a} is not valid Unicode")
        return self._words.encode(text, add_special_tokens=False).ids


def _is_next_frame(panel: Panel, following: Panel) -> bool:
    if panel.seconds is None or following.seconds is None:
        return False
    return following.seconds > panel.seconds and following.size == panel.size


@lru_cache(maxsize=256)
def _grid_offsets(rows: int, columns: int) -> "Int[np.ndarray, 'tokens 3']":
    return np.indices((1, rows, columns)).reshape(3, -1).T
