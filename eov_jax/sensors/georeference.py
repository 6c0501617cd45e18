"""Where a raster's pixels lie on the map. Points are rows of x and y; (0, 0) is the first pixel's corner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import RPCTransformer

from eov_jax.errors import EovError
from eov_jax.slis.shapes import Size

Points = Float[np.ndarray, "points 2"]

LONLAT = CRS.from_epsg(4326)
_MOST_CONTROL_POINTS = 2000  # fitting a spline takes their number cubed
_CORRECTIONS = 5


@dataclass(frozen=True, eq=False)
class Georeference:
    """One of an affine transform, control points and rational polynomials. Points off the globe are NaN."""

    name: str
    size: Size
    crs: CRS | None  # None when the file has a transform and does not say to what
    transform: Affine | None = None
    gcps: Sequence[GroundControlPoint] = ()
    rpcs: Any = None

    @classmethod
    def of(cls, dataset: Any, name: str) -> "Georeference | None":
        size, (gcps, gcp_crs) = (dataset.width, dataset.height), dataset.gcps
        if not dataset.transform.is_identity and not dataset.transform.is_degenerate:
            crs = dataset.crs
            return cls(
                name,
                size,
                crs if crs and (crs.is_geographic or crs.is_projected) else None,
                dataset.transform,
            )
        if len(gcps) > _MOST_CONTROL_POINTS:
            raise EovError(
                f"{name} has over {_MOST_CONTROL_POINTS:,} control points: run gdalwarp on it first"
            )
        if len(gcps) >= 3:
            return cls(name, size, gcp_crs or None, gcps=gcps)
        return cls(name, size, LONLAT, rpcs=dataset.rpcs) if dataset.rpcs else None

    def to_map(self, pixels: Points, crs: CRS | None = None) -> Points:
        """Pixels as coordinates in `crs`, by default the raster's own."""
        if self.transform:
            points = _affine(self.transform, pixels)
        elif self.gcps:
            points = self._splines[0](pixels)
        else:  # with no terrain model, the ground is taken to lie at the scene's mean height
            with RPCTransformer(self.rpcs) as model:
                points = np.column_stack(model.xy(pixels[:, 1], pixels[:, 0], self.rpcs.height_off, "ul"))
        return _reproject(points, self.crs, crs)

    def to_pixels(self, points: Points, crs: CRS | None = None) -> Points:
        points = _reproject(points, crs, self.crs).astype(float)
        if self.crs and self.crs.is_geographic:
            points[:, 0] = near(points[:, 0], self.to_map(np.array([self.size]) / 2)[0, 0])
        if self.transform:
            return _affine(~self.transform, points)
        if self.gcps:  # between control points the two splines are not quite inverses, so correct the second
            forward, backward = self._splines
            pixels = first = backward(points)
            for _ in range(_CORRECTIONS):
                pixels = pixels + first - backward(forward(pixels))
            return pixels
        with RPCTransformer(self.rpcs) as model:
            return np.column_stack(model.rowcol(*points.T, self.rpcs.height_off, np.positive)[::-1])

    @property
    def profile(self) -> dict[str, Any]:
        """What rasterio needs to write a raster on the same grid."""
        fields = {"crs": self.crs, "transform": self.transform, "gcps": list(self.gcps), "rpcs": self.rpcs}
        return {key: value for key, value in fields.items() if value}

    @cached_property
    def _splines(self) -> tuple[Callable[[Points], Points], Callable[[Points], Points]]:
        """Thin plates, as `gdalwarp -tps` fits. They pass through every point, which no polynomial does."""
        from scipy.interpolate import RBFInterpolator

        pixels, points = np.hsplit(np.unique([(p.col, p.row, p.x, p.y) for p in self.gcps], axis=0), 2)
        if self.crs and self.crs.is_geographic:
            points[:, 0] = near(points[:, 0], points[0, 0])
        try:
            return _repeatable(RBFInterpolator(pixels, points)), _repeatable(RBFInterpolator(points, pixels))
        except (np.linalg.LinAlgError, ValueError):
            raise EovError(
                f"{self.name}: its control points lie on one line, or contradict each other"
            ) from None


def _repeatable(spline: Callable[[Points], Points]) -> Callable[[Points], Points]:
    """Gives equal points bit-equal results, which a matrix product does not, so that rings stay closed."""

    def evaluate(points: Points) -> Points:
        distinct, rows = np.unique(points, axis=0, return_inverse=True)
        return spline(distinct)[rows.ravel()]

    return evaluate


def _affine(t: Affine, points: Points) -> Points:
    xs, ys = points.T
    return np.column_stack([t.a * xs + t.b * ys + t.c, t.d * xs + t.e * ys + t.f])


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
