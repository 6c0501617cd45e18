"""Small rasters made for tests, and a stand-in for a model that finds bright blobs."""

from types import SimpleNamespace

import numpy as np
import rasterio
import shapely
from rasterio import Affine
from scipy import ndimage

from eov_jax.config import WindowConfig
from eov_jax.infer.answers import Answer
from eov_jax.sensors.media import as_media
from eov_jax.sensors.scene import open_scene
from eov_jax.slis.shapes import Shape, mask_shape

UTM = {"crs": "EPSG:32633", "transform": Affine(10, 0, 500_000, 0, -10, 5_000_000)}


def shifted(columns, rows):
    return Affine(10, 0, 500_000 + 10 * columns, 0, -10, 5_000_000 - 10 * rows)


def write_raster(path, bands, names=(), tags=None, **profile):
    """`bands` is one band, or bands first. Unless `profile` says otherwise it has 10 m pixels in UTM."""
    bands = np.asarray(bands)
    bands = bands[None] if bands.ndim == 2 else bands
    count, height, width = bands.shape
    later = {key: profile.pop(key) for key in ("scales", "offsets", "colorinterp") if key in profile}
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = {"driver": "GTiff", "width": width, "height": height, "count": count, "dtype": bands.dtype}
    with rasterio.open(path, "w", **shape | UTM | profile) as file:
        for key, value in (later | ({"descriptions": names} if names else {})).items():
            setattr(file, key, value)
        file.update_tags(**tags or {})
        file.write(bands)
    return path


def scene_of(inputs, **described):
    return open_scene(as_media(inputs, **described))


def pixels_of(inputs, **described):
    return np.array(scene_of(inputs, **described).read(), int)


class BlobFinder:
    """Answers each window from its pixels alone, with one shape for each connected bright region."""

    fingerprint = "blobs"

    def __init__(self, kind="box", sides=(64,), fail_after=None):
        windows = WindowConfig(min_side=1, max_side=1, scan_sides=sides)
        self.config, self.params = SimpleNamespace(windows=windows), {}
        self.kind, self.fail_after, self.asked = kind, fail_after, 0

    def answer(self, inquiries, max_tokens):
        for inquiry in inquiries:
            if self.asked == self.fail_after:
                raise KeyboardInterrupt
            self.asked += 1
            bright = inquiry.pixels[0][..., 0] > 128
            if self.kind == "words":
                yield [Answer("land" if bright.mean() > 0.5 else "sea")]
                continue
            parts, count = ndimage.label(bright)
            shapes = [self._shape(parts == part) for part in range(1, count + 1)]
            yield [Answer("found" if shapes else "None.", shapes)]

    def _shape(self, pixels):
        mask = mask_shape("blob", pixels)
        if self.kind == "mask":
            return Shape("blob", "mask", mask.coordinates, 0.9, mask.cells)
        centres = np.argwhere(pixels)[:, ::-1] + 0.5
        values = mask.coordinates if self.kind == "box" else centres.mean(0)
        if self.kind == "rotated_box":
            outline = shapely.multipoints(centres).convex_hull.buffer(0.5, quad_segs=1)
            values = shapely.get_coordinates(shapely.oriented_envelope(outline))[:4].ravel()
        return Shape("blob", self.kind, tuple(map(float, values)), 0.9)
