import base64
import io

import numpy as np
from PIL import Image

from eov_jax.draw import TRUTH_COLOUR, colour_of, contact_sheet, data_uri, draw_shapes
from eov_jax.slis.shapes import Shape, mask_shape

BLACK = np.zeros((48, 64, 3), np.uint8)


def painted_box(picture):
    rows, columns = np.nonzero(np.asarray(picture).any(-1))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_a_small_picture_is_enlarged_and_its_shapes_follow():
    picture = draw_shapes(BLACK, [Shape("", "box", (10, 20, 30, 40))])
    assert picture.size == (384, 288)
    np.testing.assert_allclose(painted_box(picture), (60, 120, 180, 240), atol=2)
    assert not BLACK.any()


def test_shapes_may_refer_to_a_larger_image():
    picture = draw_shapes(BLACK, [], size=(640, 480), truth=[Shape("ship", "box", (100, 200, 300, 400))])
    np.testing.assert_allclose(painted_box(picture), (60, 120, 180, 240), atol=3)
    assert picture.getpixel((120, 120)) == TRUTH_COLOUR


def test_a_mask_covers_its_own_pixels_alone():
    mask = np.random.default_rng(0).random((48, 64)) > 0.5
    picture = np.asarray(draw_shapes(BLACK, [mask_shape("", mask)]))
    np.testing.assert_array_equal(picture.any(-1), mask.repeat(6, 0).repeat(6, 1))


def test_shapes_past_the_edge_are_clipped():
    outside = Shape("a", "mask", (70, 50, 90, 60), cells=np.ones((2, 2), bool))
    picture = draw_shapes(BLACK, [outside, Shape("two\nlines", "point", (32, 24), 0.5)])
    assert picture.getpixel((192, 146)) == colour_of("two\nlines")


def test_a_contact_sheet_shows_every_picture():
    colours = [(200, 10 * index, 0) for index in range(7)]
    sheet = contact_sheet([Image.new("RGB", (50, 30), colour) for colour in colours], list("abcdefg"))
    assert set(colours) <= {colour for _, colour in sheet.getcolors()}


def test_a_data_uri_holds_the_picture():
    head, content = data_uri(BLACK + 7, "png").split(",")
    assert head == "data:image/png;base64"
    np.testing.assert_array_equal(Image.open(io.BytesIO(base64.b64decode(content))), BLACK + 7)
