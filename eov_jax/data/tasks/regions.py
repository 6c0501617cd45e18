"""Regions typed into a question, in pixels: `What is in <region>10, 20, 58, 41</region>?`"""

import math
import re

from eov_jax.errors import EovError
from eov_jax.prompt.messages import Part
from eov_jax.slis.shapes import Kind, Shape, Size

_TAG = re.compile(r"(</?region>)", re.IGNORECASE)
_KINDS: dict[int, Kind] = {2: "point", 4: "box", 8: "rotated_box"}
_FORM = "write <region>x1, y1, x2, y2</region> in pixels, with 2 numbers for a point or 8 for a rotated box"


def parse_question(text: str, size: Size | None = None) -> tuple[Part, ...]:
    """The text with each region as an unlabelled shape. Given the image's size, a region must lie inside."""
    pieces = _TAG.split(text)
    tags = [tag.lower() for tag in pieces[1::2]]
    if tags != ["<region>", "</region>"] * (len(tags) // 2):
        raise EovError(f"the question's <region> tags do not pair up: {_FORM}")
    parts = (_region(piece, size) if index % 2 else piece for index, piece in enumerate(pieces[0::2]))
    return tuple(part for part in parts if part != "") or ("",)


def _region(text: str, size: Size | None) -> Shape:
    try:
        values = tuple(float(value) for value in text.strip().strip("[]()").replace(",", " ").split())
    except ValueError:
        values = ()
    if len(values) not in _KINDS or not all(map(math.isfinite, values)):
        raise EovError(f"cannot read the region {text[:80]!r}: {_FORM}")
    if len(values) == 4 and (values[0] >= values[2] or values[1] >= values[3]):
        raise EovError(
            f"the region {text!r} is empty: x1, y1 is its top-left corner and x2, y2 its bottom-right"
        )
    shape = Shape("", _KINDS[len(values)], values, image_size=size)
    x1, y1, x2, y2 = shape.bounds
    if size and (min(x1, y1) < 0 or x2 > size[0] or y2 > size[1]):
        raise EovError(f"the region {text!r} reaches outside the image, which is {size[0]}x{size[1]} pixels")
    return shape
