import json
import shutil

import numpy as np
import pytest

from eov_jax.slis.shapes import Shape
from tests.serving import geotiff, png, scripted_model, serving

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
YELLOW = [255, 196, 0]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


def upload(page, name, content):
    page.set_input_files("#files", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def colour_at(page, x, y):
    """Of the canvas, at a pixel of the scene of 100 x 50."""
    read = "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width, y * c.height, 1, 1).data]"
    return page.locator("#canvas").evaluate(read, [x / 100, y / 50])[:3]


def test_from_upload_to_a_drawn_box(browser):
    model = scripted_model(f"{MARKUP} ", Shape("ship", "box", (10, 20, 40, 30)))
    with serving(model) as url, browser.new_page() as page:
        asked, faults = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)
        upload(
            page, f"{MARKUP}.tif".replace("/", ""), geotiff(np.arange(5000, dtype=np.uint16).reshape(50, 100))
        )
        page.get_by_text("100 × 50 pixels, on the map").wait_for()  # noqa: RUF001
        assert colour_at(page, 25, 30) != YELLOW

        frame = page.locator("#canvas").bounding_box()
        page.mouse.move(frame["x"] + 0.9 * frame["width"], frame["y"] + 0.8 * frame["height"])
        page.mouse.down()
        page.mouse.move(frame["x"] + 0.6 * frame["width"], frame["y"] + 0.2 * frame["height"])
        page.mouse.up()
        assert page.input_value("#question") == "What is in <region>60, 10, 90, 40</region>?"

        model.engine.allowed = 5
        page.click("#ask")
        page.locator("article .text", has_text="<im").wait_for()
        assert not page.locator("article li").count()
        model.engine.allowed = 1000
        page.get_by_text("ship box (10, 20, 40, 30)").wait_for()
        assert model.prompter.vocabulary.shape_starts["box"] in model.engine.seen[-1].prompt.ids
        assert colour_at(page, 25, 30) == colour_at(page, 10, 25) == YELLOW != colour_at(page, 25, 25)
        assert page.text_content("article .text") == MARKUP
        assert not page.locator("b, img[src=x]").count()

        with page.expect_download() as download:
            page.get_by_text("Download GeoJSON").click()
        (feature,) = json.loads(download.value.path().read_text())["features"]
        assert np.min(feature["geometry"]["coordinates"][0], 0) == pytest.approx((10.01, 49.97), abs=1e-4)
        assert all(address.startswith((url, "data:", "blob:")) for address in asked)
        assert not faults


def test_the_page_asks_for_the_key_and_names_a_bad_file(browser):
    with serving(scripted_model("Yes."), "secret") as url, browser.new_page() as page:
        page.goto(url)
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        page.locator("#model", has_text="toy").wait_for()
        upload(page, "notes.txt", b"not a picture")
        page.locator("#error", has_text="notes.txt is not a picture").wait_for()
        page.get_by_label("Remove the file").click()
        upload(page, "black.png", png(np.zeros((50, 100, 3), np.uint8)))
        page.get_by_text("Classify the scene.").click()
        page.locator("article .text", has_text="Yes.").wait_for()
        assert page.locator("#error").is_hidden()
