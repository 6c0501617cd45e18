"""Product folders, with one file a band: Sentinel-1, Sentinel-2, Landsat and BigEarthNet."""

import math
import os
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

from eov_jax.errors import EovError
from eov_jax.sensors.bands import SENTINEL2, name_in_path, standard_name
from eov_jax.sensors.media import Media

MOST_FILES = 2000
_BAND_SUFFIXES = (".tif", ".tiff", ".jp2")

Scaling = Callable[[str, str], tuple[float, float] | None]  # a band's name and file -> its scale and offset


def band_files(product: Media) -> list[Media]:
    """A medium for each band, with the scale and offset that the product's metadata gives it."""
    files = _list(product)
    scaling = _scaling(product, files)
    bands = []
    for name, file in _choose(product, files).items():
        fields: dict[str, object] = {"path": os.path.join(product.name, file), "bands": (name,), "size": None}
        fields["content"] = None if product.content is None else product.content[file]
        if stated := scaling(name, file):
            offset = stated[1] if product.offset is None else product.offset
            fields |= {"units": "reflectance", "scale": product.scale or stated[0], "offset": offset}
        bands.append(product.model_copy(update=fields))
    return bands


def _list(product: Media) -> list[str]:
    found = product.content or (os.path.relpath(path, product.name) for path in Path(product.name).rglob("*"))
    files = sorted(islice(found, MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise EovError(f"{product.name} holds over {MOST_FILES:,} files: give the folder of one product")
    return [file for file in files if not os.path.basename(file).startswith((".", "MSK_"))]


def _choose(product: Media, files: list[str]) -> dict[str, str]:
    """The file of each band: the finest, where Sentinel-2 has it at 10, 20 and 60 m."""
    chosen: dict[str, str] = {}
    for file in sorted(files, key=_metres):
        if file.lower().endswith(_BAND_SUFFIXES) and (name := name_in_path(file)):
            if name in chosen and _metres(chosen[name]) == _metres(file):
                raise EovError(
                    f"{product.name} holds more than one image: {chosen[name]} and {file} are both {name}"
                )
            chosen.setdefault(name, file)
    if not chosen:
        raise EovError(f"{product.name} is a folder with no band files, such as *_B04.tif or *_VV.tif")
    wanted = [standard_name(name) for name in product.bands or chosen]
    if missing := [name for name in wanted if name not in chosen]:
        raise EovError(f"{product.name} has no band {', '.join(missing)}; it has {', '.join(chosen)}")
    return {name: chosen[name] for name in wanted}


def _metres(file: str) -> int:
    found = re.search(r"_(\d0)m\.\w+$", file)
    return int(found[1]) if found else 0


def _scaling(product: Media, files: list[str]) -> Scaling:
    for file in files:
        name = os.path.basename(file).upper()
        parse = (
            _sentinel2
            if re.fullmatch(r"MTD_MSIL\w+\.XML", name)
            else _landsat
            if name.endswith("_MTL.TXT")
            else None
        )
        if parse:
            path = Path(product.name, file)
            try:
                return parse(product.content[file] if product.content else path.read_bytes())
            except (ElementTree.ParseError, ValueError, LookupError, ZeroDivisionError) as error:
                raise EovError(f"{path} does not give the bands' scale and offset: {error!r}") from None
    return lambda name, file: None


def _sentinel2(metadata: bytes) -> Scaling:
    """Reflectance is (number + offset) / quantification; products before 2022 state no offset."""
    steps, offsets = [], {}
    for element in ElementTree.fromstring(metadata).iter():
        if re.search(r"(^|}|BOA_)QUANTIFICATION_VALUE$", element.tag):
            steps.append(float(element.text or ""))
        elif element.tag.endswith(("RADIO_ADD_OFFSET", "BOA_ADD_OFFSET")):
            offsets[SENTINEL2[int(element.attrib["band_id"])]] = float(element.text or "")
    scale = 1 / steps[0]
    return lambda name, file: (scale, offsets.get(name, 0) * scale)


def _landsat(metadata: bytes) -> Scaling:
    """A Level-2 file repeats these keys for Level 1 further down, so the first of each counts."""
    text = metadata.decode("utf-8-sig")
    pairs = re.findall(r"(REFLECTANCE_(?:MULT|ADD)_BAND_\d+|SUN_ELEVATION)\s*=\s*(\S+)", text)
    values = {key: float(value) for key, value in reversed(pairs)}
    sun = 1 if "LEVEL2_SURFACE_REFLECTANCE" in text else math.sin(math.radians(values["SUN_ELEVATION"]))
    numbers = [key.rpartition("_")[2] for key in values if "_MULT_" in key]
    by_number = {
        n: (values[f"REFLECTANCE_MULT_BAND_{n}"] / sun, values[f"REFLECTANCE_ADD_BAND_{n}"] / sun)
        for n in numbers
    }
    return lambda name, file: by_number.get(Path(file).stem.upper().rpartition("_B")[2])
