"""The sizes and resampling of the backbones' own processors. NumPy and Pillow only, since exports ship it."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from jaxtyping import UInt8

MAX_ASPECT_RATIO = 200


def fit_picture(
    size: tuple[int, int], unit: int, pixels: Mapping[str, Any], video_frames: int = 0
) -> tuple[int, int]:
    """The size that a still, or each frame of a video, takes under the fields of a `PixelConfig`."""
    if pixels["square"]:
        return math.isqrt(pixels["max_area"]), math.isqrt(pixels["max_area"])
    if not video_frames:
        return fit_size(size, unit, pixels["min_area"], pixels["max_area"])
    most = min(pixels["video_max_area"] / video_frames, pixels["max_area"])
    return fit_size(size, unit, pixels["video_min_area"] / video_frames, most)


def fit_size(size: tuple[int, int], unit: int, min_area: float, max_area: float) -> tuple[int, int]:
    """The nearest size whose sides are multiples of `unit` and whose area is within the limits."""
    width, height = size
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise ValueError(f"a picture of {width}x{height} is over {MAX_ASPECT_RATIO} times as long as wide")
    columns, rows = round(width / unit), round(height / unit)
    if columns * rows * unit**2 > max_area:
        shrink = math.sqrt(width * height / max_area)
        columns, rows = math.floor(width / shrink / unit), math.floor(height / shrink / unit)
    elif columns * rows * unit**2 < min_area:
        grow = math.sqrt(min_area / (width * height))
        columns, rows = math.ceil(width * grow / unit), math.ceil(height * grow / unit)
    columns, rows = max(columns, 1), max(rows, 1)
    # Rounding up can pass the upper limit, which the encoder's strips depend on.
    most = max(int(max_area) // unit**2, 1)
    while columns * rows > most:
        columns, rows = (columns - 1, rows) if columns > rows else (columns, rows - 1)
    return columns * unit, rows * unit


def resize(
    pixels: "UInt8[np.ndarray, 'height width 3']", size: tuple[int, int], resample: str, staging_edge: int = 0
) -> "UInt8[np.ndarray, 'new_height new_width 3']":
    if not staging_edge and pixels.shape[1::-1] == size:
        return pixels
    image, method = Image.fromarray(pixels), Image.Resampling[resample.upper()]
    if staging_edge:
        image = image.resize(_staging_size(image.size, staging_edge), method)
    return np.asarray(image.resize(size, method))


def _staging_size(size: tuple[int, int], edge: int) -> tuple[int, int]:
    aspect = size[0] / size[1]
    short = int(edge / aspect) if aspect >= 1 else int(edge * aspect)
    short = max(short + short % 2, 1)
    return (edge, short) if aspect >= 1 else (short, edge)
