"""A layer of measured bands: what they are, which panels they form, and their pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from eov_jax.config import Sensor, SensorRecipe
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Panel
from eov_jax.sensors import bands as band_names
from eov_jax.sensors.media import Media
from eov_jax.sensors.stacks import Band, Stack
from eov_jax.sensors.tones import fit_tone, notice
from eov_jax.slis.shapes import Size, Window

if TYPE_CHECKING:
    from eov_jax.sensors.tones import Pixels, Tone, Values

_SAMPLE_PATCHES, _SAMPLE_SIDE = 16, 64  # a large scene's statistics come from a lattice of small squares
_CHUNK_SIDE = 2048


class MeasuredLayer:
    """Bands that cover the same ground, from one stack or from a stack each."""

    def __init__(self, bands: Sequence[Band], media: Media, recipe: SensorRecipe) -> None:
        self.bands, self.media, self._recipe = tuple(bands), media, recipe
        finest = max(bands, key=lambda band: (band.name != "pan", band.stack.size)).stack
        self.size, self.georeference = finest.size, finest.georeference
        self.date = media.date or finest.date
        self.sensor = media.sensor or _stated_sensor(bands)
        self._groups = _group(bands, self.sensor, media.name)
        titles = [" ".join(band.name or f"band {band.index + 1}" for band in group) for group in self._groups]
        self.panels = tuple(Panel(self.size, title, media.seconds) for title in titles)

    def read(self, window: Window, size: Size) -> "list[Pixels]":
        pictures, has_data = [], False
        for group, tone in zip(self._groups, self._tones, strict=True):
            values = self._values(group, window, size)
            has_data = has_data or not np.isnan(values).all()
            pictures.append(tone(values))
        if not has_data and not self._has_data:
            raise EovError(f"{self.media.name} has no data: every pixel is nodata")
        return pictures

    @cached_property
    def _tones(self) -> "list[Tone]":
        shown = [band for group in self._groups for band in group]
        if unused := [band.name or str(band.index + 1) for band in self.bands if band not in shown]:
            notice(f"{self.sensor} input leaves out bands {', '.join(unused)}; see --bands and --sensor")
        return [
            fit_tone(group, self.sensor, partial(self._sample, group), self._recipe) for group in self._groups
        ]

    @cached_property
    def _has_data(self) -> bool:
        return any(next(self._chunks_with_data(group), None) is not None for group in self._groups)

    def _values(self, group: Sequence[Band], window: Window, size: Size | None = None) -> "Values":
        x1, y1, x2, y2 = window
        values = []
        for band in group:
            (width, height), (full_width, full_height) = band.stack.size, self.size
            box = (
                x1 * width / full_width,
                y1 * height / full_height,
                x2 * width / full_width,
                y2 * height / full_height,
            )
            values.append(band.read(box, size or (x2 - x1, y2 - y1)))
        return np.stack(values)

    def _sample(self, group: Sequence[Band]) -> "Values":
        columns, rows = (_sample_spans(length) for length in self.size)
        patches = [self._values(group, (x1, y1, x2, y2)) for y1, y2 in rows for x1, x2 in columns]
        sample = np.concatenate([patch.reshape(len(group), -1) for patch in patches], axis=1)
        if np.isnan(sample).all():  # the data may lie between the squares
            return next(self._chunks_with_data(group), sample)
        return sample

    def _chunks_with_data(self, group: Sequence[Band]) -> "Iterator[Values]":
        width, height = self.size
        for y in range(0, height, _CHUNK_SIDE):
            for x in range(0, width, _CHUNK_SIDE):
                values = self._values(
                    group, (x, y, min(x + _CHUNK_SIDE, width), min(y + _CHUNK_SIDE, height))
                )
                if not np.isnan(values).all():
                    yield values


def _sample_spans(length: int) -> list[tuple[int, int]]:
    if length <= _SAMPLE_PATCHES * _SAMPLE_SIDE:
        return [(0, length)]
    starts = np.linspace(0, length - _SAMPLE_SIDE, _SAMPLE_PATCHES).astype(int).tolist()
    return [(start, start + _SAMPLE_SIDE) for start in starts]


def described_bands(stack: Stack, media: Media) -> list[Band]:
    """A stack's bands, with what `media` states in place of what the file does."""
    if media.bands:
        chosen = band_names.choose(media.bands, len(stack.bands), media.name)
        bands = [replace(stack.bands[index], name=name) for index, name in chosen.items()]
    else:
        bands = [band for band in stack.bands if band.name != "alpha"]
        if len(bands) == 1 and (name := band_names.name_in_path(media.path)):
            # A Landsat file's name tells its B5 from Sentinel-2's.
            bands = [replace(bands[0], name=bands[0].name if bands[0].name and name.isupper() else name)]
    return [_with_units(band, media) for band in bands if band.name != "alpha"]


def _with_units(band: Band, media: Media) -> Band:
    is_sentinel2 = band.name in band_names.SENTINEL2 and band.stack.dtype.kind in "ui" and not band.is_picture
    scale = media.scale or band.scale
    if scale is None and media.offset is not None:
        scale = 1e-4 if is_sentinel2 else 1.0
    offset = band.offset if media.offset is None else media.offset
    units = media.units or band.units
    is_delivered = is_sentinel2 or (units == "reflectance" and band.stack.dtype == np.uint16)
    return replace(band, units=units, scale=scale, offset=offset, zero_is_nodata=is_delivered)


def _stated_sensor(bands: Sequence[Band]) -> Sensor | None:
    if bands[0].units in ("amplitude", "power", "decibels") or bands[0].stack.dtype.kind == "c":
        return "sar"
    in_colour = len(bands) == 3 or band_names.true_colour([band.name for band in bands])
    return band_names.sensor_of([band.name for band in bands]) or ("optical" if in_colour else None)


def _group(bands: Sequence[Band], sensor: Sensor | None, where: str) -> list[tuple[Band, ...]]:
    """The bands of each panel."""
    named = {band.name: band for band in bands if band.name}
    polarised = [named[name] for name in band_names.POLARISATIONS if name in named]
    colours = tuple(named[name] for name in band_names.true_colour(list(named)))
    if sensor == "sar" and polarised:
        groups = [tuple(polarised[start : start + 2]) for start in range(0, len(polarised), 2)]
    elif sensor == "sar" and len(bands) <= 2:
        groups = [tuple(bands)]
    elif sensor == "sar" and not (len(bands) == 3 and bands[0].is_picture):
        raise EovError(
            f"{where} has {len(bands)} bands and names no polarisation: give --bands, as VV=1,VH=2"
        )
    elif sensor != "multispectral" and colours:
        groups = [colours]
    elif len(named) == len(bands):
        groups = [tuple(named[name] for name in group) for group in band_names.in_threes(list(named))]
    elif len(bands) <= 3:
        groups = [tuple(bands)] if len(bands) == 3 else [(band,) for band in bands]
    else:
        raise EovError(f"{where} does not name its bands. {band_names.advice(len(bands[0].stack.bands))}")
    return groups
