"""From measurements to 8-bit pixels. A tone is fitted once for a whole scene, and then paints any window."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from eov_jax.config import Sensor, SensorRecipe
from eov_jax.errors import EovError
from eov_jax.sensors.bands import SENTINEL2
from eov_jax.sensors.stacks import Band

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

    Values = Float[np.ndarray, "bands ..."]  # NaN where there is no data
    Pixels = UInt8[np.ndarray, "height width 3"]
    Tone = Callable[[Values], Pixels]
    Sample = Callable[[], Values]  # values from all over the scene, read only if the tone depends on them

_SENTINEL2_STEPS = 10_000  # stored numbers in a reflectance of 1
_MOST_REFLECTANCE = 2.0  # a median above this is in stored numbers


def fit_tone(bands: Sequence[Band], sensor: Sensor | None, sample: "Sample", recipe: SensorRecipe) -> "Tone":
    """The tone of one panel, which shows up to three bands."""
    first = bands[0]
    if (palette := first.stack.palette) is not None:
        colours = np.vstack([palette, np.zeros((1, 3), np.uint8)])
        return lambda values: colours[np.nan_to_num(values[0], nan=-1).astype(np.int32)]
    if sensor is not None and all(band.is_picture for band in bands):
        return lambda values: _rgb(list(np.nan_to_num(values).astype(np.uint8)))
    if sensor == "sar":
        return _fit_sar(bands, sample(), recipe)
    if sensor != "infrared" and (steps := _reflectance_steps(bands, sample)):
        top, power = steps * recipe.reflectance_max, 1 / recipe.reflectance_gamma
        return lambda values: _rgb(list(_levels(np.maximum(values / top, 0) ** power, 0, 1)))
    low, high = _stretch(sample(), recipe, may_have_fill=not first.is_picture)
    return lambda values: _rgb(list(_levels(values, low, high)))


@functools.lru_cache(maxsize=256)
def notice(message: str) -> None:
    """Says a thing once, however many files it is true of."""
    logging.getLogger(__name__).warning(message)


def _reflectance_steps(bands: Sequence[Band], sample: "Sample") -> int | None:
    """What a reflectance of 1 is in these bands' values; None if they are not known to be reflectance."""
    if not all(band.units == "reflectance" or band.name in SENTINEL2 for band in bands):
        return None
    if bands[0].scale is not None:
        return 1
    is_stored = bands[0].stack.dtype.kind in "ui" or _median(sample()) > _MOST_REFLECTANCE
    if is_stored:
        notice("no offset is stated, so reflectance is the stored number / 10,000; see --scale and --offset")
    return _SENTINEL2_STEPS if is_stored else 1


def _fit_sar(bands: Sequence[Band], sample: "Values", recipe: SensorRecipe) -> "Tone":
    first = bands[0]
    units = first.units or _evident_units(first, sample)
    if units == "reflectance" or (units != "decibels" and _median(sample) < 0):
        raise EovError(f"{first.stack.name} cannot be SAR {units}: give --units amplitude, power or decibels")

    def decibels(values: "Values") -> "Values":
        if units == "decibels":
            return values
        # Removing thermal noise leaves some power below zero: dark, but not missing.
        return np.log10(np.where(values == 0, np.nan, np.maximum(values, 1e-10))) * (
            10 if units == "power" else 20
        )

    sample = decibels(sample)
    low, high = recipe.sar_decibels
    if _median(sample) > max(high, 10):  # no ground scatters that much
        notice("SAR values are uncalibrated, so their decibels are stretched to the scene's own range")
        low, high = _stretch(sample, recipe)
    order = [0, 1][: len(bands)]
    if len(bands) == 2 and not first.name:
        notice("SAR bands have no names, so the brighter is taken as co-polarised; --bands VV,VH states it")
        order.sort(key=lambda index: -_median(sample[index]))

    def paint(values: "Values") -> "Pixels":
        values = decibels(values[order])
        channels = list(_levels(values, low, high))
        if len(values) == 2:
            channels.append(_levels(values[0] - values[1], *recipe.sar_ratio_decibels))
        return _rgb(channels)

    return paint


def _evident_units(band: Band, sample: "Values") -> str:
    if not np.isfinite(sample).any() or _median(sample) < 0:
        return "decibels"
    if band.stack.dtype.kind == "c" or (band.stack.dtype.kind in "ui" and band.scale is None):
        return "amplitude"
    raise EovError(
        f"{band.stack.name} does not state its SAR units: give --units amplitude, power or decibels"
    )


def _median(values: "Values") -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if known.size else 0.0


def _stretch(sample: "Values", recipe: SensorRecipe, may_have_fill: bool = False) -> tuple[float, float]:
    """One range for all of a panel's bands, which keeps their colour balance."""
    known = sample[np.isfinite(sample)] if np.isfinite(sample).any() else np.zeros(1)
    least, most = float(known.min()), float(known.max())
    if least == most:
        return (
            (least - abs(least), least + abs(least)) if least else (0, 1)
        )  # mid-grey, or black if it is zero
    if may_have_fill:  # an untagged border is zero, or far below all else
        low, high = np.percentile(known[known > least], recipe.stretch_percentiles).tolist()
        if low < high and (least == 0 or low - least > high - low):
            return low, high
    low, high = np.percentile(known, recipe.stretch_percentiles).tolist()
    return (low, high) if low < high else (least, most)


def _levels(values: "Values", low: float, high: float) -> "UInt8[np.ndarray, '...']":
    scaled = (values - low) * (255 / (high - low)) + 0.5
    return np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)  # fmax makes NaN black


def _rgb(channels: list[np.ndarray]) -> "Pixels":
    """Repeats the last channel up to three, so that one band is grey."""
    return np.stack(channels + channels[-1:] * (3 - len(channels)), axis=-1)
