"""Shapes over pictures."""

import base64
import io
import math
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

from eov_jax.slis.shapes import Shape, Size

Pixels = Image.Image | UInt8[np.ndarray, "height width 3"]
Colour = tuple[int, int, int]

LEAST_SIDE = 384  # a smaller picture is enlarged by a whole factor, so that its pixels stay square
MOST_LABELS = 24  # more names than this would hide the picture
TRUTH_COLOUR: Colour = (40, 230, 90)
# Nothing here is green, which is kept for the truth.
PALETTE: tuple[Colour, ...] = (
    (255, 196, 0),
    (255, 92, 92),
    (64, 200, 255),
    (255, 110, 230),
    (255, 140, 50),
    (170, 150, 255),
)


def colour_of(label: str) -> Colour:
    """The same for a label in every picture."""
    return PALETTE[zlib.crc32(label.encode()) % len(PALETTE)]


def draw_shapes(
    pixels: Pixels, shapes: Sequence[Shape], size: Size | None = None, truth: Sequence[Shape] = ()
) -> Image.Image:
    """A copy of the picture with `shapes` over it and `truth` in green.

    `size` is that of the image that the shapes refer to; by default it is the picture's own.
    """
    picture = _as_image(pixels)
    width, height = size or picture.size
    picture = _enlarged(picture, LEAST_SIDE)
    scale = np.array([picture.width / width, picture.height / height])
    stroke = max(2, round(max(picture.size) / 500))
    for shape in truth:
        _draw_shape(picture, shape, scale, TRUTH_COLOUR, stroke + 2, filled=False)
    for shape in shapes:
        _draw_shape(picture, shape, scale, colour_of(shape.label), stroke, filled=True)
    if len(shapes) <= MOST_LABELS:
        for shape in shapes:
            _draw_label(picture, shape, scale, 6 * stroke)
    return picture


def contact_sheet(pictures: Sequence[Pixels], names: Sequence[str] = ()) -> Image.Image:
    """The pictures in a grid of equal cells, each with its name below it."""
    images = [_enlarged(_as_image(picture), LEAST_SIDE) for picture in pictures]
    columns = len(images) if len(images) <= 4 else math.ceil(math.sqrt(len(images)))
    longest = max((max(image.size) for image in images), default=LEAST_SIDE)
    side = min(longest, max(LEAST_SIDE, 2048 // max(columns, 1)))
    for image in images:
        image.thumbnail((side, side))
    gap, footer = 8, 22 if any(names) else 0
    width = max((image.width for image in images), default=0) + gap
    height = max((image.height for image in images), default=0) + footer + gap
    rows = math.ceil(len(images) / max(columns, 1))
    sheet = Image.new("RGB", (columns * width + gap, rows * height + gap), "white")
    font = ImageFont.load_default(14)
    for index, image in enumerate(images):
        cell = Image.new("RGB", (width - gap, height - gap), "white")  # a long name ends at its cell's edge
        cell.paste(image)
        if index < len(names):
            ImageDraw.Draw(cell).text((0, image.height + 3), names[index], "black", font)
        sheet.paste(cell, (gap + index % columns * width, gap + index // columns * height))
    return sheet


def data_uri(image: Pixels, format: str = "jpeg") -> str:
    """The picture as an address that a page can show with no other file."""
    buffer = io.BytesIO()
    _as_image(image).save(buffer, format, quality=85, subsampling=0)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _as_image(pixels: Pixels) -> Image.Image:
    return (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).convert("RGB")


def _enlarged(picture: Image.Image, side: int) -> Image.Image:
    factor = math.ceil(side / max(picture.size))
    return picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.NEAREST)


def _draw_shape(
    picture: Image.Image, shape: Shape, scale: np.ndarray, colour: Colour, stroke: int, filled: bool
) -> None:
    corners = [(float(x), float(y)) for x, y in shape.corners * scale]
    pen = ImageDraw.Draw(picture)
    if shape.cells is not None:
        _draw_mask(picture, shape, scale, colour, stroke, filled)
    elif shape.kind == "point":
        pen.circle(corners[0], 2.5 * stroke, fill=colour, outline="black")
    else:
        pen.line([*corners, *corners[:2]], colour, stroke, joint="curve")


def _draw_mask(
    picture: Image.Image, shape: Shape, scale: np.ndarray, colour: Colour, stroke: int, filled: bool
) -> None:
    x1, y1, x2, y2 = (float(value) for value in np.array(shape.coordinates) * np.tile(scale, 2))
    shown = Shape(shape.label, "mask", (x1, y1, x2, y2), cells=shape.cells)
    left, top = np.maximum(shown.window[:2], 0)
    right, bottom = np.minimum(shown.window[2:], picture.size)
    if right <= left or bottom <= top:
        return
    inside = core = shown.mask_within((left, top, right, bottom))
    for _ in range(stroke):
        padded = np.pad(core, 1)
        core = core & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    opacity = np.where(core, 90 * filled, 255 * inside).astype(np.uint8)
    picture.paste(colour, (int(left), int(top)), Image.fromarray(opacity))


def _draw_label(picture: Image.Image, shape: Shape, scale: np.ndarray, height: int) -> None:
    name = " ".join(shape.label.split())[:40]
    text = name if shape.score == 1 else f"{name} {shape.score:.2f}".strip()
    if not text:
        return
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(height)
    width = pen.textlength(text, font) + 4
    x, y = (shape.corners * scale).min(0)
    x, y = max(0, min(x, picture.width - width)), max(0, y - height - 4)
    pen.rectangle((x, y, x + width, y + height + 2), colour_of(shape.label))
    pen.text((x + 2, y), text, "black", font)
