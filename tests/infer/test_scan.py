import json

import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine, features
from rasterio.warp import transform

from eov_jax.errors import EovError
from eov_jax.infer import scan_regions, scan_windows
from eov_jax.infer.answers import Answer
from eov_jax.infer.scan import combine, scan
from eov_jax.infer.scan_job import scan_to_files
from eov_jax.infer.scan_windows import Tiling
from eov_jax.slis.shapes import Shape
from tests.rasters import UTM, BlobFinder, scene_of, write_raster
from tests.sensors.test_georeference import GRIDS

QUESTION = "Detect all blobs."


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that small scenes cross the seams between reads and between tiles."""
    monkeypatch.setattr(scan_windows, "BLOCK_SIDE", 96)
    monkeypatch.setattr(scan_regions, "BLOCK_SIDE", 96)


def ground(*outlines, size=(256, 200)):
    outlines = [shapely.box(*outline) if isinstance(outline, tuple) else outline for outline in outlines]
    return features.rasterize([(outline, 255) for outline in outlines], size[::-1], fill=20, dtype=np.uint8)


def bounds_of(answer):
    return sorted(tuple(round(value) for value in shape.bounds) for shape in answer.objects)


@pytest.mark.parametrize("size", [(600, 600), (56, 67), (513, 1), (1031, 777)])
def test_windows_cover_every_pixel_and_are_counted_rightly(size):
    tiling = Tiling(size, (512, 90))
    windows = np.array([window for block in tiling.blocks() for window in block])
    assert len(np.unique(windows, axis=0)) == len(windows) == len(tiling)
    scales = np.array([tiling.scale_of(window) for window in windows.tolist()])
    corners = np.random.default_rng(0).uniform(0, size, (200, 2))
    boxes = np.hstack(
        [corners, np.minimum(corners + np.random.default_rng(1).uniform(0, 80, (200, 2)), size)]
    )
    inner = tiling.interiors(windows)[:, None]
    holds = (inner[..., :2] <= boxes[:, :2]).all(-1) & (inner[..., 2:] >= boxes[:, 2:]).all(-1)
    for scale in range(len(tiling.shapes)):
        cover = np.zeros(size[::-1], int)
        for x1, y1, x2, y2 in windows[scales == scale]:
            cover[y1:y2, x1:x2] += 1
        counted = np.outer(*(tiling.count_covering(scale, axis, 0, size[axis]) for axis in (1, 0)))
        assert cover.min() >= 1 and np.array_equal(cover, counted)
        assert np.array_equal(tiling.count_holding(boxes)[:, scale], holds[scales == scale].sum(0))


@pytest.mark.parametrize("kind", ["box", "rotated_box", "mask"])
@pytest.mark.parametrize("seed", range(3))
def test_each_object_comes_back_once_with_one_score_wherever_it_lies(kind, seed):
    rng = np.random.default_rng(seed)
    corners = [
        (x + rng.integers(12), y + rng.integers(12)) for x in range(50, 220, 40) for y in range(50, 170, 40)
    ]
    boxes = [(x, y, x + rng.integers(6, 24), y + rng.integers(6, 24)) for x, y in corners]
    boxes += [(0, 0, 9, 7), (246, 190, 256, 200), (28, 28, 36, 36)]  # scene corners, and where windows meet
    answer = scan(BlobFinder(kind, (64, 120)), scene_of(ground(*boxes)), QUESTION)
    assert bounds_of(answer) == sorted(boxes) and answer.text == f"blob: {len(boxes)}"
    assert [shape.score for shape in answer.objects] == pytest.approx([0.9] * len(boxes), abs=1e-5)


def test_points_come_back_once():
    answer = scan(
        BlobFinder("point"), scene_of(ground((62, 62, 66, 66), (68, 62, 72, 66), (0, 0, 4, 4))), QUESTION
    )
    assert bounds_of(answer) == [(2, 2, 2, 2), (64, 64, 64, 64), (70, 64, 70, 64)]


@pytest.mark.parametrize("kind", ["rotated_box", "mask"])
def test_parallel_diagonal_ships_three_pixels_apart_stay_two(kind):
    ship = shapely.box(46, 58, 82, 64)
    ships = [shapely.affinity.rotate(s, 45, (64, 64)) for s in (ship, shapely.affinity.translate(ship, 0, 9))]
    assert len(scan(BlobFinder(kind), scene_of(ground(*ships)), QUESTION).objects) == 2


@pytest.mark.parametrize("kind", ["box", "rotated_box", "mask"])
def test_an_object_wider_than_a_window_comes_back_whole(kind):
    frame = shapely.box(20, 70, 230, 110) - shapely.box(112, 80, 136, 100)
    answer = scan(BlobFinder(kind), scene_of(ground(frame, (120, 86, 128, 94))), QUESTION)
    assert bounds_of(answer) == [(20, 70, 230, 110), (120, 86, 128, 94)]


def test_a_score_is_the_mean_confidence_of_the_windows_that_hold_the_object():
    tiling = Tiling((128, 64), (64, 128))  # three small windows in a row, and one over everything
    answers = [
        ((0, 0, 64, 64), Answer("", [Shape("ship", "box", (40, 10, 50, 20), 0.8)])),
        ((32, 0, 96, 64), Answer("", [Shape("tank", "box", (8, 10, 18, 20), 0.4)], truncated=True)),
        ((0, 0, 128, 64), Answer("", [Shape("ship", "box", (42, 10, 52, 20), 0.2)])),
    ]
    found = combine(answers, tiling, BlobFinder().config, 0)
    ship, tank = found.shapes
    assert (ship.score, tank.score) == pytest.approx(
        ((0.8 / 2 + 0.2) / 2, 0.4 / 2 / 2)
    ) and found.truncated == 1
    assert ship.coordinates == pytest.approx((40.4, 10, 50.4, 20))
    assert len(combine(answers, tiling, BlobFinder().config, 0.2).shapes) == 1


def test_empty_windows_are_not_asked():
    pixels, model = np.zeros((200, 256), np.uint8), BlobFinder()
    pixels[:20, :20] = 20
    answer = scan(model, scene_of(pixels), QUESTION)
    assert (model.asked, answer.objects, answer.text) == (1, [], "None.")


def scanned(path, model, out):
    scan_to_files(model, scene_of(path, sensor="sar"), QUESTION, str(out))
    return json.loads(out.read_text())


@pytest.mark.parametrize("grid", GRIDS)
def test_geojson_is_rfc_7946_and_lies_on_the_objects(tmp_path, grid):
    path = write_raster(tmp_path / "a.tif", ground((30, 40, 70, 56), size=(100, 100)), **GRIDS[grid])
    (feature,) = scanned(path, BlobFinder(), tmp_path / "out.geojson")["features"]
    assert feature["properties"] == {
        "label": "blob",
        "score": 0.9,
        "kind": "box",
        "pixel_box": [30, 40, 70, 56],
    }
    outline = shapely.geometry.shape(feature["geometry"])
    parts = shapely.get_parts(outline)
    assert outline.is_valid and len(parts) == 1 + ("antimeridian" in grid or "180" in grid)
    assert all(part.exterior.is_ccw and part.bounds[2] - part.bounds[0] < 1 for part in parts)
    points = shapely.get_coordinates(outline)
    pixels = scene_of(path).georeference.to_pixels(points, rasterio.CRS.from_epsg(4326))
    assert np.abs(points[:, 0]).max() <= 180
    assert shapely.multipoints(pixels).bounds == pytest.approx((30, 40, 70, 56), abs=0.5)
    if grid == "north-up":
        xs, ys = transform("EPSG:4326", UTM["crs"], *points.T)
        assert (min(xs), max(ys)) == pytest.approx((500_300, 4_999_600), abs=0.01)


def test_input_that_is_not_on_the_map_gives_pixels_and_says_so(tmp_path, caplog):
    path = write_raster(tmp_path / "a.tif", ground((30, 40, 70, 56)), crs=None, transform=Affine.scale(3))
    written = scanned(path, BlobFinder(), tmp_path / "out.geojson")
    assert written["scan"]["space"] == "pixels" and "not on the map" in caplog.text
    assert shapely.geometry.shape(written["features"][0]["geometry"]).bounds == (30, 40, 70, 56)


@pytest.mark.parametrize("grid", ["rotated", "control points"])
def test_masks_give_a_cloud_optimised_raster_on_the_grid_and_spare_the_scene(tmp_path, grid):
    pixels = ground(shapely.Point(100, 100).buffer(80) - shapely.Point(96, 96).buffer(20), (230, 3, 240, 9))
    before = (path := write_raster(tmp_path / "a.tif", pixels, **GRIDS[grid])).read_bytes()
    for _ in range(2):  # the second run replaces its own output
        assert len(scanned(path, BlobFinder("mask"), tmp_path / "a.geojson")["features"]) == 2
    assert path.read_bytes() == before
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.classes.tif", "a.geojson", "a.tif"]
    with rasterio.open(tmp_path / "a.classes.tif") as file, rasterio.open(path) as source:
        assert np.array_equal(file.read(1), pixels == 255) and file.tags(1)["CLASS_1"] == "blob"
        assert (file.transform, file.crs, len(file.gcps[0])) == (
            source.transform,
            source.crs,
            len(source.gcps[0]),
        )
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"


def test_answers_in_words_become_a_class_raster(tmp_path):
    path = write_raster(tmp_path / "a.tif", ground((0, 0, 120, 200)))
    written = scanned(path, BlobFinder("words"), tmp_path / "out.geojson")
    assert sorted(feature["properties"]["label"] for feature in written["features"]) == ["land", "sea"]
    with rasterio.open(tmp_path / "out.tif") as file:
        assert (file.read(1)[:, :96] == 1).all() and (file.read(1)[:, 128:] == 2).all()


@pytest.mark.parametrize("kind", ["rotated_box", "mask"])
def test_an_interrupted_scan_resumes_to_the_same_result(tmp_path, kind):
    path = write_raster(tmp_path / "a.tif", ground((30, 40, 50, 56), shapely.Point(150, 120).buffer(11)))
    whole, resumed, out = BlobFinder(kind), BlobFinder(kind), tmp_path / "out.geojson"
    expected = scanned(path, whole, tmp_path / "whole.geojson")
    with pytest.raises(KeyboardInterrupt):
        scanned(path, BlobFinder(kind, fail_after=17), out)
    (journal,) = tmp_path.glob(".*.progress")
    journal.write_bytes(journal.read_bytes()[:-9])  # as if killed in the middle of a line
    assert not out.exists() and scanned(path, resumed, out) == expected
    assert resumed.asked == whole.asked - 16 and not journal.exists()


def test_progress_on_a_changed_scene_is_not_reused(tmp_path):
    path, out = write_raster(tmp_path / "a.tif", ground((3, 4, 20, 16))), tmp_path / "out.geojson"
    with pytest.raises(KeyboardInterrupt):
        scanned(path, BlobFinder(fail_after=17), out)
    write_raster(path, ground((100, 100, 110, 110)), compress="deflate")
    assert len(scanned(path, BlobFinder(), out)["features"]) == 1


def test_an_empty_raster_is_reported_and_nothing_is_written(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.zeros((99, 99), np.uint8), nodata=0)
    with pytest.raises(EovError, match="has no data"):
        scanned(path, BlobFinder(), tmp_path / "out.geojson")
    assert list(tmp_path.iterdir()) == [path]
