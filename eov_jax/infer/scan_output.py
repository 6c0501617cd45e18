"""A scan as files for a GIS: GeoJSON, and a cloud-optimised GeoTIFF of its masks or classes."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from etils import epath
from rasterio import Affine, features
from rasterio.windows import Window as RasterWindow

from eov_jax.draw import colour_of
from eov_jax.errors import EovError
from eov_jax.infer.scan import Survey
from eov_jax.infer.scan_regions import Region, tiles
from eov_jax.sensors.georeference import LONLAT, Georeference, near
from eov_jax.sensors.rasters import gdal
from eov_jax.sensors.scene import Scene

OUTPUT_VERSION = 1
_VERSION_TAG = "EOV_SCAN_VERSION"
_STRAIGHT_PIXELS = 256  # a longer edge gets more corners, since it bends on the map
_DECIMALS = 8  # of a degree: about a millimetre


def is_on_the_map(scene: Scene) -> bool:
    return bool(scene.georeference and scene.georeference.crs)


def write_geojson(path: Path, found: Survey, scene: Scene, question: str) -> int:
    """RFC 7946, or pixels if the scene is not on the map. Returns how many objects lie off the globe."""
    place = scene.georeference if is_on_the_map(scene) else None
    about = {"version": OUTPUT_VERSION, "image": scene.name, "size": scene.size, "question": question}
    about |= {"space": "longitude, latitude" if place else "pixels", "truncated_windows": found.truncated}
    unplaced = 0
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type": "FeatureCollection", "scan": {json.dumps(about)}, "features": [')
        for number, (outline, properties) in enumerate(_features(found)):
            geometry = (
                _on_map(outline, place) if place else shapely.transform(outline, lambda xy: xy.round(2))
            )
            unplaced += geometry is None
            written = geometry and shapely.geometry.mapping(shapely.orient_polygons(geometry))
            feature = {"type": "Feature", "id": number, "properties": properties, "geometry": written}
            file.write(f"{',' * bool(number)}\n{json.dumps(feature, ensure_ascii=False, allow_nan=False)}")
        file.write("\n]}\n")
    return unplaced


def _features(found: Survey) -> Iterator[tuple[shapely.Geometry, dict[str, Any]]]:
    rows = [(s.score, s.label, s.kind, shapely.MultiPoint(s.corners).convex_hull) for s in found.shapes]
    rows += [(region.score, region.label, "mask", region.outline) for region in found.regions]
    for score, label, kind, outline in sorted(rows, key=lambda row: -row[0]):
        box = [round(value, 2) for value in outline.bounds]
        yield outline, {"label": label, "score": round(score, 4), "kind": kind, "pixel_box": box}


def _on_map(outline: shapely.Geometry, place: Georeference) -> shapely.Geometry | None:
    outline = shapely.segmentize(outline, _STRAIGHT_PIXELS)
    points = place.to_map(shapely.get_coordinates(outline), LONLAT)
    if not np.isfinite(points).all():
        return None
    if place.crs and not place.crs.is_geographic:  # a geographic grid has no jump to undo
        points[:, 0] = near(points[:, 0], points[0, 0])
    geometry = shapely.set_coordinates(outline, points.round(_DECIMALS))
    if np.abs(points[:, 0]).max() <= 180:
        return geometry
    parts = []  # RFC 7946 has what crosses the antimeridian cut in two
    for turn in (-360, 0, 360):
        part = shapely.make_valid(geometry) & shapely.box(turn - 180, -90, turn + 180, 90)
        parts += shapely.get_parts(shapely.affinity.translate(part, -turn)).tolist()
    return shapely.union_all(
        [part for part in parts if shapely.get_dimensions(part) == shapely.get_dimensions(geometry)]
    )


def is_class_raster(path: epath.Path) -> bool:
    """Whether `write_classes` wrote this file. A cloud-optimised file has its tags at its start."""
    with path.open("rb") as file:
        return _VERSION_TAG.encode() in file.read(1 << 20)


def write_classes(path: Path, regions: Sequence[Region], scene: Scene) -> None:
    """One band on the scene's grid: 0 for nothing, then the labels in order, named in its tags."""
    values = {label: value for value, label in enumerate(sorted({region.label for region in regions}), 1)}
    if len(values) >= 1 << 16:
        raise EovError(f"the windows gave {len(values):,} different answers, too many to be classes")
    dtype = np.uint8 if len(values) < 1 << 8 else np.uint16
    profile = {"width": scene.size[0], "height": scene.size[1], "count": 1, "dtype": dtype, "nodata": 0}
    profile |= scene.georeference.profile if scene.georeference else {}
    storage = {"compress": "deflate", "bigtiff": "if_safer"}
    index = shapely.STRtree([region.outline for region in regions])
    with gdal(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with rasterio.open(
            plain := Path(folder, "plain.tif"), "w", "GTiff", tiled=True, **profile, **storage
        ) as file:
            file.write_colormap(
                1, {0: (0, 0, 0)} | {value: colour_of(label) for label, value in values.items()}
            )
            file.update_tags(**{_VERSION_TAG: OUTPUT_VERSION})
            file.update_tags(1, **{f"CLASS_{value}": label for label, value in values.items()})
            for x1, y1, x2, y2 in tiles(scene.size):
                inside = [regions[number] for number in index.query(shapely.box(x1, y1, x2, y2))]
                parts = [
                    (shapely.clip_by_rect(r.outline, x1 - 1, y1 - 1, x2 + 1, y2 + 1), values[r.label])
                    for r in inside
                ]
                if parts := [part for part in parts if not part[0].is_empty]:
                    pixels = features.rasterize(
                        parts, (y2 - y1, x2 - x1), transform=Affine.translation(x1, y1), dtype=dtype
                    )
                    file.write(pixels, 1, window=RasterWindow(x1, y1, x2 - x1, y2 - y1))
        rasterio.shutil.copy(plain, path, "COG", resampling="nearest", **storage)
