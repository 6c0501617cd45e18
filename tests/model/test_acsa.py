import jax
import numpy as np
import pytest

from eov_jax.model.attention import Visibility
from eov_jax.model.compute import Compute
from eov_jax.model.encoder import Features
from eov_jax.model.initial import spatial_embeddings
from eov_jax.model.network import assemble
from eov_jax.slis.vocabulary import Vocabulary
from tests.models import random_params, toy_config


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def acsa_by_the_formulas(params, last, taps, heads):
    """For one picture."""
    w = {
        name.removeprefix("acsa.").removesuffix(".kernel"): np.float64(value)
        for name, value in params.items()
    }
    fused = 0
    for s, tap in enumerate(taps):
        q = last @ w["query"] + w["query_biases"][s]
        k = tap @ w[f"keys.{s}.down"] @ w[f"keys.{s}.up"]
        v = tap @ w[f"values.{s}.down"] @ w[f"values.{s}.up"]
        per_head = zip(*(np.split(x, heads, axis=1) for x in (q, k, v)), strict=True)
        attended = np.hstack([softmax(q @ k.T / np.sqrt(q.shape[1])) @ v for q, k, v in per_head])
        fused = fused + softmax(w["scale_logits"])[s] * attended
    z = fused @ w["output"]
    normed = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-6)
    return last + normed * w["norm.scale"] + w["norm.bias"]


def test_acsa_equals_its_formulas_within_each_picture():
    config = toy_config()
    params = random_params(config)
    last, *taps = np.random.default_rng(0).standard_normal((4, 1, 24, 32), np.float32)
    segments = np.repeat([1, 2, 0], [12, 8, 4])[None]

    @jax.jit
    def acsa(params):
        return assemble(config, params).acsa(Features(last, taps), Visibility(segments), Compute())

    for picture in (segments == 1, segments == 2):
        expected = acsa_by_the_formulas(params, last[picture], [tap[picture] for tap in taps], 2)
        np.testing.assert_allclose(acsa(params)[picture], expected, atol=1e-5)


@pytest.mark.parametrize(("smooth", "least", "most"), [(True, 0.99, 1.0), (False, -0.1, 0.1)])
def test_neighbouring_bins_start_alike_only_in_a_smooth_start(smooth, least, most):
    bins = spatial_embeddings(Vocabulary(0), 128, smooth, np.random.default_rng(0))[:1000]
    bins /= np.linalg.norm(bins, axis=1, keepdims=True)
    assert least < (bins[1:] * bins[:-1]).sum(1).mean() < most
    assert (bins[500:] * bins[:500]).sum(1).mean() < 0.3
