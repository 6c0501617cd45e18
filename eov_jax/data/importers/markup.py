"""Boxes that instruction sets write inside their text."""

import json
import math
import re
from typing import Any

from eov_jax.data.importers.geometry import in_pixels, turned_box
from eov_jax.data.records import Object
from eov_jax.slis.shapes import Size

# The number that stands for the image's whole width or height. "text" leaves boxes as they are written.
SCALES = {
    "geochat": 100,
    "vrsbench": 100,
    "qwen": 1000,
    "0-1": 1,
    "0-100": 100,
    "0-1000": 1000,
    "pixels": None,
}
CONVENTIONS = (*SCALES, "text")

_N = r"\s*-?\d{1,9}(?:\.\d{1,20})?\s*"
_BOX = (
    rf"\{{(?:<{_N}>){{4}}(?:\|<{_N}>)?\}}"  # {<x1><y1><x2><y2>|<angle>}
    rf"|\({_N},{_N}\)\s*,\s*\({_N},{_N}\)"  # (x1,y1),(x2,y2)
    rf"|\[{_N}(?:,{_N}){{3,4}}\]"  # [x1, y1, x2, y2, angle]
)
_OPEN, _CLOSE = r"(?:<box>|<\|box_start\|>)?\[?", r"\]?(?:</box>|<\|box_end\|>)?"
_PHRASE = r"(?:<p>|<ref>|<\|object_ref_start\|>)(?P<phrase>[^<]*)(?:</p>|</ref>|<\|object_ref_end\|>)"
_GROUP = re.compile(
    rf"(?:{_PHRASE}\s?)?(?P<boxes>{_OPEN}(?:{_BOX}){_CLOSE}(?:(?:<delim>|,)?\s?{_OPEN}(?:{_BOX}){_CLOSE})*)"
)
_LEFT_OVER = re.compile(r"\{<-?\d|</?b?box>|<\|box_start\|>|bbox_2d\"")


def phrase_in(text: str) -> str:
    """The last marked phrase, which names the boxes of an answer that has only numbers."""
    return "".join(re.findall(_PHRASE, text)[-1:]).strip()


def split_boxes(text: str, convention: str | None, size: Size | None, label: str = "") -> list[str | Object]:
    """The text with each box as an object in pixels, labelled by the phrase before it or else by `label`."""
    if convention == "text" or not (_GROUP.search(text) or _LEFT_OVER.search(text)):
        return [text if convention == "text" else re.sub(_PHRASE, r"\g<phrase>", text)]
    if convention is None:
        raise ValueError(f"the text has boxes, so declare their convention: --boxes {'|'.join(CONVENTIONS)}")
    if size is None:
        raise ValueError("the text has boxes but no image")
    if '"bbox_2d"' in text and re.match(r"\s*(```|\[|\{)", text):
        found = json.loads(text.strip().strip("`").removeprefix("json"))
        entries = found if isinstance(found, list) else [found]
        return [_object(entry["bbox_2d"], entry.get("label", label), convention, size) for entry in entries]

    parts: list[str | Object] = []
    end = 0
    for group in _GROUP.finditer(text):
        parts.append(text[end : group.start()])
        for box in re.findall(_BOX, group["boxes"]):
            numbers = [float(number) for number in re.findall(_N, box)]
            parts.append(_object(numbers, (group["phrase"] or label).strip(), convention, size))
        end = group.end()
    parts.append(text[end:])
    if any(isinstance(part, str) and _LEFT_OVER.search(part) for part in parts):
        raise ValueError("a box in the text is malformed")
    return [re.sub(_PHRASE, r"\g<phrase>", part) if isinstance(part, str) else part for part in parts if part]


def _object(numbers: list[float], label: str, convention: str, size: Size) -> Object:
    scale = SCALES[convention]
    if scale and max(numbers[:4]) > 1.5 * scale:
        raise ValueError(f"the box {numbers} is far outside 0 to {scale}, the range of --boxes {convention}")
    x1, y1, x2, y2 = in_pixels(numbers[:4], size, scale) if scale else numbers[:4]
    if len(numbers) == 4:
        return Object(label=label, box=(x1, y1, x2, y2))
    if convention != "geochat":
        raise ValueError(f"the box {numbers} has an angle, which only --boxes geochat defines")
    # GeoChat gives the box before it is turned, counter-clockwise on screen.
    corners: Any = turned_box((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, -math.radians(numbers[4]))
    return Object(label=label, rotated_box=corners)
