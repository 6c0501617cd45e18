import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from eov_jax.errors import EovError
from eov_jax.infer.sampling import Sampling
from eov_jax.infer.service import Service, Turn
from tests.answering import toy_model

IMAGES = list(np.random.default_rng(0).integers(0, 256, (6, 20, 28, 3), np.uint8))


@pytest.fixture
def service():
    service = Service(toy_model())
    yield service
    service.close()


def converse(service, turns, **options):
    events, pieces = queue.Queue(), []
    service.submit(turns, events.put, **options)
    while isinstance(event := events.get(timeout=120), str):
        pieces.append(event)
    return pieces, event


def test_streams_from_many_threads_join_to_the_answers_of_ask(service):
    def client(seed):
        turn = Turn("user", [service.model.open(IMAGES[seed % 6]), "Detect all ships."])
        return converse(service, [turn], max_tokens=60, sampling=Sampling(1.0, seed=seed))

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(client, range(16)))
    assert service.model.engine.counts["pictures"] == 6
    assert max(len(pieces) for pieces, _ in results) > 5
    for seed, (pieces, answer) in enumerate(results):
        alone = service.model.ask(
            IMAGES[seed % 6], "Detect all ships.", max_tokens=60, temperature=1, seed=seed
        )
        assert "".join(pieces) == answer.text == alone.text


def test_a_later_turn_pays_only_for_its_new_picture(service):
    first, second = map(service.model.open, IMAGES[:2])
    turns = [
        Turn("user", [first, "Describe the image."]),
        Turn("assistant", ["A tank."]),
        Turn("user", ["And", second]),
    ]
    converse(service, turns[:1], max_tokens=8)
    _, answer = converse(service, turns, max_tokens=8)
    assert service.model.engine.counts["pictures"] == 2
    fresh = Service(toy_model())
    assert converse(fresh, turns, max_tokens=8)[1].tokens == answer.tokens
    assert (
        converse(fresh, [*turns[:2], Turn("user", ["And", first])], max_tokens=8)[1].tokens != answer.tokens
    )
    fresh.close()


def test_a_listener_that_fails_cancels_only_its_own_request(service):
    def gone(event):
        raise ConnectionError

    request = service.submit([Turn("user", ["Hello"])], gone, max_tokens=1000)
    _, answer = converse(service, [Turn("user", ["Hello"])], max_tokens=40)
    service.close()
    assert len(answer.tokens) == 40
    assert request.cancelled and request.finished and len(request.tokens) < 40


def test_a_failed_step_is_reported_and_the_service_goes_on(service, monkeypatch):
    turns = [Turn("user", [service.model.open(IMAGES[0]), "Hello"])]
    before = converse(service, turns, max_tokens=8)[1]
    with monkeypatch.context() as patch:
        patch.setattr(service.model.engine, "_burst", lambda *_: 1 / 0)
        assert isinstance(converse(service, turns)[1], ZeroDivisionError)
    assert converse(service, turns, max_tokens=8)[1].tokens == before.tokens


def test_a_bad_conversation_is_refused_at_once(service):
    with pytest.raises(EovError, match="must end in a question"):
        service.submit([Turn("user", ["Hello"]), Turn("assistant", ["Hi"])], print)
