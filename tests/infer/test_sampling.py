import jax
import numpy as np
import pytest

from eov_jax.errors import EovError
from eov_jax.infer.requests import ends_in_loop
from eov_jax.infer.sampling import Dials, Sampling, choose

DRAWS = 2000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [
        (0, 0, 1),
        (1, 0, 1),
        (0.5, 0, 1),
        (2, 5, 1),
        (1, 0, 0.7),
        (1.5, 8, 0.6),
        (1, 1, 1),
        (1, 0, 0),
        (1, 99, 1),
    ],
)
def test_tokens_come_with_the_probabilities_that_sorting_gives(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 40)
    logits[[0, 7, 39]] = -np.inf
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order] - logits.max()) / max(temperature, 1e-3))
    count = min(np.searchsorted(np.cumsum(weights) / weights.sum(), top_p) + 1, len(order))
    expected = np.zeros(40)
    expected[order[:count]] = weights[:count] / weights[:count].sum()

    dials = Dials(*(np.full(DRAWS, value) for value in (float(temperature), top_k, float(top_p))))
    tokens = jax.jit(choose)(np.tile(logits, (DRAWS, 1)), dials, np.linspace(0, 1, DRAWS))
    shares = np.bincount(tokens, minlength=40) / DRAWS
    np.testing.assert_allclose(shares, expected, atol=2 / DRAWS)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 2}, {"top_k": -1}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(EovError, match=next(iter(setting))):
        Sampling(**setting)


def test_loops_are_told_from_masks_and_dense_boxes():
    runs = range(2000, 2048)
    square = [1, 10, 11, 12, 13, *[2003, 2030, 2010] * 24, 2]
    boxes = [token for x in range(30) for token in (3, 100 + x, 50, 110 + x, 60, 2)]
    for tokens in ([], [5], square, square[:60], boxes, [7] * 5):
        assert not ends_in_loop(tokens, runs)
    for tokens in (
        boxes + boxes[:6] * 5,
        boxes + boxes[:6] * 5 + [3, 100],
        square * 4 + square[:40],
        [9] + [7] * 30,
    ):
        assert ends_in_loop(tokens, runs)
