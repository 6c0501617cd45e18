"""The same ground gives the same input, however it is encoded."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rasterio import Affine
from rasterio.enums import ColorInterp

from eov_jax.errors import EovError
from eov_jax.sensors import scene as scene_module
from eov_jax.sensors.bands import PRESETS, SENTINEL2
from eov_jax.sensors.media import Media, as_media
from eov_jax.sensors.scene import modality_of, open_scene
from tests.rasters import pixels_of, scene_of, write_raster

RNG = np.random.default_rng(0)
DECIBELS = RNG.normal([[[-10]], [[-18]]], 4, (2, 30, 36)).astype(np.float32)
NUMBERS = RNG.integers(1, 6000, (13, 30, 36)).astype(np.uint16)


def same(first, second):
    """Rounding to float32 may move a value across a level."""
    return np.abs(first - second).max() <= 1 and (first != second).mean() < 0.001


def level(reflectance):
    return np.round(255 * np.asarray(reflectance) ** (1 / 2.2))


def test_sar_is_co_cross_and_ratio_on_fixed_ranges():
    flat = np.full((2, 8, 8), [[[-9.0]], [[-23.0]]])
    assert pixels_of(flat, bands="VV,VH")[0, 0, 0].tolist() == [153, 51, 194]
    assert pixels_of(flat[1], sensor="sar")[0, 0, 0].tolist() == [51, 51, 51]


def test_sar_encodings_agree(tmp_path):
    expected, amplitude = pixels_of(DECIBELS, bands="VV,VH"), 10 ** (DECIBELS / 20)
    phase = np.exp(1j * RNG.uniform(0, 6, DECIBELS.shape))
    for number, (bands, names, described) in enumerate(
        [
            (DECIBELS[::-1], ("VH", "VV"), {}),
            (DECIBELS[::-1], (), {"sensor": "sar"}),
            (DECIBELS, ("Sigma0_VV_db", "Sigma0_VH_db"), {}),
            (amplitude, ("VV", "VH"), {"units": "amplitude"}),
            (amplitude, ("Amplitude_VV", "Amplitude_VH"), {}),
            (amplitude**2, ("Gamma0_VV", "Gamma0_VH"), {}),
            (amplitude**2, (), {"units": "power", "bands": "vv,vh"}),
            ((amplitude * phase).astype(np.complex64), (), {}),
            (DECIBELS * 100 + 5000, ("VV", "VH"), {"scale": 0.01, "offset": -50}),
        ]
    ):
        assert same(
            pixels_of(write_raster(tmp_path / f"{number}.tif", bands, names), **described), expected
        ), number


def test_sar_units_are_not_guessed():
    with pytest.raises(EovError, match="give --units"):
        pixels_of(10 ** (DECIBELS / 10), sensor="sar")
    with pytest.raises(EovError, match="cannot be SAR power"):
        pixels_of(DECIBELS, units="power")


def test_uncalibrated_sar_is_stretched_and_said_to_be(caplog):
    from eov_jax.sensors.tones import notice

    notice.cache_clear()
    numbers = (1000 * 10 ** (DECIBELS[0] / 20)).astype(np.uint16)
    seen = pixels_of(numbers, sensor="sar")
    assert (seen.min(), seen.max()) == (0, 255) and "uncalibrated" in caplog.text
    assert same(pixels_of(numbers * 7, sensor="sar"), seen)


def test_multispectral_panels_keep_every_band_with_true_colour_first():
    scene = scene_of(NUMBERS, bands=SENTINEL2)
    names = [panel.name for panel in scene.panels]
    assert names == ["B04 B03 B02", "B01 B05 B06", "B07 B08 B8A", "B09 B10 B11", "B12"]
    for name, panel in zip(names, scene.read(), strict=True):
        for channel, band in enumerate(name.split()):
            assert same(panel[..., channel], level(NUMBERS[SENTINEL2.index(band)] / 10_000))


def test_band_orders_and_offsets_agree(tmp_path):
    expected = pixels_of(NUMBERS, bands="sentinel2-l1c")
    order = RNG.permutation(13)
    short = [SENTINEL2[index].replace("B0", "b") for index in order]
    scaled = {"scales": [1e-4] * 13, "offsets": [-0.1] * 13}
    for given, described in [
        (write_raster(tmp_path / "a.tif", NUMBERS[order], short), {}),
        (write_raster(tmp_path / "b.tif", NUMBERS + 1000, SENTINEL2, **scaled), {}),
        (write_raster(tmp_path / "c.tif", NUMBERS, SENTINEL2, **scaled), {"offset": 0}),
        (NUMBERS[[SENTINEL2.index(name) for name in PRESETS["eurosat"]]], {"bands": "eurosat"}),
        (NUMBERS + 1000, {"bands": SENTINEL2, "offset": -0.1}),
        (NUMBERS / 10_000, {"bands": SENTINEL2}),
        (NUMBERS.astype(float).transpose(1, 2, 0), {"bands": SENTINEL2}),
    ]:
        assert same(pixels_of(given, **described), expected)
    assert same(pixels_of(NUMBERS, bands="B04=4,B03=3,B02=2"), expected[:1])
    assert same(pixels_of(tmp_path / "a.tif", sensor="optical"), expected[:1])


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        (None, "sentinel2-l1c or eurosat"),
        ("B01,B02", "13 bands"),
        ("red=14", "1 to 13"),
        ("a=1,A=2", "differently"),
    ],
)
def test_unclear_bands_are_refused(bands, message):
    with pytest.raises(EovError, match=message):
        scene_of(NUMBERS, bands=bands)


def sentinel2_product(folder, offset):
    for metres in (10, 20, 60):
        step = metres // 10
        names = {10: "B02 B03 B04 B08", 20: "B02 B05 B8A B11", 60: "B01 B04 B05"}[metres]
        for name in [*names.split(), "SCL"]:
            number = {"B04": 500, "B05": 2000}.get(name, 1000) + 7 * (name == "B04" and step > 1)
            file = folder / f"GRANULE/L2A/IMG_DATA/R{metres}m/T33TWL_20230601T101031_{name}_{metres}m.jp2"
            band = np.full((72 // step, 72 // step), number - offset, np.uint16)
            grid = Affine(metres, 0, 500_000, 0, -metres, 5_000_000)
            write_raster(file, band, driver="JP2OpenJPEG", transform=grid, reversible="yes", quality=100)
    write_raster(folder / "GRANULE/L2A/QI_DATA/MSK_DETFOO_B04.jp2", np.ones((9, 9), np.uint8))
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{n}">{offset}</BOA_ADD_OFFSET>' for n in range(13) if offset)
    (folder / "MTD_MSIL2A.xml").write_text(
        '<n1:Product xmlns:n1="urn:product"><AOT_QUANTIFICATION_VALUE>1000</AOT_QUANTIFICATION_VALUE>'
        f"<BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{offsets}</n1:Product>"
    )
    return folder


def test_sentinel2_products_of_both_baselines_agree(tmp_path):
    old, new = sentinel2_product(tmp_path / "old.SAFE", 0), sentinel2_product(tmp_path / "new.SAFE", -1000)
    scene, seen = scene_of(new), pixels_of(new)
    assert [panel.name for panel in scene.panels] == ["B04 B03 B02", "B01 B05 B08", "B8A B11"]
    assert scene.size == (72, 72) and np.array_equal(seen, pixels_of(old))
    assert (seen[0, ..., 0] == level(0.05)).all() and (seen[1, ..., 1] == level(0.2)).all()
    assert (pixels_of(new, offset=0, bands="B04") == level(0.15)).all()
    packed = {str(file.relative_to(new)): file.read_bytes() for file in new.rglob("*.*")}
    assert np.array_equal(pixels_of(Media(path="elsewhere/new.SAFE", content=packed)), seen)
    with pytest.raises(EovError, match="more than one image"):
        scene_of(tmp_path)
    (new / "MTD_MSIL2A.xml").write_text("<Product")
    with pytest.raises(EovError, match="MTD_MSIL2A"):
        scene_of(new)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_landsat_product_takes_its_level_2_scaling(tmp_path, ending):
    stem, lines = "LC08_L2SP_190027_20210601_20210608_02_T1", ["\ufeffSUN_ELEVATION = 30.0"]
    for group, scale, offset in (("LEVEL2_SURFACE_REFLECTANCE", 2.75e-5, -0.2), ("LEVEL1", 2e-5, -0.1)):
        lines.append(f"GROUP = {group}_PARAMETERS")
        for band in (2, 3, 4, 5):
            lines += [f"REFLECTANCE_MULT_BAND_{band} = {scale}", f"REFLECTANCE_ADD_BAND_{band} = {offset}"]
    (tmp_path / f"{stem}_MTL.txt").write_bytes(ending.join(lines).encode())
    for band in (2, 3, 4, 5):
        write_raster(tmp_path / f"{stem}_SR_B{band}.TIF", np.full((8, 8), 4000 * band, np.uint16))
    write_raster(tmp_path / f"{stem}_ST_B10.TIF", 40_000 + NUMBERS[0, :8, :8])
    scene = scene_of(tmp_path)
    assert [panel.name for panel in scene.panels] == ["red green blue", "nir", "thermal"]
    assert np.array_equal(scene.read()[0][0, 0], level([0.24, 0.13, 0.02]))
    assert np.ptp(scene.read()[2]) == 255


def test_band_files_form_one_image_for_each_date(tmp_path):
    files = [
        write_raster(tmp_path / f"T33_{day}T101031_{name}.tif", NUMBERS[SENTINEL2.index(name)])
        for day in ("20240105", "20190601")
        for name in ("B02", "B03", "B04")
    ]
    assert same(pixels_of(files[:3])[0], pixels_of(NUMBERS, bands=SENTINEL2)[0])
    assert modality_of(as_media(files[:3])) == "multispectral" and modality_of(as_media(files)) == "temporal"
    assert [panel.name for panel in scene_of(files).panels] == ["2019-06-01", "2024-01-05"]


@pytest.mark.parametrize(("low", "high"), [(0, 10_000), (7000, 9000)])
def test_a_deep_ramp_keeps_order_and_contrast(tmp_path, low, high):
    ramp = np.linspace(low, high, 1024).astype(np.uint16).reshape(32, 32)
    png = write_raster(tmp_path / "rgb.png", [ramp] * 3, driver="PNG", crs=None, transform=None)
    for given in (ramp, write_raster(tmp_path / "a.tif", ramp), png):
        seen = pixels_of(given, sensor="infrared")[0, ..., 0].ravel()
        assert (np.diff(seen) >= 0).all() and len(set(seen)) == 256


@pytest.mark.parametrize("gap", [np.nan, np.inf, -np.inf, -9999, -3.4e38, 0, 1, 55_555])
def test_gaps_stay_out_of_the_stretch(tmp_path, gap):
    values = RNG.uniform(7000, 9000, (30, 36)).astype(np.float32)
    path = write_raster(tmp_path / "a.tif", np.vstack([values, np.full_like(values, gap)]), nodata=55_555)
    (seen,) = pixels_of(path)
    assert np.array_equal(seen[:30], pixels_of(values)[0]) and not seen[30:].any()


def test_band_order_alpha_and_white_nodata_are_honoured(tmp_path):
    rgb, alpha = (NUMBERS[:3] % 255).astype(np.uint8), np.full((1, 30, 36), 255, np.uint8)
    rgb[0, 9], rgb[:, :5], alpha[:, :5] = 255, 255, 0
    expected = rgb.transpose(1, 2, 0) * alpha.transpose(1, 2, 0).astype(bool)
    order = [ColorInterp[name] for name in ("blue", "green", "red", "alpha")]
    bgra = write_raster(tmp_path / "a.tif", np.vstack([rgb[::-1], alpha]), colorinterp=order)
    for path in (bgra, bgra.read_bytes(), write_raster(tmp_path / "b.tif", rgb, nodata=255)):
        assert np.array_equal(pixels_of(path)[0], expected)


def test_any_window_is_a_cut_of_the_whole(tmp_path):
    """One stretch, and no seam where a coarse band is resampled, from any thread."""
    ground = np.linspace(1, 3000, 1200) + RNG.integers(0, 2000, (90, 1200))
    write_raster(tmp_path / "x_B04.tif", ground.astype(np.uint16))
    coarse = Affine(60, 0, 500_000, 0, -60, 5_000_000)
    write_raster(tmp_path / "x_B01.tif", ground[::6, ::6].astype(np.uint16), transform=coarse)
    corners = RNG.integers(0, (1100, 50), (20, 2))
    windows = np.hstack([corners, corners + RNG.integers(1, 40, (20, 2))]).tolist()
    for scene in (scene_of(ground), scene_of(tmp_path)):
        with ThreadPoolExecutor(4) as pool:
            parts = list(pool.map(scene.read, map(tuple, windows)))
        whole = scene.read()[0].astype(int)
        for (x1, y1, x2, y2), (part,) in zip(windows, parts, strict=True):
            assert np.abs(part - whole[y1:y2, x1:x2]).max() <= 1


def test_a_large_read_is_reduced(tmp_path, monkeypatch):
    monkeypatch.setattr(scene_module, "READ_AREA", 15 * 18)
    rgb = (NUMBERS[:3] % 256).astype(np.uint8)
    means = rgb.reshape(3, 15, 2, 18, 2).mean((2, 4)).transpose(1, 2, 0)
    for given in (write_raster(tmp_path / "a.tif", rgb), rgb.transpose(1, 2, 0)):
        assert np.abs(pixels_of(given)[0] - means).max() <= 1


def test_only_a_raster_with_no_data_at_all_is_empty(tmp_path):
    values = np.zeros((1500, 1500), np.uint16)
    with pytest.raises(EovError, match=r"empty\.tif has no data"):
        scene_of(write_raster(tmp_path / "empty.tif", values, nodata=0)).read((0, 0, 9, 9))
    values[70:72, 70:72] = [[100, 200], [300, 400]]  # between the squares that statistics sample
    scene = scene_of(write_raster(tmp_path / "sparse.tif", values, nodata=0))
    assert not scene.read((0, 0, 9, 9))[0].any()
    assert scene.read((70, 70, 72, 72))[0][..., 0].tolist() == [[0, 85], [170, 255]]


@pytest.mark.parametrize(
    ("driver", "name"), [("GTiff", "cut.tif"), ("JP2OpenJPEG", "cut.jp2"), ("ENVI", "cut.bsq")]
)
def test_a_truncated_raster_is_named(tmp_path, driver, name):
    path = write_raster(tmp_path / name, np.tile(NUMBERS[:3], (1, 4, 4)), driver=driver)
    assert pixels_of(path).any()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(EovError, match=f"{name} is .*cut short"):
        pixels_of(path)


def test_a_raster_of_another_size_than_stated_is_named(tmp_path):
    with pytest.raises(EovError, match=r"a\.tif is 36 x 30"):
        open_scene([Media(path=str(write_raster(tmp_path / "a.tif", NUMBERS[0])), size=(30, 36))])
