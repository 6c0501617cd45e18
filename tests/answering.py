"""Toy models that answer, seeded inquiries, and the uncached forward pass that checks them."""

from functools import cache, partial

import jax
import numpy as np

from eov_jax.infer.answers import Inquiry
from eov_jax.infer.model import Model
from eov_jax.model.compute import Compute
from eov_jax.model.network import Tokens, assemble
from eov_jax.prompt.messages import Message, Panel
from eov_jax.prompt.strips import fill_strips
from tests.models import random_params, toy_config, toy_tokenizer

_WORDS = ["Detect", "all", "ships.", "Locate", "the", "tank.", "Segment", "plane", "é", "7"]
_LENGTH, _STRIPS = 256, 4


def toy_model(family="qwen3_vl", slis=True, **options):
    """A fresh engine; models with the same options share what is compiled."""
    config = toy_config(family, slis)
    config = config.model_copy(update={"decoder": config.decoder.model_copy(update={"tied": False})})
    params = random_params(config)
    # Sharp attention and strong inputs, so that an answer wanders and depends on all of its prompt.
    for name in params:
        if name.startswith("decoder.") and name.endswith(("embedding", "query.kernel", "query_norm.scale")):
            params[name] *= 3
    return Model(config, toy_tokenizer(family, slis), params, **{"cache_tokens": 2048, **options})


def random_inquiry(rng, pictures=None, questions=None):
    count = rng.integers(4) if pictures is None else pictures
    pixels = [rng.integers(0, 256, (*rng.integers(6, 60, 2), 3), np.uint8) for _ in range(count)]
    panels = [Panel(image.shape[1::-1]) for image in pixels]
    texts = [
        " ".join(rng.choice(_WORDS, rng.integers(1, 12))) for _ in range(questions or rng.integers(1, 4))
    ]
    size = panels[0].size if panels else (1, 1)
    return Inquiry(panels, pixels, size, [[Message("user", (text,))] for text in texts])


def random_inquiries(seed, count, **options):
    rng = np.random.default_rng(seed)
    return [random_inquiry(rng, **options) for _ in range(count)]


def tokens_of(model, inquiries, *options):
    return [[list(answer.tokens) for answer in answers] for answers in model.answer(inquiries, *options)]


def uncached_logits(model, request, patches):
    """The training path's logits for each token of a finished request's answer."""
    ids, positions = request.sequence()
    padding, length = _LENGTH - len(ids), model.prompter.strip_length
    strips = fill_strips(
        patches, range(0, len(patches) * length, length), _STRIPS, length, model.config.encoder
    )
    block = model.config.encoder.merge**2
    places = [n * length // block + np.arange(len(one.pixels) // block) for n, one in enumerate(patches)]
    visual_index = np.full(_LENGTH, -1)
    visual_index[np.flatnonzero(request.prompt.visual)] = np.concatenate([[], *places])
    row = Tokens(
        np.pad(ids, (0, padding)),
        np.pad(positions, ((0, padding), (0, 0))),
        visual_index,
        (np.arange(_LENGTH) < len(ids)).astype(int),
        np.zeros(_LENGTH, int),
    )
    logits = _forward(model.config)(model.params, strips, jax.tree.map(lambda x: x[None], row))
    return np.asarray(logits, np.float64)[len(request.prompt.ids) - 1 : len(ids) - 1]


@cache
def _forward(config):
    def forward(config, params, strips, tokens):
        network, compute = assemble(config, params), Compute()
        visual = network.visual_tokens(network.encoder(strips, compute), strips.segments, compute)
        visual = [each.reshape(1, -1, each.shape[-1]) for each in visual]
        return network.decoder.logits(network(visual, tokens, compute))[0]

    return jax.jit(partial(forward, config))
