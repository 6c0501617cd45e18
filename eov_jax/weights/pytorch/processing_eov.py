"""Pictures and spatial tokens for PyTorch, by the code that training used. It needs only NumPy and Pillow."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from transformers import BatchFeature, ProcessorMixin
from transformers.image_utils import load_image
from transformers.video_utils import make_batched_videos

from eov_jax.prompt.patches import patchify
from eov_jax.prompt.resize import fit_picture, resize
from eov_jax.slis.codec import encode_shapes, parse
from eov_jax.slis.shapes import Shape, Size
from eov_jax.slis.vocabulary import Vocabulary


class EovProcessor(ProcessorMixin):
    def __init__(self, tokenizer: Any, eov: dict[str, Any], chat_template: str | None = None) -> None:
        self.eov = eov
        super().__init__(tokenizer, chat_template=chat_template)

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] = (),
        videos: Any = None,
        audio: None = None,
        seconds: Sequence[Sequence[float]] = (),
        return_tensors: str | None = "pt",
        **tokenizer_options: Any,
    ) -> BatchFeature:
        """A video is a list of frames, and `seconds` has a list of their times for each video."""
        texts = [text] if isinstance(text, str) else list(text)
        stills = [_rgb(image) for image in _flat(images)]
        clips = [[_rgb(frame) for frame in video] for video in make_batched_videos(videos)] if videos else []
        if [len(clip) for clip in clips] != [len(times) for times in seconds]:
            raise ValueError("`seconds` must give the time of each frame of each video")
        if self.eov["family"] == "qwen3_vl":
            texts, data = self._qwen_inputs(texts, stills, clips, seconds)
        elif clips:
            raise ValueError("the Idefics3 family takes a video's frames as images")
        else:
            texts, data = self._idefics_inputs(texts, stills)
        usual = {"add_special_tokens": False, "padding": len(texts) > 1}
        tokens = self.tokenizer(texts, **usual | tokenizer_options)
        if self.eov["family"] == "qwen3_vl":
            image, video = self.tokenizer.convert_tokens_to_ids([self.eov["image"], self.eov["video"]])
            kinds = {image: 1, video: 2}
            data["mm_token_type_ids"] = [
                [kinds.get(token, 0) for token in row] for row in tokens["input_ids"]
            ]
        return BatchFeature({**tokens, **data}, tensor_type=return_tensors)

    def parse_shapes(self, text: str, size: Size) -> list[Shape]:
        """The boxes, points and masks in a decoded answer, in pixels of an image of `size`, width first."""
        return parse(text, self._vocabulary(), size).shapes if self.eov["slis"] else []

    def spell_shapes(self, shapes: Sequence[Shape], size: Size) -> str:
        """The reverse, for a region in a question or an answer to train on."""
        vocabulary = self._vocabulary()
        return "".join(map(vocabulary.spell, encode_shapes(shapes, vocabulary, size)))

    Shape = Shape  # to make shapes with, since the folder is not on the import path

    def _vocabulary(self) -> Vocabulary:
        if not self.eov["slis"]:
            raise ValueError("this model has no spatial tokens")
        return Vocabulary(**self.eov["slis"])

    def _idefics_inputs(self, texts: list[str], stills: list[np.ndarray]) -> tuple[list[str], dict[str, Any]]:
        marker, side = self.eov["image"], math.isqrt(self.eov["pixels"]["max_area"])
        counts = [text.count(marker) for text in texts]
        texts = _expand(texts, marker, [self._placeholders("image", (side, side))] * len(stills))
        pixels = np.zeros(
            (len(texts), max(counts), 3, side, side), np.float32
        )  # the model skips all-zero ones
        slots = [(row, index) for row, count in enumerate(counts) for index in range(count)]
        for slot, still in zip(slots, stills, strict=True):
            pixels[slot] = self._prepare(still, (side, side)).transpose(2, 0, 1)
        return texts, {"pixel_values": pixels} if stills else {}

    def _qwen_inputs(
        self,
        texts: list[str],
        stills: list[np.ndarray],
        clips: list[list[np.ndarray]],
        seconds: Sequence[Sequence[float]],
    ) -> tuple[list[str], dict[str, Any]]:
        patch, merge, step = (self.eov[key] for key in ("patch", "merge", "frames"))
        data: dict[str, Any] = {}
        for kind, key, media in (
            ("image", "pixel_values", [[still] for still in stills]),
            ("video", "pixel_values_videos", clips),
        ):
            patches, grids, spans = [], [], []
            for index, frames in enumerate(media):
                starts = range(0, len(frames), step)
                size = self._fit(frames[0], len(starts) * step if kind == "video" else 0)
                spans.append("")
                for start in starts:
                    group = [self._prepare(frame, size) for frame in frames[start : start + step]]
                    patches.append(patchify(group + group[-1:] * (step - len(group)), patch, merge).pixels)
                    if kind == "video":
                        times = seconds[index][start : start + step]
                        spans[-1] += f"<{(times[0] + times[-1]) / 2:.1f} seconds>"
                    spans[-1] += self._placeholders(kind, size)
                grids.append((len(starts), size[1] // patch, size[0] // patch))
            texts = _expand(
                texts, self.eov["picture_start"] + self.eov[kind] + self.eov["picture_end"], spans
            )
            if media:
                data |= {key: np.concatenate(patches), f"{kind}_grid_thw": np.array(grids)}
        return texts, data

    def _placeholders(self, kind: str, size: Size) -> str:
        count = size[0] * size[1] // (self.eov["patch"] * self.eov["merge"]) ** 2
        return self.eov["picture_start"] + self.eov[kind] * count + self.eov["picture_end"]

    def _fit(self, picture: np.ndarray, video_frames: int) -> Size:
        size = picture.shape[1], picture.shape[0]
        return fit_picture(size, self.eov["patch"] * self.eov["merge"], self.eov["pixels"], video_frames)

    def _prepare(self, picture: np.ndarray, size: Size) -> np.ndarray:
        pixels = self.eov["pixels"]
        resized = resize(picture, size, pixels["resample"], pixels["staging_edge"])
        return (resized.astype(np.float32) / 255 - np.float32(pixels["mean"])) / np.float32(pixels["std"])


def _flat(images: Any) -> Iterator[Any]:
    if isinstance(images, list | tuple):
        for item in images:
            yield from _flat(item)
    elif images is not None:
        yield images


def _rgb(image: Any) -> np.ndarray:
    """Upright, and black where it is transparent."""
    if isinstance(image, str | os.PathLike):
        image = Image.open(image) if os.path.isfile(image) else load_image(os.fspath(image))
    elif not isinstance(image, Image.Image):
        image = Image.fromarray(np.asarray(image))
    if image.mode.startswith(("I", "F")):
        raise ValueError("this processor takes 8-bit pictures: `eov preview` shows how others are rendered")
    pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
    return pixels[..., :3] * (pixels[..., 3:] > 0)


def _expand(texts: list[str], marker: str, spans: list[str]) -> list[str]:
    if (count := sum(text.count(marker) for text in texts)) != len(spans):
        raise ValueError(f"the text has {count} of {marker}, but {len(spans)} were given to fill them")
    remaining = iter(spans)
    return [re.sub(re.escape(marker), lambda _: next(remaining), text) for text in texts]
