"""Vector labels from a GIS, laid over rasters that stay whole: training reads its windows from them."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import walk
from eov_jax.data.importers.text import expecting, read_json
from eov_jax.data.records import Object, Record
from eov_jax.errors import EovError
from eov_jax.sensors.bands import name_in_path
from eov_jax.sensors.georeference import LONLAT
from eov_jax.sensors.media import Media, as_media
from eov_jax.sensors.scene import Scene, open_scene

log = logging.getLogger(__name__)

_FILE = 'a GeoJSON FeatureCollection, with "features"'
_FEATURE = 'a feature, with a "geometry" and its class in "properties"'
_USUAL_PROPERTIES = ("label", "class", "class_name", "classname", "category")
_RASTER_SUFFIXES = (".tif", ".tiff", ".jp2", ".png", ".jpg", ".jpeg")
_CRS_CODE = re.compile(r"(EPSG|ESRI|IGNF|OGC)[:/](?:[\d.]*[:/])?(\w+)$", re.IGNORECASE)


def read_geojson(job: Job) -> Iterator[Record]:
    if job.path.is_dir():
        raise EovError(f"{job.path} is a folder; give one GeoJSON file, and its raster with --images")
    content = read_json(job.path)
    with expecting(_FILE, job.path):
        features, crs = content["features"], _crs(content)
        key = _label_property(features, job)
    rows = list(_read_features(features, key, job))
    geometries = np.array([geometry for _, _, geometry in rows], object)
    if crs == LONLAT and (np.abs(shapely.get_coordinates(geometries)) > (360, 90)).any():
        example = '"crs": {"type": "name", "properties": {"name": "EPSG:32633"}}'
        raise EovError(
            f"{job.path} is not in longitude and latitude, and names no other system: add {example}"
        )
    classes = tuple(sorted({label for _, label, _ in rows} | set(job.classes.values())))
    are_boxes = bool(rows) and all(
        g.geom_type == "Polygon" and shapely.get_num_coordinates(g) == 5 for g in geometries
    )
    if are_boxes:
        log.info("Every polygon has four corners, so they are imported as boxes and not as masks.")
    index, unused = shapely.STRtree(geometries), set(range(len(rows)))
    for media in _scenes(job):
        scene = open_scene(media)
        inside = _in_pixels(index, crs, scene, job)
        unused -= inside.keys()
        objects = [
            thing for row, shape in inside.items() for thing in _objects(rows[row][1], shape, are_boxes)
        ]
        first = media[0].model_copy(update={"size": scene.size if len(media) == len(scene.media) else None})
        yield Record(
            id=Path(scene.name).stem, media=(first, *media[1:]), objects=tuple(objects), classes=classes
        )
    if rows and len(unused) == len(rows):
        raise EovError(f"no feature of {job.path} lies on the images: check its coordinate system")
    for row in sorted(unused):
        job.notes.add("skipped, feature outside the images", rows[row][0])


def _crs(content: dict[str, Any]) -> CRS | None:
    """None for the pixel coordinates that a scan of an unplaced image writes."""
    if content.get("scan", {}).get("space") == "pixels":
        return None
    name = content["crs"]["properties"]["name"].strip() if content.get("crs") else "OGC:CRS84"
    if not (code := _CRS_CODE.search(name)):  # given the text itself, GDAL would open a path or an address
        raise ValueError(f"the crs {name[:80]!r} is not a code such as EPSG:32633")
    return LONLAT if code[2].upper() == "CRS84" else CRS.from_authority(code[1].upper(), code[2])


def _label_property(features: list[dict[str, Any]], job: Job) -> str | None:
    """None if every feature is of the one class that --classes names."""
    keys = {key.strip().lower() for feature in features for key in feature.get("properties") or ()}
    wanted = [job.label_property.lower()] if job.label_property else _USUAL_PROPERTIES
    if len(found := [key for key in wanted if key in keys]) == 1:
        return found[0]
    if not features or (len(job.classes) == 1 and not found and not job.label_property):
        return None
    choices = f"--label-property, one of {', '.join(sorted(keys))}; or " if keys else ""
    raise EovError(
        f"{job.path}: which class is each feature? Give {choices}--classes NAME if all are one class"
    )


def _read_features(
    features: list[dict[str, Any]], key: str | None, job: Job
) -> Iterator[tuple[str, str, Any]]:
    """Each feature's place in the file, label and geometry."""
    names = {str(number): name for number, name in job.classes.items()}
    for number, feature in enumerate(features):
        with expecting(_FEATURE, place := f"{job.path}: features[{number}]"):
            properties = {
                name.strip().lower(): value for name, value in (feature.get("properties") or {}).items()
            }
            value = properties.get(key) if key else next(iter(names))
            text = "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
            label = unicodedata.normalize("NFC", " ".join(text.split()))
            try:
                geometry = feature["geometry"] and shapely.force_2d(
                    shapely.geometry.shape(feature["geometry"])
                )
            except shapely.errors.ShapelyError as error:
                raise ValueError(error) from None
            if geometry and not np.isfinite(shapely.get_coordinates(geometry)).all():
                raise ValueError("a coordinate is not a number")
        if not label:
            job.notes.add("skipped, feature with no class", place)
        elif not geometry or not geometry.geom_type.endswith(("Polygon", "Point")):
            job.notes.add("skipped, feature that is neither polygon nor point", place)
        else:
            yield place, names.get(label, label), geometry


def _scenes(job: Job) -> list[list[Media]]:
    """Several --images are one scene. A folder is a product, or holds a scene in each file."""
    paths = list(job.images) or [path for path in job.path.parent.iterdir() if _is_raster_of(path, job.path)]
    if not job.images and len(paths) != 1:
        raise EovError(f"{job.path}: give the raster that it labels with --images")
    if len(paths) == 1 and paths[0].is_dir():
        files = list(walk(paths[0], _RASTER_SUFFIXES))
        if not any(map(name_in_path, files)):
            return [as_media(Path(file).absolute(), **job.described[0]) for file in files]
    described = list(job.described) * len(paths)
    return [[as_media(path.absolute(), **fields)[0] for path, fields in zip(paths, described, strict=False)]]


def _is_raster_of(path: Path, labels: Path) -> bool:
    return path.stem == labels.stem and path.suffix.lower() in _RASTER_SUFFIXES


def _in_pixels(index: shapely.STRtree, crs: CRS | None, scene: Scene, job: Job) -> dict[int, Any]:
    """The geometries that touch the scene, by row."""
    rows, shapes, place = np.arange(len(index.geometries)), index.geometries, scene.georeference
    if crs is not None:
        if place is None or place.crs is None:
            raise EovError(f"{scene.name} is not on the map, so {job.path} cannot be laid over it")
        steps = np.linspace(-0.1, 1.1, 25)  # with a margin, since edges bend between projections
        around = place.to_map(np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * scene.size, crs)
        if not crs.is_geographic:  # longitudes may be written a whole turn away
            rows = np.sort(index.query(shapely.multipoints(around[np.isfinite(around).all(1)])))
        else:
            bounds = shapely.bounds(shapes).reshape(-1, 4)
            rows = rows[(bounds[:, 3] >= np.nanmin(around[:, 1])) & (bounds[:, 1] <= np.nanmax(around[:, 1]))]
        if not rows.size:
            return {}
        shapes = shapely.transform(shapes[rows], lambda xy: np.nan_to_num(place.to_pixels(xy, crs), nan=-1e9))
    touching = shapely.intersects(shapely.envelope(shapes), shapely.box(0, 0, *scene.size))
    return dict(zip(rows[touching].tolist(), shapes[touching], strict=True))


def _objects(label: str, shape: Any, is_box: bool) -> list[Object]:
    if shape.geom_type.endswith("Point"):
        return [
            Object(label=label, point=point) for point in shapely.get_coordinates(shape).round(2).tolist()
        ]
    parts = shapely.get_parts(shape)
    outlines = tuple(_flat(part.exterior) for part in parts)
    if not is_box:
        holes = tuple(_flat(ring) for part in parts for ring in part.interiors)
        return [Object(label=label, polygons=outlines, holes=holes)]
    if shape.area >= 0.99 * shape.envelope.area:
        return [Object(label=label, box=shape.bounds)]
    return [Object.model_validate({"label": label, "rotated_box": outlines[0]})]


def _flat(ring: Any) -> tuple[float, ...]:
    return tuple(shapely.get_coordinates(ring)[:-1].round(2).ravel().tolist())
