"""Reading label files, with errors that give the place and the expected form."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from eov_jax.errors import EovError, explain

_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")


@contextlib.contextmanager
def expecting(form: str, where: object) -> Iterator[None]:
    """Turns a failure to read some input into a message with its place and the expected form."""
    try:
        yield
    except ValidationError as error:
        raise EovError(f"{where}: {explain(error)}; expected {form}") from None
    except KeyError as error:
        raise EovError(f"{where}: {error} is missing; expected {form}") from None
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        cause = "a value is null or empty" if "NoneType" in str(error) else error
        raise EovError(f"{where}: {cause}; expected {form}") from None


def read_text(file: str | Path) -> str:
    with expecting("UTF-8 text", file):
        return Path(file).read_text(encoding="utf-8-sig")


def read_lines(file: str | Path) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(file).split("\n") if line.strip()]


def read_json(file: str | Path) -> Any:
    with expecting("JSON", file):
        return json.loads(read_text(file))


def read_json_rows(file: str | Path) -> Iterator[tuple[str, Any]]:
    """The objects of a JSON array or of JSON lines, each with its place. Nested arrays are flattened."""
    text, decoder = read_text(file), json.JSONDecoder()
    end = start = depth = row = 0
    line = 1
    while between := _BETWEEN_ROWS.match(text, end):
        depth += between[0].count("[") - between[0].count("]")
        line, start, row = line + text.count("\n", start, between.end()), between.end(), row + 1
        if start == len(text):
            break
        with expecting("a JSON array or JSON lines", file):
            value, end = decoder.raw_decode(text, start)
        yield f"{file}:{line}" + ("" if row == line else f" (entry {row})"), value
    if depth:
        raise EovError(f"{file}:{line}: the array is not closed; is the file cut short?")


def parse_classes(given: str | Path) -> dict[int, str]:
    """Class names from "plane,ship", from "0=land,255=sea", or from a file with one such entry a line."""
    text = str(given)
    entries = read_lines(text) if len(text) < 255 and Path(text).is_file() else text.split(",")
    if not entries or (entries == [text] and text.endswith((".txt", ".names"))):
        raise EovError(f"the list of classes {text} is empty or does not exist")
    with expecting('names such as "plane,ship" or "0=land,255=sea"', "--classes"):
        if "=" in "".join(entries):
            return {int(value): name.strip() for value, name in (entry.split("=", 1) for entry in entries)}
    return {value: name.strip() for value, name in enumerate(entries) if name.strip()}
