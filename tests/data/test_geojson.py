import json

import numpy as np
import pytest
import shapely
from rasterio.warp import transform_geom

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.run import import_records
from eov_jax.data.sources import open_source
from eov_jax.errors import EovError
from eov_jax.infer.scan_job import scan_to_files
from eov_jax.sensors.scene import open_scene
from tests.rasters import UTM, BlobFinder, scene_of, shifted, write_raster
from tests.sensors.test_georeference import GRIDS

POND = shapely.Polygon([(10, 10), (60, 12), (70, 40), (40, 70), (12, 50)], [[(30, 30), (40, 30), (35, 40)]])
BLANK = np.full((100, 100), 20, np.uint8)


def feature(pixels, crs="EPSG:4326", **properties):
    on_map = shapely.affinity.affine_transform(pixels, UTM["transform"].to_shapely())
    return {"type": "Feature", "properties": properties, "geometry": transform_geom(UTM["crs"], crs, on_map)}


def imported(folder, features, crs=None, **options):
    content = {"type": "FeatureCollection", "features": features}
    content |= {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    (folder / "a.geojson").write_text("\ufeff" + json.dumps(content), encoding="utf-8")
    if "images" not in options:
        write_raster(folder / "a.tif", BLANK)
    job = Job(folder / "a.geojson", **options)
    import_records("geojson", job, folder / "out.jsonl")
    source = open_source(folder / "out.jsonl")
    return [source[index] for index in range(len(source))], job.notes.describe()


@pytest.mark.parametrize(
    ("crs", "name"),
    [
        ("EPSG:4326", None),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"),
        ("EPSG:3035", "http://www.opengis.net/def/crs/EPSG/0/3035"),
        ("EPSG:32633", "epsg:32633"),
    ],
)
def test_labels_in_any_system_land_on_their_pixels(tmp_path, crs, name):
    features = [
        feature(POND, crs, Class="pond"),
        feature(shapely.Point(80, 90), crs, Class="well"),
        feature(shapely.LineString([(0, 0), (9, 9)]), crs, Class="road"),
        feature(shapely.Point(900, 90), crs, Class="tower"),
        feature(POND, crs, Class=None),
    ]
    (record,), notes = imported(tmp_path, features, name)
    pond, well = record.objects
    assert pond.polygons == ((10, 10, 60, 12, 70, 40, 40, 70, 12, 50),) and pond.holes == (
        (30, 30, 40, 30, 35, 40),
    )
    assert (pond.label, well.point, record.classes) == ("pond", (80, 90), ("pond", "tower", "well"))
    assert all(f"features[{number}]" in notes for number in (2, 3, 4))
    assert open_scene(record.media).read((5, 5, 25, 15))[0].shape == (10, 20, 3)


def test_a_folder_gives_a_record_for_each_raster(tmp_path):
    for column in (0, 100, 200):
        grid = shifted(column, 0)
        write_raster(tmp_path / f"tiles/{column}.tif", BLANK, transform=grid)
    boxes = [shapely.box(90, 10, 120, 30), shapely.affinity.rotate(shapely.box(40, 40, 60, 50), 30)]
    features = [feature(box, kind=7) for box in boxes]
    records, _ = imported(
        tmp_path, features, images=[tmp_path / "tiles"], label_property="kind", classes={7: "ship"}
    )
    assert [[thing.box for thing in record.objects] for record in records] == [
        [(90, 10, 100, 30), None],
        [(0, 10, 20, 30)],
        [],
    ]
    assert records[0].objects[1].rotated_box and records[2].classes == ("ship",)


@pytest.mark.parametrize(
    "grid", [GRIDS["rotated"], GRIDS["control points"], GRIDS["past 180"], {"crs": None}]
)
def test_a_scan_imports_back_to_its_pixels(tmp_path, grid):
    pixels = BLANK.copy()
    pixels[40:56, 60:80] = 255
    path = write_raster(tmp_path / "a.tif", pixels, **grid)
    scan_to_files(BlobFinder(), scene_of(path), "Detect all blobs.", str(tmp_path / "a.geojson"))
    import_records("geojson", Job(tmp_path / "a.geojson"), tmp_path / "out.jsonl")
    (blob,) = open_source(tmp_path / "out.jsonl")[0].objects
    assert blob.box == pytest.approx((60, 40, 80, 56), abs=0.2)


@pytest.mark.parametrize(
    ("features", "crs", "message"),
    [
        ([feature(POND, "EPSG:32633", label="pond")], None, "not in longitude and latitude"),
        ([feature(POND, "EPSG:32633", label="pond")], "EPSG:32610", "no feature .* lies on the images"),
        ([feature(POND, label="pond")], "some/file.prj", "not a code"),
        ([feature(POND, label="pond")], "EPSG:99999999", "a.geojson"),
        ([feature(POND, use="pond", area=3)], None, "--label-property, one of area, use"),
        (
            [{"properties": {"label": "a"}, "geometry": {"type": "Blob", "coordinates": [1]}}],
            None,
            r"features\[0\]",
        ),
        (
            [{"properties": {"label": "a"}, "geometry": {"type": "Polygon", "coordinates": [[[1, 2]]]}}],
            None,
            r"features\[0\]",
        ),
        ([7], None, "a.geojson"),
    ],
)
def test_mistakes_are_explained(tmp_path, features, crs, message):
    with pytest.raises(EovError, match=message):
        imported(tmp_path, features, crs)
    assert not (tmp_path / "out.jsonl").exists()
