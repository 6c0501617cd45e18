"""Places and alignment, against GDAL's warper."""

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.vrt import WarpedVRT
from rasterio.warp import Resampling, transform

from eov_jax.errors import EovError
from eov_jax.sensors.georeference import LONLAT
from eov_jax.sensors.labels import read_label_map
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import modality_of
from tests.rasters import UTM, scene_of, shifted, write_raster


def control_points(west):
    """A bent grid, which no affine transform fits."""
    places = [(row, column) for row in range(0, 101, 20) for column in range(0, 101, 20)]
    longitudes = [(west + c * 1e-3 + r * r * 2e-6 + 180) % 360 - 180 for r, c in places]
    return [
        GroundControlPoint(r, c, x, 50 - r * 1e-3 + c * c * 1e-6)
        for (r, c), x in zip(places, longitudes, strict=True)
    ]


GRIDS = {
    "north-up": UTM,
    "rotated": {"transform": Affine(8, 6, 500_000, 6, -8, 5_000_000)},
    "south-up": {"crs": "EPSG:4326", "transform": Affine(0.01, 0, 10, 0, 0.01, -40)},
    "antimeridian": {"crs": "EPSG:32660", "transform": Affine(100, 0, 702_000, 0, -100, 5_760_000)},
    "past 180": {"crs": "EPSG:4326", "transform": Affine(0.01, 0, 179.5, 0, -0.01, 10)},
    "control points": {"crs": "EPSG:4326", "transform": None, "gcps": control_points(12)},
    "control points on the antimeridian": {
        "crs": "EPSG:4326",
        "transform": None,
        "gcps": control_points(179.95),
    },
}


def pixel_that_gdal_finds(path, folder, longitude, latitude, **options):
    """Warps a raster of pixel positions, on the file's grid, onto a speck of ground at this place."""
    with rasterio.open(path) as file:
        grid = {
            "crs": file.crs or file.gcps[1],
            "transform": None if file.transform.is_identity else file.transform,
        }
        # GDAL's warper fails on longitudes that wrap, so it is given them from 0 to 360.
        gcps = [GroundControlPoint(p.row, p.col, p.x % 360, p.y) for p in file.gcps[0]]
        grid |= {"gcps": gcps, "rpcs": file.rpcs}
        positions = np.indices(file.shape, np.float32)[::-1] + 0.5
    speck = {"transform": Affine(1e-3, 0, 0, 0, -1e-3, 0), "width": 2, "height": 2}
    around = (
        f"+proj=aeqd +over +lon_0={longitude % 360 if gcps else longitude} +lat_0={latitude} +datum=WGS84"
    )
    found = np.full((2, 2, 2), np.nan, np.float32)
    with rasterio.open(write_raster(folder / "positions.tif", positions, **grid)) as file:
        rasterio.warp.reproject(
            rasterio.band(file, [1, 2]), found, dst_transform=speck["transform"], dst_crs=around, **options
        )
    return found[:, 0, 0]


def check_against_gdal(path, folder, **options):
    scene = scene_of(path)
    pixels = np.floor(np.array([[0.1, 0.2], [0.9, 0.1], [0.5, 0.5], [0.85, 0.9]]) * scene.size) + 0.5
    places = scene.georeference.to_map(pixels, LONLAT)
    for pixel, place in zip(pixels, places, strict=True):
        assert pixel_that_gdal_finds(path, folder, *place, **options).tolist() == pixel.tolist()
    places[:, 0] = (places[:, 0] + 180) % 360 - 180
    assert np.abs(scene.georeference.to_pixels(places, LONLAT) - pixels).max() < 0.2


@pytest.mark.parametrize("grid", GRIDS)
def test_a_point_lies_in_the_pixel_where_gdal_finds_it(tmp_path, grid):
    check_against_gdal(
        write_raster(tmp_path / "a.tif", np.ones((100, 100), np.uint8), **GRIDS[grid]), tmp_path
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rio-tiler/cog_dateline.tif", {}),
        ("rio-tiler/inverted_lat.tif", {}),
        ("rio-tiler-pds/s1-vh.tiff", {"SRC_METHOD": "GCP_TPS"}),
        ("rioxarray/cint16.tif", {"SRC_METHOD": "GCP_TPS"}),
        ("rioxarray/test_rpcs.tif", {"SRC_METHOD": "RPC"}),
    ],
)
def test_real_files_are_placed_as_gdal_places_them(tmp_path, sample_data, name, options):
    with rasterio.open(path := sample_data / "rasters" / name) as file:
        (gcps, crs), rpcs = file.gcps, file.rpcs
    check_against_gdal(path, tmp_path, **options, **{"RPC_HEIGHT": rpcs.height_off} if rpcs else {})
    if gcps:
        found = scene_of(path).georeference.to_pixels(np.array([(p.x, p.y) for p in gcps]), crs)
        assert np.abs(found - [(p.col, p.row) for p in gcps]).max() < 0.01


def test_a_sentinel_1_folder_is_one_image_placed_by_its_control_points(tmp_path):
    for name, number in (("vv", 200), ("vh", 50)):
        file = tmp_path / f"measurement/s1a-iw-grd-{name}-20230809t080924-001.tiff"
        numbers = (number * np.linspace(1, 3, 100) * np.ones((100, 1))).astype(np.uint16)
        write_raster(file, numbers, tags={"TIFFTAG_SOFTWARE": "Sentinel-1 IPF"}, **GRIDS["control points"])
    scene = scene_of(tmp_path)
    (panel,) = scene.read()
    assert scene.modality == "sar" and (panel[..., 0] > panel[..., 1]).all()
    assert (panel[..., 2] == round(255 * (20 * np.log10(4) + 5) / 25)).mean() > 0.5
    assert scene.georeference.to_map(np.zeros((1, 2))) == pytest.approx(np.array([[12, 50]]))


def test_points_off_the_globe_are_nan(tmp_path):
    disc = {"crs": "+proj=geos +h=35785831 +datum=WGS84", "transform": Affine(1e6, 0, -6e6, 0, -1e6, 6e6)}
    scene = scene_of(write_raster(tmp_path / "a.tif", np.ones((12, 12), np.uint8), **disc))
    places = scene.georeference.to_map(np.array([[0.0, 0], [6, 6]]), LONLAT)
    assert np.isnan(places[0]).all() and np.allclose(places[1], 0)


def test_a_world_file_places_a_picture(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert scene_of(tmp_path / "a.png").georeference is None
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert scene_of(tmp_path / "a.png").georeference.to_map(np.zeros((1, 2))).tolist() == [[100, 200]]


WAVES = (128 + 100 * np.sin(np.arange(100) / 9) * np.cos(np.arange(100) / 7)[:, None]).astype(np.uint8)


def test_sensors_30_metres_apart_are_aligned(tmp_path):
    optical = write_raster(tmp_path / "optical.tif", [WAVES] * 3)
    sar = write_raster(tmp_path / "sar.tif", WAVES[2:, 3:], transform=shifted(3, 2))
    scene = scene_of([optical, sar], sensor=["optical", "sar"])
    first, second = scene.read()
    assert scene.modality == modality_of(scene.media) == "fusion"
    assert np.abs(first[2:, 3:] - second[2:, 3:].astype(int)).max() <= 1 and not second[:, :3].any()
    assert not scene.read((0, 0, 1, 1))[1].any()


@pytest.mark.parametrize("step", [0.5, 1, 2.5])
def test_another_projection_is_warped_as_gdal_warps_it(tmp_path, step):
    first = write_raster(tmp_path / "first.tif", WAVES[:61, :53])
    (x,), (y,) = transform(UTM["crs"], "EPSG:32634", [499_900], [5_000_100])
    other = np.asarray(Image.fromarray(WAVES).resize((int(100 / step),) * 2, Image.Resampling.BICUBIC))
    grid = {"crs": "EPSG:32634", "transform": Affine(10 * step, 0, x, 0, -10 * step, y)}
    second = write_raster(tmp_path / "second.tif", other, **grid)
    scene = scene_of([first, second], sensor="sar")
    with rasterio.open(second) as file:
        blended, nearest = (
            WarpedVRT(file, **UTM, width=53, height=61, resampling=method, tolerance=1e-4).read(1).astype(int)
            for method in (Resampling.bilinear, Resampling.nearest)
        )
    assert blended.all() and np.abs(scene.read()[1][..., 0] - blended).max() <= 3
    assert np.abs(scene.read((20, 30, 29, 41))[1][..., 0] - blended[30:41, 20:29]).max() <= 3
    assert (read_label_map(Media(path=str(second)), scene) == nearest).mean() > 0.99


def test_a_label_map_is_unlabelled_where_it_does_not_reach(tmp_path):
    scene = scene_of(write_raster(tmp_path / "a.tif", WAVES))
    part = write_raster(tmp_path / "b.tif", WAVES[:50] % 3)
    labels = read_label_map(Media(path=str(part)), scene)
    assert np.array_equal(labels[:50], WAVES[:50] % 3) and (labels[50:] == -1).all()


@pytest.mark.parametrize("columns", [100, 5000])
def test_scenes_that_do_not_overlap_are_refused(tmp_path, columns):
    away = write_raster(tmp_path / "b.tif", WAVES, transform=shifted(columns, 0))
    with pytest.raises(EovError, match=r"b\.tif and .*a\.tif do not overlap"):
        scene_of([write_raster(tmp_path / "a.tif", WAVES), away])
