"""Strips: rows of patches of one length, each holding whole pictures.

Attention is quadratic in a strip's length, so many short strips cost less than one long one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eov_jax.config import EncoderConfig, ModelConfig
from eov_jax.prompt.patches import Patches

if TYPE_CHECKING:
    from jaxtyping import Int, UInt8


class Strips(NamedTuple):
    pixels: "UInt8[Any, '*strips patches values']"
    places: "Int[Any, '*strips patches 4']"
    segments: "Int[Any, '*strips patches']"  # one number for each picture; 0 is padding


def strip_length(config: ModelConfig) -> int:
    """The patches of the largest picture."""
    encoder = config.encoder
    return max(config.pixels.max_area // (encoder.patch * encoder.merge) ** 2, 1) * encoder.merge**2


def place(counts: Sequence[int], used: list[int], length: int) -> list[int]:
    """First fit: each picture's offset in the strips laid end to end. `used` grows to match."""
    offsets = []
    for count in counts:
        strip = next((index for index, taken in enumerate(used) if taken + count <= length), len(used))
        if strip == len(used):
            used.append(0)
        offsets.append(strip * length + used[strip])
        used[strip] += count
    return offsets


def fill_strips(
    pictures: Sequence[Patches], offsets: Sequence[int], count: int, length: int, encoder: EncoderConfig
) -> Strips:
    pixels = np.zeros((count * length, 3 * encoder.frames * encoder.patch**2), np.uint8)
    places = np.zeros((count * length, 4), np.int32)
    segments = np.zeros(count * length, np.int32)
    for segment, (picture, offset) in enumerate(zip(pictures, offsets, strict=True), start=1):
        span = slice(offset, offset + len(picture.pixels))
        pixels[span], places[span], segments[span] = picture.pixels, picture.places, segment
    return Strips(*(array.reshape(count, length, *array.shape[1:]) for array in (pixels, places, segments)))
