import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from eov_jax.cli.main import app
from eov_jax.errors import EovError
from tests.rasters import pixels_of, scene_of, write_raster

EMPTY = {"all-nodata.tif", "inverted_lat.tif"}


def preview(*arguments):
    return CliRunner().invoke(app, ["preview", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_sheet_holds_the_very_pixels_of_each_panel(tmp_path):
    noise = np.random.default_rng(0).uniform(0.01, 0.5, (4, 400, 400)).astype(np.float32)
    files = write_raster(tmp_path / "a.tif", noise[:3]), write_raster(tmp_path / "b.tif", noise[3])
    said = preview(*files, "--units", "auto", "--units", "Power", "--out", tmp_path / "out.png")
    assert "fusion, 400 x 400 pixels, EPSG:32633\n  optical: 400 x 400\n  SAR: 400 x 400" in said
    sheet = np.asarray(Image.open(tmp_path / "out.png"))
    assert np.array_equal(
        [sheet[8:408, 8:408], sheet[8:408, 416:816]], pixels_of(files, units=[None, "power"])
    )


def test_mistakes_leave_the_input_alone(tmp_path):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.png")
    with pytest.raises(EovError, match="not be one of the inputs"):
        preview(path, "--out", path)
    with pytest.raises(EovError, match="2 times for 1 files"):
        preview(path, "--sensor", "sar", "--sensor", "sar", "--out", tmp_path / "b.png")
    with pytest.raises(EovError, match="'sar', 'infrared'"):
        preview(path, "--sensor", "radar", "--out", tmp_path / "b.png")


def test_awkward_real_rasters_show_something_or_are_empty(sample_data):
    files = sorted((sample_data / "rasters").glob("*/*"))
    assert len(files) == 26
    for file in files:
        if file.name in EMPTY:
            with pytest.raises(EovError, match="has no data"):
                scene_of(file).read()
        else:
            assert all(np.ptp(panel) >= 127 for panel in scene_of(file).read()), file


@pytest.mark.parametrize(
    ("patterns", "described", "modality", "panels"),
    [
        (["bigearthnet_mm/*S2/*_36_85", "bigearthnet_mm/*S1/*_36_85"], {}, "fusion", 5),
        (["sen1floods11/S2/*", "sen1floods11/S1/*"], {}, "fusion", 6),
        (["terramesh/S2L2A/*"], {"bands": "sentinel2-l2a"}, "multispectral", 4),
        (["terramesh/S1RTC/*"], {"sensor": "sar"}, "sar", 1),
        (["hyspecnet/*"], {"bands": "enmap"}, "multispectral", 4),
        (["levir_cd/A/*", "levir_cd/B/*"], {}, "temporal", 2),
    ],
)
def test_real_samples(sample_data, patterns, described, modality, panels):
    scene = scene_of([min(sample_data.glob(pattern)) for pattern in patterns], **described)
    assert scene.modality == modality and scene.read()[0].std() > 1
    assert [panel.shape[1::-1] for panel in scene.read()] == [scene.size] * panels


def test_eurosat_true_colour_follows_its_published_picture(sample_data):
    pairs = [
        (tif, next(sample_data.glob(f"eurosat_rgb/*/*/{tif.stem}.jpg"), None))
        for tif in sample_data.glob("eurosat_ms/*/*")
    ]
    ours = np.array([pixels_of(tif, bands="eurosat")[0] for tif, jpg in pairs if jpg]).reshape(-1, 3)
    theirs = np.array([pixels_of(jpg)[0] for _, jpg in pairs if jpg]).reshape(-1, 3)
    agreement = np.corrcoef(ours.T, theirs.T)[:3, 3:]
    assert agreement.argmax(1).tolist() == [0, 1, 2] and agreement.diagonal().min() > 0.95
