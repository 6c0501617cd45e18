"""Minute models of both families."""

from functools import cache

import numpy as np

from eov_jax.config import AcsaConfig, DecoderConfig, EncoderConfig, ModelConfig, PixelConfig, SlisConfig
from eov_jax.model.initial import generator
from eov_jax.model.network import weight_shapes
from eov_jax.prompt.templates import learn_tokenizer, with_spatial_tokens
from eov_jax.slis.vocabulary import Vocabulary

FAMILIES = ("qwen3_vl", "idefics3")
_TEXTS = ["Detect all ships. Locate the tank. Segment the plane. Classify the scene. Describe the image."] * 9


@cache
def toy_tokenizer(family="qwen3_vl", slis=True):
    if not slis:
        return learn_tokenizer(family, _TEXTS, 320)
    words = toy_tokenizer(family, False)
    return with_spatial_tokens(words, Vocabulary(words.get_vocab_size()))


def toy_config(family="qwen3_vl", slis=True, acsa=True, deepstack=True, **changes):
    qwen = family == "qwen3_vl"
    token_count = toy_tokenizer(family, slis).get_vocab_size()
    config = ModelConfig(
        family=family,
        encoder=EncoderConfig(
            width=32,
            depth=3,
            heads=2,
            mlp_width=48,
            patch=4,
            frames=2 if qwen else 1,
            merge=2,
            position_side=5 if qwen else 4,
            taps=(0, 1, 2),
        ),
        decoder=DecoderConfig(
            width=32,
            depth=3,
            heads=4,
            kv_heads=2,
            head_width=16 if qwen else 8,
            mlp_width=48,
            vocab_size=-(-token_count // 128) * 128 if slis else token_count,
            tied=qwen,
            rope_theta=100.0,
            mrope_sections=(4, 2, 2) if qwen else None,
        ),
        pixels=PixelConfig(min_area=64, max_area=24 * 24, video_min_area=128)
        if qwen
        else PixelConfig(min_area=256, max_area=256, square=True, resample="lanczos"),
        token_count=token_count,
        deepstack=deepstack,
        acsa=AcsaConfig(rank=4, heads=2) if acsa else None,
        slis=SlisConfig(first_id=toy_tokenizer(family, False).get_vocab_size()) if slis else None,
    )
    return config.model_copy(update=changes)


def random_params(config, seed=0):
    """Non-zero everywhere, gains and biases too, so that no part can hide."""
    params = {}
    for name, shape in weight_shapes(config).items():
        std = shape[0] ** -0.5 if name.endswith(".kernel") else 0.3
        params[name] = (generator(name, seed).normal(name.endswith(".scale"), std, shape)).astype(np.float32)
    return params
