import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eov_jax.slis.bins import corner_bins, to_bins
from eov_jax.slis.codec import encode_shapes, parse, reading_order
from eov_jax.slis.rle import from_runs, to_runs
from eov_jax.slis.shapes import Shape, mask_shape
from eov_jax.slis.vocabulary import Vocabulary

BOXED, WHOLE = Vocabulary(500), Vocabulary(500, frame="image")
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
sizes = st.tuples(st.integers(1, 20_000), st.integers(1, 20_000))
shares = st.floats(0, 1)


def round_trip(shapes, size, vocabulary=BOXED):
    text = "".join(map(vocabulary.spell, encode_shapes(shapes, vocabulary, size)))
    parsed = parse(text, vocabulary, size)
    assert parsed.malformed == 0
    return parsed.shapes


def rectangle(width, height, degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (width / 2, height / 2)
    return offsets @ [[cos, sin], [-sin, cos]] + (101.3, 57.7)


def test_bins_are_the_floor_of_a_thousandth():
    assert to_bins((690, 49, 1035, 196), (1380, 245)) == [500, 200, 750, 800]
    assert to_bins((0, 0, 1380, 245), (1380, 245)) == [0, 0, 999, 999]


@seeded
@given(sizes, shares, shares, shares, shares)
def test_a_box_returns_within_a_bin_and_keeps_an_area(size, a, b, c, d):
    box = np.array([min(a, b), min(c, d), max(a, b), max(c, d)]) * (size * 2)
    (found,) = round_trip([Shape("ship", "box", tuple(box))], size)
    assert (found.label, found.kind) == ("ship", "box")
    assert (abs(found.coordinates - box) <= np.array(size * 2) / 1000 + 1e-9).all()
    assert found.coordinates[0] < found.coordinates[2] and found.coordinates[1] < found.coordinates[3]


@seeded
@given(sizes, shares, shares)
def test_a_point_returns_within_half_a_bin(size, x, y):
    point = np.multiply((x, y), size)
    (found,) = round_trip([Shape("car", "point", tuple(point))], size)
    assert (abs(found.coordinates - point) <= np.array(size) / 2000 + 1e-9).all()


@seeded
@given(st.floats(2, 60), st.floats(2, 60), st.floats(-180, 180))
def test_every_corner_order_gives_the_same_clockwise_tokens(width, height, degrees):
    corners = rectangle(width, height, degrees)
    orders = [np.roll(ring, start, 0).ravel() for ring in (corners, corners[::-1]) for start in range(4)]
    assert len({tuple(corner_bins(order, (300, 120))) for order in orders}) == 1
    (found,) = round_trip([Shape("ship", "rotated_box", tuple(orders[5]))], (300, 120))
    x, y = found.corners.T
    assert x @ np.roll(y, -1) - y @ np.roll(x, -1) > 0
    assert np.linalg.norm(found.corners[:, None] - corners, axis=-1).min(0).max() < 0.2


def test_one_rectangle_in_two_spellings_gives_the_same_tokens():
    first, second = rectangle(40, 10, 30).ravel(), rectangle(10, 40, -60).ravel()
    assert corner_bins(first, (300, 120)) == corner_bins(second, (300, 120))


@seeded
@given(st.integers(0, 2**32), shares)
def test_runs_return_the_grid_and_never_cross_a_row(seed, density):
    cells = np.random.default_rng(seed).random((24, 24)) < density
    runs = to_runs(cells)
    assert len(runs) == 24 + np.count_nonzero(np.diff(cells))
    assert (from_runs(runs, 24) == cells).all()


@seeded
@given(st.integers(0, 2**32), st.integers(1, 24), st.integers(1, 24))
def test_a_mask_no_larger_than_the_grid_returns_exactly(seed, height, width):
    pixels = np.zeros((50, 60), bool)
    pixels[7 : 7 + height, 11 : 11 + width] = np.random.default_rng(seed).random((height, width)) < 0.5
    pixels[7, 11] = True
    shape = mask_shape("a", pixels)
    (found,) = round_trip([shape], (60, 50))
    assert (found.mask == pixels).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_whole_image_grid_is_a_max_pool(seed):
    pixels = np.random.default_rng(seed).random((72, 120)) < 0.02
    (found,) = round_trip([mask_shape("a", pixels)], (120, 72), WHOLE)
    assert (found.mask == pixels.reshape(24, 3, 24, 5).any((1, 3)).repeat(3, 0).repeat(5, 1)).all()


@pytest.mark.parametrize("vocabulary", [BOXED, WHOLE])
def test_a_road_one_pixel_wide_survives(vocabulary):
    pixels = np.zeros((333, 500), bool)
    pixels[np.arange(333), np.arange(333) + 90] = True
    (found,) = round_trip([mask_shape("road", pixels)], (500, 333), vocabulary)
    # Where the road passes a cell's very corner, the box's rounding to bins may move a pixel out.
    assert found.mask[pixels].mean() > 0.97 and found.mask.mean() < 0.15


def test_an_empty_mask_and_a_malformed_one_differ():
    def outcome(runs):
        body = [WHOLE.run_id(*run) for run in runs]
        parsed = parse([WHOLE.shape_starts["mask"], *body, WHOLE.shape_end], WHOLE, (48, 48))
        return len(parsed.shapes), parsed.malformed

    assert outcome([(True, 24)] * 24) == (1, 0)
    assert outcome([(False, 24)] * 24) == (0, 0)
    assert outcome([(True, 24)] * 23) == (0, 1)
    assert outcome([(True, 20), (False, 5), (True, 23)] + [(True, 24)] * 22) == (0, 1)


def test_an_answer_cut_short_keeps_its_whole_shapes():
    shapes = [Shape("ship", "box", (1, 2, 3, 4)), Shape("ship", "rotated_box", (5, 1, 9, 5, 5, 9, 1, 5))]
    parsed = parse(encode_shapes(shapes, BOXED, (10, 10))[:-4], BOXED, (10, 10))
    assert [shape.kind for shape in parsed.shapes] == ["box"] and parsed.malformed == 1


def test_labels_hold_for_the_shapes_that_follow_and_order_is_canonical():
    places = [("tank", 1), ("ship", 7), ("ship", 3)]
    shapes = reading_order(Shape(label, "point", (5, y)) for label, y in places)
    assert encode_shapes(shapes, BOXED, (10, 10)).count("ship") == 1
    found = [(shape.label, int(shape.coordinates[1])) for shape in round_trip(shapes, (10, 10))]
    assert found == [("ship", 3), ("ship", 7), ("tank", 1)]


def test_a_score_is_its_openings_times_the_mean_of_its_coordinates():
    pieces = encode_shapes([Shape("a", "point", (1, 1)), Shape("a", "point", (2, 2))], BOXED, (10, 10))
    confidences = [0.5, 1, 1, 0.8, 0.25, 1, 1, 0.6, 0.9, 0.9, 1]
    scores = [shape.score for shape in parse(pieces, BOXED, (10, 10), confidences).shapes]
    assert scores == pytest.approx([0.5 * 0.8 * 0.5, 0.6 * 0.9])


@seeded
@given(st.lists(st.sampled_from([500, 900, 1499, *range(1500, 1510), 1554, "ship", " "]), max_size=40))
def test_any_tokens_parse_to_shapes_inside_the_image(pieces):
    parsed = parse(pieces, BOXED, (30, 20))
    opened = sum(piece in BOXED.shape_starts.values() for piece in pieces)
    assert len(parsed.shapes) + parsed.malformed == opened
    assert all((shape.corners >= 0).all() and (shape.corners <= (30, 20)).all() for shape in parsed.shapes)
