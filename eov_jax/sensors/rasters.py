"""Raster files, through rasterio. GDAL gets only formats that hold their own pixels, and no network."""

import functools
import os
import re
import threading
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.enums import Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader, MemoryFile
from rasterio.session import DummySession
from rasterio.windows import Window as RasterWindow

from eov_jax.errors import EovError
from eov_jax.sensors.bands import is_known, standard_name
from eov_jax.sensors.georeference import Georeference
from eov_jax.sensors.media import Limits, Media, Units, standard_date
from eov_jax.sensors.pictures import file_version
from eov_jax.sensors.stacks import Band
from eov_jax.slis.shapes import Box, Size

_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "ENVI"]
_SETTINGS = {"CPL_VSIL_CURL_ALLOWED_FILENAME": "none", "GDAL_ERROR_ON_LIBJPEG_WARNING": True}
_RASTER_SIDECARS = (".ovr", ".OVR", ".msk", ".MSK")
_BLOCK_CACHE_BYTES = 256 << 20  # GDAL's default is a twentieth of the machine's memory
_MOST_BLOCK_BYTES = 1 << 30
_DATE_TAGS = ("DATE", "DATETIME", "ACQUISITION_DATE", "ACQUISITIONDATETIME")
_DATE_IN_NAME = re.compile(r"[_-]((?:19|20)\d{6})T\d{5}|^L[COTE]0\d_\w{4}_\d{6}_(\d{8})_", re.IGNORECASE)
_UNIT_WORDS: dict[Units, str] = {
    "decibels": r"(?<![a-z])(db|decibels?)(?![a-z])",
    "amplitude": "amplitude",
    "power": "(sigma|gamma|beta)_?(0|nought)|intensity_[vh]|backscatter power",
    "reflectance": "reflectance",
}

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
if "GDAL_CACHEMAX" not in os.environ:
    rasterio.env.set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)


class RasterStack:
    def __init__(self, media: Media, limits: Limits) -> None:
        self.name = media.name
        self._version = file_version(os.path.abspath(media.name)) if media.content is None else None
        with _errors_named(self.name):
            self._in_memory = None if self._version else _open_content(media)
        with self._dataset() as dataset:
            self.size: Size = dataset.width, dataset.height
            self.dtype = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
            self._check(dataset, limits)
            self.georeference = Georeference.of(dataset, self.name)
            self.date = _date(dataset, self.name)
            self.bands = tuple(self._band(dataset, index, name) for index, name in enumerate(_names(dataset)))
            self.palette = None
            if dataset.colorinterp[0].name == "palette":
                self.palette = np.array(
                    [rgba[:3] for _, rgba in sorted(dataset.colormap(1).items())], np.uint8
                )
        self._alpha = next((band.index for band in self.bands if band.name == "alpha"), None)

    def read(self, index: int, box: Box, size: Size) -> np.ndarray:
        x1, y1, x2, y2 = box
        resampling = Resampling.average if size[0] < x2 - x1 else Resampling.bilinear
        if self.palette is not None or self.dtype.kind == "c":  # classes and phases have no mean
            resampling = Resampling.nearest
        part = {"window": RasterWindow(x1, y1, x2 - x1, y2 - y1), "out_shape": size[::-1]}
        with self._dataset() as dataset:
            values = dataset.read(index + 1, masked=True, resampling=resampling, **part)
            if self.dtype == np.uint8 and dataset.count >= 3 and dataset.nodata:
                values.mask = dataset.dataset_mask(**part) == 0  # one saturated colour is not a gap
            if self._alpha is not None:
                values[dataset.read(self._alpha + 1, **part) == 0] = np.ma.masked
        return values

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        with _errors_named(self.name):
            dataset, lock, _ = self._in_memory or _open_file(self._version)
            with lock:
                yield dataset

    def _check(self, dataset: Any, limits: Limits) -> None:
        limits.check(self.name, "pixels", dataset.width * dataset.height)
        limits.check(self.name, "bands", dataset.count)
        if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
            raise EovError(
                f"{self.name} takes its overviews from another file: run gdal_translate on it first"
            )
        pixel_bytes = dataset.count * self.dtype.itemsize
        if np.prod(dataset.block_shapes[0], dtype=float) * pixel_bytes > _MOST_BLOCK_BYTES:
            raise EovError(f"{self.name} is stored in blocks of over 1 GB: save it with smaller tiles")
        # GDAL would read the missing part of a raw file as zeros.
        is_raw = dataset.driver == "ENVI" and self._version
        if is_raw and os.path.getsize(self.name) < dataset.width * dataset.height * pixel_bytes:
            raise EovError(f"{self.name} is cut short")

    def _band(self, dataset: Any, index: int, name: str) -> Band:
        stated = f"{dataset.descriptions[index]} {dataset.units[index]}".lower()
        units = next((units for units, words in _UNIT_WORDS.items() if re.search(words, stated)), None)
        if self.dtype.kind in "ui" and "Sentinel-1" in (dataset.get_tag_item("TIFFTAG_SOFTWARE") or ""):
            units = units or "amplitude"
        scale, offset = dataset.scales[index], dataset.offsets[index]
        return Band(self, index, name, units, None if (scale, offset) == (1, 0) else scale, offset)


def gdal() -> rasterio.Env:
    """The settings that GDAL runs under: no credentials are looked for, and no address is opened."""
    return rasterio.Env(session=DummySession(), **_SETTINGS)


@contextmanager
def _errors_named(name: str) -> Iterator[None]:
    try:
        with gdal():
            yield
    except (RasterioError, CPLE_BaseError) as error:
        if "not recognized as" in str(error):
            kinds = "a picture, a video, or a GeoTIFF, JPEG 2000 or ENVI raster"
            raise EovError(f"{name} is not {kinds}; gdal_translate converts other rasters") from None
        cause = re.sub(r"/vsimem/\w+/", "", str(error.__cause__ or error))
        raise EovError(f"{name} is damaged or cut short: {cause}") from None


@functools.lru_cache(maxsize=64)
def _open_file(version: tuple[str, ...]) -> tuple[Any, threading.Lock, object]:
    for sidecar in (version[0] + suffix for suffix in _RASTER_SIDECARS):
        with suppress(FileNotFoundError), open(sidecar, "rb") as file:
            _check_sidecar(sidecar, file.read(2))
    return DatasetReader(version[0], driver=_DRIVERS, sharing=False), threading.Lock(), None


def _open_content(media: Media) -> tuple[Any, threading.Lock, object]:
    """Bytes, alone in a folder of GDAL's memory; or a file with its sidecars, as a packed record has them."""
    has_sidecars = isinstance(media.content, dict)
    name = os.path.basename(media.name) if has_sidecars else "raster"
    contents, folder = media.content if has_sidecars else {name: media.content}, uuid.uuid4().hex
    if not contents[name]:
        raise EovError(f"{media.name} is empty")
    for key, content in contents.items():
        _check_sidecar(key, content)
    files = {key: MemoryFile(content, dirname=folder, filename=key) for key, content in contents.items()}
    return DatasetReader(files[name].name, driver=_DRIVERS, sharing=False), threading.Lock(), files


def _check_sidecar(name: str, content: bytes) -> None:
    """GDAL opens overviews and masks in any format, even one that names addresses."""
    if name.endswith(_RASTER_SIDECARS) and not content.startswith((b"II", b"MM")):
        raise EovError(f"{name} is not a TIFF file: remove it")


def _names(dataset: Any) -> list[str]:
    """From the bands' descriptions, or else from their colour interpretation."""
    described = [standard_name(description or "") for description in dataset.descriptions]
    only_numbered = dataset.count > 1 and described == [f"B{number:02}" for number in dataset.indexes]
    if any(map(is_known, described)) and len(set(described)) == dataset.count and not only_numbered:
        return [
            name or ("alpha" if colour.name == "alpha" else "")
            for name, colour in zip(described, dataset.colorinterp, strict=True)
        ]
    return [
        colour.name if is_known(colour.name) or colour.name == "alpha" else ""
        for colour in dataset.colorinterp
    ]


def _date(dataset: Any, name: str) -> str | None:
    tags = {key.upper(): value for key, value in (dataset.tags() | dataset.tags(ns="IMAGERY")).items()}
    found = _DATE_IN_NAME.search(os.path.basename(name))
    for text in filter(None, (*map(tags.get, _DATE_TAGS), found and (found[1] or found[2]))):
        with suppress(ValueError):  # a tag of that name need not hold a date
            return standard_date(text)
    return None
