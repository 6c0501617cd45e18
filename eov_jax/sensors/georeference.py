"""Where a raster's pixels lie on the map. Points are rows of x and y; (0, 0) is the first pixel's corner."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import AffineTransformer, GCPTransformer, RPCTransformer

from eov_jax.errors import EovError
from eov_jax.slis.shapes import Size

Points = Float[np.ndarray, "points 2"]

LONLAT = CRS.from_epsg(4326)
_MOST_CONTROL_POINTS = 2000  # fitting a spline takes their number cubed


@dataclass(frozen=True, eq=False)
class Georeference:
    """One of an affine transform, control points and rational polynomials. Points off the globe are NaN."""

    size: Size
    crs: CRS | None  # None when the file has a transform and does not say to what
    transform: Affine | None = None
    gcps: Sequence[GroundControlPoint] = ()
    rpcs: Any = None
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @classmethod
    def of(cls, dataset: Any, name: str) -> "Georeference | None":
        size, (gcps, gcp_crs) = (dataset.width, dataset.height), dataset.gcps
        if not dataset.transform.is_identity and not dataset.transform.is_degenerate:
            crs = dataset.crs
            return cls(
                size, crs if crs and (crs.is_geographic or crs.is_projected) else None, dataset.transform
            )
        if len(gcps) > _MOST_CONTROL_POINTS:
            raise EovError(
                f"{name} has over {_MOST_CONTROL_POINTS:,} control points: run gdalwarp on it first"
            )
        if len(gcps) >= 3:
            return cls(size, gcp_crs or None, gcps=gcps)
        return cls(size, LONLAT, rpcs=dataset.rpcs) if dataset.rpcs else None

    def to_map(self, pixels: Points, crs: CRS | None = None) -> Points:
        """Pixels as coordinates in `crs`, by default the raster's own."""
        with self._lock:
            xs, ys = self._transformer.xy(pixels[:, 1], pixels[:, 0], self._height, offset="ul")
        return _reproject(np.column_stack([xs, ys]), self.crs, crs)

    def to_pixels(self, points: Points, crs: CRS | None = None) -> Points:
        xs, ys = _reproject(points, crs, self.crs).T
        if self.crs and self.crs.is_geographic:
            xs = near(xs, self.to_map(np.array([self.size]) / 2)[0, 0])
        with self._lock:
            rows, columns = self._transformer.rowcol(xs, ys, self._height, op=np.positive)
        return np.column_stack([columns, rows])

    @property
    def profile(self) -> dict[str, Any]:
        """What rasterio needs to write a raster on the same grid."""
        fields = {"crs": self.crs, "transform": self.transform, "gcps": list(self.gcps), "rpcs": self.rpcs}
        return {key: value for key, value in fields.items() if value}

    @property
    def _height(self) -> float | None:
        return self.rpcs.height_off if self.rpcs else None  # with no terrain model, the scene's mean height

    @cached_property
    def _transformer(self) -> Any:
        if self.transform:
            return AffineTransformer(self.transform)
        if self.rpcs:
            return RPCTransformer(self.rpcs)
        xs = np.array([point.x for point in self.gcps])
        xs = near(xs, xs[0]) if self.crs and self.crs.is_geographic else xs
        points = [GroundControlPoint(p.row, p.col, x, p.y) for p, x in zip(self.gcps, xs, strict=True)]
        return GCPTransformer(points, tps=True)  # a spline passes through every point; a polynomial does not


def near(longitudes: np.ndarray, centre: float) -> np.ndarray:
    """The same meridians, written within half a turn of `centre`."""
    return longitudes - 360 * np.round((longitudes - centre) / 360)


def _reproject(points: Points, source: CRS | None, target: CRS | None) -> Points:
    if source is None or target is None or source == target:
        return points
    try:
        moved = np.column_stack(warp.transform(source, target, points[:, 0], points[:, 1]))
    except CPLE_BaseError:  # one point outside the projection fails them all
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        return np.vstack([_reproject(half, source, target) for half in np.array_split(points, 2)])
    return np.where(np.isfinite(moved), moved, np.nan)
