import logging
from dataclasses import replace

import jax
import numpy as np
import pytest

from eov_jax.config import MeshConfig
from eov_jax.errors import EovError
from eov_jax.infer.model import Model
from eov_jax.infer.sampling import Sampling
from eov_jax.prompt.messages import Message, Panel
from eov_jax.sharding.mesh import make_mesh
from eov_jax.slis.codec import parse
from tests.answering import random_inquiries, tokens_of, toy_model, uncached_logits
from tests.models import toy_config


@pytest.fixture
def model():
    return toy_model()


@pytest.mark.parametrize(("family", "slis"), [("qwen3_vl", True), ("idefics3", False)])
def test_cached_decoding_equals_the_full_forward_pass(family, slis):
    model = toy_model(family, slis)
    inquiries = [random_inquiries(count, 1, pictures=count, questions=2)[0] for count in range(4)]
    frames = [inquiries[1].pixels[0][::step] for step in (1, -1, 1)]
    video = [Panel(inquiries[1].size, seconds=second) for second in range(3)]
    inquiries.append(replace(inquiries[1], panels=video, pixels=frames))
    requests = [request for inquiry in inquiries for request in model.requests(inquiry, 80)]
    patches = [[prefix.patches for prefix in request.prefixes] for request in requests]
    list(model.complete([requests]))

    assert len({tuple(request.tokens) for request in requests}) == len(requests)
    for request, shown in zip(requests, patches, strict=True):
        logits = uncached_logits(model, request, shown)
        probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        coordinates = model.prompter.vocabulary.coordinates if slis else ()
        expected = [
            row[
                [near for near in coordinates if abs(near - token) <= 20] if token in coordinates else token
            ].sum()
            for row, token in zip(probabilities, request.tokens, strict=True)
        ]
        np.testing.assert_allclose(request.confidences, expected, rtol=2e-4)
        if not slis:
            assert request.tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 50, 0.95, seed=3)])
def test_the_same_tokens_alone_in_a_batch_and_with_a_reused_prefix(sampling):
    inquiries = random_inquiries(0, 24)
    alone = [
        [
            tokens_of(toy_model(), [replace(one, conversations=[turns])], 12, sampling)[0][0]
            for turns in one.conversations
        ]
        for one in inquiries[:6]
    ]
    model = toy_model()
    batched = tokens_of(model, inquiries, 12, sampling)
    assert batched[:6] == alone
    pictures = sum(len(inquiry.panels) for inquiry in inquiries)
    assert model.engine.counts["pictures"] == pictures
    assert tokens_of(model, inquiries[::-1], 12, sampling) == batched[::-1]
    assert model.engine.counts["pictures"] == pictures


def test_the_same_tokens_on_eight_devices(model):
    inquiries = random_inquiries(1, 20)
    spread = toy_model(mesh=make_mesh(MeshConfig(data=2, fsdp=2, tensor=2), toy_config()), rows=4)
    assert tokens_of(spread, inquiries, 12) == tokens_of(model, inquiries, 12)
    assert spread.engine.counts["pictures"] == model.engine.counts["pictures"]
    assert spread.engine._pools[0].keys.addressable_shards[0].data.shape[:2] == (1, 1)


def test_a_full_cache_delays_answers_and_changes_none(model):
    inquiries, sampling = random_inquiries(2, 40, questions=1), Sampling(1.0)
    crowded = tokens_of(model, inquiries, 150, sampling)
    prompts = sum(len(model.requests(inquiry, 1)[0].prompt.ids) for inquiry in inquiries)
    assert model.engine.counts["prefilled"] > prompts  # some gave their slots up, and were prefilled again
    assert crowded == [
        tokens for n in range(0, 40, 4) for tokens in tokens_of(model, inquiries[n : n + 4], 150, sampling)
    ]
    assert [lane.available for lane in model.engine._lanes] == [2048]


def test_a_prefix_is_shared_only_if_all_before_it_is_the_same(model):
    (first,) = random_inquiries(3, 1, pictures=2, questions=1)
    system = [[Message("system", ("Be brief.",)), *first.conversations[0]]]
    others = (
        replace(first, pixels=[255 - first.pixels[0], first.pixels[1]]),
        replace(first, conversations=system),
    )
    later = replace(first, pixels=[first.pixels[0], 255 - first.pixels[1]])
    together = tokens_of(model, [first, *others, later], 8)
    assert model.engine.counts["pictures"] == 2 + 2 + 2 + 1
    assert together == [tokens_of(toy_model(), [one], 8)[0] for one in (first, *others, later)]


def test_nothing_compiles_after_warm_up(model, caplog):
    model.engine.warm_up()
    inquiries = random_inquiries(4, 200, questions=1)
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        for start, stop in ((0, 1), (1, 4), (4, 20), (20, 200)):
            tokens_of(model, inquiries[start:stop], stop % 7 + 1, Sampling(start % 2))
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1)
        assert caplog.records


def test_sampled_answers_all_parse(model):
    vocabulary, kinds = model.prompter.vocabulary, []
    (inquiry,) = random_inquiries(5, 1, pictures=1, questions=1)
    groups = (
        model.requests(inquiry, 24 if seed >= 24 else 300, Sampling(1.0, seed=seed)) for seed in range(1000)
    )
    for (answer,) in model.complete(groups):
        pieces = [token if token in vocabulary.ids else "word" for token in answer.tokens]
        begun = sum(piece in vocabulary.shape_starts.values() for piece in pieces)
        cut = begun - pieces.count(vocabulary.shape_end)
        assert parse(pieces, vocabulary, inquiry.size).malformed == cut <= answer.truncated
        assert len(answer.objects) == begun - cut
        assert all(0 < shape.score < 1 for shape in answer.objects)
        kinds += [shape.kind for shape in answer.objects]
    assert len(kinds) > 100 and set(kinds) == {"box", "rotated_box", "point", "mask"}


def test_inquiries_are_read_lazily_and_an_abandoned_stream_frees_its_rows(model):
    source = iter(random_inquiries(6, 400, pictures=0, questions=1))
    stream = model.answer(source, 4)
    next(stream)
    stream.close()
    assert len(list(source)) > 100
    model.engine.step()
    assert (model.engine.waiting, model.engine.running) == (0, 0)


def test_a_long_prompt_is_refused_by_name(model):
    (inquiry,) = random_inquiries(7, 1, pictures=1)
    long = replace(inquiry, conversations=[[Message("user", ("7" * 2048,))]], name="ships.jsonl:4")
    with pytest.raises(EovError, match=r"ships.jsonl:4: the prompt has 2,0\d\d tokens.* limit is 2,048"):
        list(model.answer([long]))


def test_an_answer_stops_at_the_limit_of_the_cache(model):
    answer = model.ask(None, "7" * 2030)
    assert answer.truncated and answer.prompt_tokens + len(answer.tokens) == 2048


def test_damaged_weights_are_reported(model):
    params = model.params | {"decoder.norm.scale": np.full(32, np.nan, np.float32)}
    with pytest.raises(EovError, match="not finite"):
        Model(model.config, model.prompter.tokenizer, params, cache_tokens=2048).ask(None, "Hello")


def test_ask_takes_regions_and_says_when_it_shrinks(model, caplog):
    image = np.zeros((300, 400, 3), np.uint8)
    plain, region = model.ask(image, ["What is ", "What is <region>1, 2, 30, 40</region>"], max_tokens=1)
    assert region.prompt_tokens == plain.prompt_tokens + 6
    assert "400 x 300 pixels and was shrunk 18 times" in caplog.text and "scan" in caplog.text
    with pytest.raises(EovError, match="not empty"):
        model.ask(image, " ")
