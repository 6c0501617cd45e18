"""Band names: their spellings, the presets for files that name none, and what they say of the sensor."""

import os
import re
from collections.abc import Sequence

from eov_jax.config import Sensor
from eov_jax.errors import EovError

POLARISATIONS = ("VV", "VH", "HH", "HV")  # each co-polarisation, then its cross-polarisation
SENTINEL2 = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
TRUE_COLOURS = (("B04", "B03", "B02"), ("red", "green", "blue"))
LANDSAT_8 = ("coastal", "blue", "green", "red", "nir", "swir1", "swir2", "pan", "cirrus", "thermal", "tir2")
LANDSAT_7 = ("blue", "green", "red", "nir", "swir1", "thermal", "swir2", "pan")
_COMMON_NAMES = ("coastal", "blue", "green", "yellow", "red", "rededge", "nir", "cirrus", "swir1", "swir2")
_BY_WAVELENGTH = (*SENTINEL2, *_COMMON_NAMES)
_THERMAL = LANDSAT_8[-2:]

PRESETS = {
    "sentinel2-l1c": SENTINEL2,
    "sentinel2-l2a": tuple(name for name in SENTINEL2 if name != "B10"),
    "eurosat": (*(name for name in SENTINEL2 if name != "B8A"), "B8A"),
    "landsat8": LANDSAT_8[:7],
    # Of EnMAP's 224 bands, those nearest to Sentinel-2's, but for the two in water vapour.
    "enmap": (
        "B01=6",
        "B02=16",
        "B03=30",
        "B04=48",
        "B05=54",
        "B06=59",
        "B07=65",
        "B08=71",
        "B8A=75",
        "B11=149",
        "B12=193",
    ),
}

_SPELLINGS = {"r": "red", "g": "green", "b": "blue", "swir16": "swir1", "swir22": "swir2", "nir08": "nir"}
_POLARISATION = re.compile(r"(?<![a-z])(vv|vh|hh|hv)(?![a-z])", re.IGNORECASE)
_SENTINEL2_BAND = re.compile(r"B0?(8A|1[0-2]|[1-9])(?![\dA-Z])", re.IGNORECASE)
_SENTINEL2_FILE = re.compile(r"(?:^|[_-])(B(?:0[1-9]|1[0-2]|8A))(?:_\d0m)?$", re.IGNORECASE)
_LANDSAT_FILE = re.compile(r"L[COTE]0([45789])_.*_B(\d+)(?:_VCID_1)?$", re.IGNORECASE)


def standard_name(name: str) -> str:
    """One spelling for each band: "b4" is "B04", "Gamma0_VV" is "VV", and "Red" is "red"."""
    name = name.strip()
    if found := _POLARISATION.search(name):
        return found[1].upper()
    if found := _SENTINEL2_BAND.match(name):
        return "B" + found[1].upper().zfill(2)
    plain = re.sub(r"[ _-]", "", name.lower())
    return _SPELLINGS.get(plain, plain)


def name_in_path(path: str | None) -> str:
    """The band that a one-band file is named after, or ""."""
    stem = os.path.splitext(os.path.basename(path or ""))[0]
    if found := _LANDSAT_FILE.match(stem):
        return dict(enumerate(LANDSAT_8 if found[1] in "89" else LANDSAT_7, 1)).get(int(found[2]), "")
    found = _SENTINEL2_FILE.search(stem) or _POLARISATION.search(stem)
    return found[1].upper() if found else ""


def is_known(name: str) -> bool:
    return name in _BY_WAVELENGTH or name in POLARISATIONS or name in LANDSAT_8


def choose(given: Sequence[str], count: int, where: str) -> dict[int, str]:
    """The name of each band in use, by its index, from a user's list, choices or preset."""
    names = PRESETS.get(given[0].lower(), given) if len(given) == 1 else given
    choices = [re.fullmatch(r"(.+)=(\d+)", name) for name in names]
    if all(choices):
        chosen = {int(choice[2]) - 1: standard_name(choice[1]) for choice in choices if choice}
        if len(chosen) < len(names) or not all(0 <= index < count for index in chosen):
            raise EovError(f"{where} has bands 1 to {count}, to choose once each; got {','.join(names)}")
    elif len(names) == count:
        chosen = {index: standard_name(name) for index, name in enumerate(names) if name != "-"}
    else:
        raise EovError(
            f"{where} has {count} bands, but {','.join(given)} names {len(names)}. {advice(count)}"
        )
    if not chosen or len(set(chosen.values())) < len(chosen):
        raise EovError(f"{where}: name one band or more, each differently; got {','.join(names)}")
    return chosen


def advice(count: int) -> str:
    fitting = [key for key, names in PRESETS.items() if count == (224 if key == "enmap" else len(names))]
    preset = f", a preset ({' or '.join(fitting)})" if fitting else ""
    return f"Give --bands {count} names in the file's order{preset}, or a choice: red=3,green=2,blue=1"


def sensor_of(names: Sequence[str]) -> Sensor | None:
    """The sensor that band names imply."""
    if any(name in POLARISATIONS for name in names):
        return "sar"
    if not all(names):
        return None
    if set(names) <= set(_THERMAL):
        return "infrared"
    return "optical" if set(names) in ({"red", "green", "blue"}, {"pan"}) else "multispectral"


def true_colour(names: Sequence[str]) -> tuple[str, ...]:
    return next((colours for colours in TRUE_COLOURS if set(colours) <= set(names)), ())


def in_threes(names: Sequence[str]) -> list[tuple[str, ...]]:
    """True colour, then the other bands by wavelength, whatever their order in the file."""
    first = true_colour(names)
    rest = [name for name in _BY_WAVELENGTH if name in names and name not in first]
    rest += sorted(name for name in names if name not in _BY_WAVELENGTH + _THERMAL)
    groups = [first, *(tuple(rest[start : start + 3]) for start in range(0, len(rest), 3))]
    groups.append(tuple(name for name in _THERMAL if name in names))  # not reflectance
    return [group for group in groups if group]
