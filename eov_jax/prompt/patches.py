"""Pictures cut into patches. NumPy only, since exports ship it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Int, UInt8


class Patches(NamedTuple):
    """One picture's patches, block by block, so that merging is a reshape of consecutive ones."""

    pixels: "UInt8[np.ndarray, 'patches values']"  # values run channel, frame, y, x
    places: "Int[np.ndarray, 'patches 4']"  # row, column, and the picture's rows and columns


def patchify(frames: Sequence["UInt8[np.ndarray, 'height width 3']"], patch: int, merge: int) -> Patches:
    rows, columns = frames[0].shape[0] // patch, frames[0].shape[1] // patch
    pixels = np.empty((rows * columns, 3, len(frames), patch * patch), frames[0].dtype)
    for index, frame in enumerate(frames):
        if index == 0 or frame is not frames[index - 1]:  # a still fills every frame, and is cut once
            blocks = frame.reshape(rows // merge, merge, patch, columns // merge, merge, patch, 3)
            cut = blocks.transpose(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, 3, -1)
        pixels[:, :, index] = cut
    raster = np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge)
    places = np.empty((rows * columns, 4), np.int32)
    places[:, 0], places[:, 1] = np.divmod(raster.transpose(0, 2, 1, 3).ravel(), columns)
    places[:, 2:] = rows, columns
    return Patches(pixels.reshape(rows * columns, -1), places)
