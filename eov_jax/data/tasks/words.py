"""Labels as English."""

import re
from collections.abc import Sequence
from functools import lru_cache

_IRREGULAR = {"person": "people", "man": "men", "woman": "women", "child": "children", "mouse": "mice"}
_UNCHANGED = ("craft", "sheep", "deer", "fish", "people", "cattle", "equipment", "debris", "water", "ice")
_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


@lru_cache(4096)
def words(label: str) -> str:
    """`storage_tank`, `small-vehicle` and `OtherVehicle` as lower-case words. Acronyms keep their case."""
    pieces = filter(None, _WORD_BREAK.split(label))
    return " ".join(piece if piece.isupper() else piece.lower() for piece in pieces) or label


@lru_cache(4096)
def plural(label: str) -> str:
    rest, space, last = words(label).rpartition(" ")
    if last in _IRREGULAR:
        last = _IRREGULAR[last]
    elif last in _UNCHANGED or last.endswith("craft"):
        pass
    elif last.endswith(("ss", "us", "x", "z", "ch", "sh")):
        last += "es"
    elif re.search("[^aeiou]y$", last):
        last = last[:-1] + "ies"
    elif not last.endswith("s"):
        last += "s"
    return rest + space + last


def counted(label: str, count: int) -> str:
    """As in "a ship", "an airplane" and "3 ships"."""
    if count != 1:
        return f"{count} {plural(label)}"
    return f"{'an' if re.match('[aeio]|u(?!ni|s|t)', words(label)) else 'a'} {words(label)}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def percent(share: float) -> str:
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"about {share:.0%}"
