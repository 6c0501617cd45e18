import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from eov_jax.errors import EovError
from eov_jax.sensors import pictures
from eov_jax.sensors.labels import read_label_map
from eov_jax.sensors.media import Limits, Media, as_media
from eov_jax.sensors.scene import modality_of, open_scene
from tests.rasters import pixels_of, scene_of

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)


@pytest.mark.parametrize("suffix", ["jpg", "PNG", "webp", "tif"])
@pytest.mark.parametrize("orientation", [1, 3, 5, 6])
def test_a_picture_is_what_pillow_gives(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image).convert("RGB")
    for given in (path, path.read_bytes(), Image.open(path)):
        scene = scene_of(given)
        assert scene.size == expected.size
        assert np.array_equal(scene.read()[0], expected)
        assert np.array_equal(scene.read((3, 2, 11, 9))[0], expected.crop((3, 2, 11, 9)))


@pytest.mark.parametrize("mode", ["L", "P", "1", "CMYK", "RGBA"])
def test_every_mode_becomes_rgb(mode):
    image = Image.fromarray(RGB).convert(mode)
    assert np.array_equal(pixels_of(image)[0], image.convert("RGB"))


def test_transparent_pixels_are_no_data():
    alpha = np.full((24, 40, 1), 255, np.uint8)
    alpha[:10] = 0
    (seen,) = pixels_of(np.dstack([RGB, alpha]))
    assert not seen[:10].any() and np.array_equal(seen[10:], RGB[10:])
    with pytest.raises(EovError, match="no data"):
        pixels_of(np.dstack([RGB, 0 * alpha]))


def test_bands_may_come_first():
    assert np.array_equal(pixels_of(RGB.transpose(2, 0, 1))[0], RGB)


def test_a_stated_size_spares_the_header_and_is_checked(tmp_path):
    scene = open_scene([Media(path=str(tmp_path / "a.png"), size=(24, 40))])
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(EovError, match=r"a\.png is 40 x 24 pixels, but its `size` says 24 x 40"):
        scene.read()


def test_a_file_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    first = scene_of(path).read()[0]
    with ThreadPoolExecutor(4) as pool:
        again = list(pool.map(lambda _: scene_of(path).read()[0], range(8)))
    assert all(np.shares_memory(first, other) for other in again) and not first.flags.writeable
    Image.fromarray(255 - RGB).save(path)
    os.utime(path, (1, 1))
    monkeypatch.setattr(pictures, "CACHE_BYTES", 100)
    changed = scene_of(path).read()[0]
    assert np.array_equal(changed, 255 - RGB) and not np.shares_memory(changed, scene_of(path).read()[0])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_a_truncated_picture_is_named(tmp_path, suffix, kept):
    Image.fromarray(RGB).save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(EovError, match=f"cut.{suffix}"):
        pixels_of(path)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.png", "missing.png does not exist"),
        ("missing.tif", "missing.tif does not exist"),
        (b"", "empty"),
        (b"some words", "is not a picture"),
        (np.zeros(5), "not an image"),
        (np.zeros((0, 5), np.uint8), "not an image"),
        (np.full((4, 4), np.nan), "no data"),
        (np.zeros((3, 8, 8, 3), np.uint8), "fps"),
        (7, "not int"),
    ],
)
def test_bad_input_is_explained(given, message):
    with pytest.raises(EovError, match=message):
        pixels_of(given)


def test_limits_hold_before_decoding():
    Image.fromarray(RGB).save(file := io.BytesIO(), "PNG")
    for limits in (Limits(pixels=959), Limits(picture_pixels=959)):
        with pytest.raises(EovError, match="960 pixels, and the limit is 959"):
            open_scene(as_media(file.getvalue()[:60]), limits=limits)


@pytest.mark.parametrize("date", ["2019-06-01", "20190601", "2019/06/01", "1 June 2019", " Jun 1, 2019"])
def test_date_spellings(date):
    assert as_media(RGB, date=date)[0].date == "2019-06-01"


@pytest.mark.parametrize("date", ["01/06/2019", "June", "soon", "2019-13"])
def test_unclear_dates_are_refused(date):
    with pytest.raises(EovError, match="2019-06-01"):
        as_media(RGB, date=date)


@pytest.mark.parametrize("dates", [["2024-01-05", "2019-06-01"], ["t10", "t2"]])
def test_panels_are_in_date_order_and_coordinates_stay_with_the_first(dates):
    scene = scene_of([RGB, RGB[:12, :20]], date=dates)
    assert [(panel.name, panel.size) for panel in scene.panels] == [
        (dates[1], (20, 12)),
        (dates[0], (40, 24)),
    ]
    assert (scene.size, scene.first_panel, scene.modality) == ((40, 24), 1, "temporal")
    assert np.array_equal(scene.read()[1], RGB)
    with pytest.raises(EovError, match="one size"):
        scene.read((0, 0, 5, 5))


@pytest.mark.parametrize(
    ("sensors", "modality", "names"),
    [
        ([None], "optical", [""]),
        (["sar"], "sar", [""]),
        (["sar", None], "fusion", ["SAR", "optical"]),
        (["sar", "sar"], "temporal", ["Image 1", "Image 2"]),
        (["natural", "natural"], "natural", ["Image 1", "Image 2"]),
    ],
)
def test_modality_and_names(sensors, modality, names):
    media = as_media([RGB] * len(sensors), sensors)
    scene = open_scene(media)
    assert scene.modality == modality_of(media) == modality
    assert [panel.name for panel in scene.panels] == names


def test_label_maps_give_indices_and_refuse_colours(tmp_path):
    classes, scene = RGB[..., 0] % 3, scene_of(RGB)
    image = Image.fromarray(classes)
    image.putpalette([9, 9, 9, 255, 0, 0, 0, 0, 255])
    image.save(tmp_path / "palette.png")
    for given in (tmp_path / "palette.png", classes, classes.astype(float), np.dstack([classes] * 3)):
        assert np.array_equal(read_label_map(as_media(given)[0], scene, (2, 3, 9, 8)), classes[3:8, 2:9])
    for given, message in ((RGB, "in colour"), (classes[1:], "differ in size"), (classes / 2, "fractions")):
        with pytest.raises(EovError, match=message):
            read_label_map(as_media(given)[0], scene)
