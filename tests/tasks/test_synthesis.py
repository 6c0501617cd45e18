import base64
import io
import json
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from PIL import Image
from typer.testing import CliRunner

from eov_jax.cli.main import app
from eov_jax.data.endpoint import Budget, Endpoint, RequestFailed
from eov_jax.data.records import Object, Record, write_records
from eov_jax.data.sources import open_source
from eov_jax.data.synthesis.journal import Journal
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media
from tests.mock_endpoint import MockEndpoint, Raw, completion

RECORDS = 8
KEY = "sk-test-0123456789"


@pytest.fixture
def folder(tmp_path):
    """Record n has n + 2 ships."""
    Image.new("RGB", (64, 48), "navy").save(tmp_path / "sea.png")
    records = (
        Record(
            media=(Media(path="sea.png", size=(64, 48)),),
            objects=[Object(label="ship", box=(5 * i, 2, 5 * i + 4, 9)) for i in range(n + 2)],
        )
        for n in range(RECORDS)
    )
    write_records(tmp_path / "ships.jsonl", records)
    return tmp_path


def truthful(request):
    if request["pictures"]:
        return "Yes."
    ships = request["prompt"].split("- ")[1].split()[0]
    if "Question:" in request["prompt"]:
        return f"Question: Is it busy?\nAnswer: It is, because {ships} ships wait."
    return f"{ships} ships at sea."


def arguments(folder, server, *options):
    paths = [folder / "ships.jsonl", "--out", folder / "text.jsonl"]
    return ["data", "synthesize", *map(str, [*paths, "--url", server.url, "--model", "scribe", *options])]


def synthesize(*given):
    return CliRunner().invoke(app, arguments(*given), catch_exceptions=False).stdout


def rejects(folder):
    return [json.loads(line) for line in (folder / "text.rejects.jsonl").read_text().splitlines()]


def assert_complete(folder):
    written = list(open_source(folder / "text.jsonl"))
    assert [record.captions for record in written] == [(f"{n + 2} ships at sea.",) for n in range(RECORDS)]
    for n, record in enumerate(written):
        ((_, answer),) = record.conversations
        assert (answer.content, answer.task) == (f"It is, because {n + 2} ships wait.", "reason")
        assert record.written_by == "scribe"
    assert rejects(folder) == [] and not list(folder.glob(".*"))


def test_a_run_writes_checks_and_is_not_paid_twice(folder):
    with MockEndpoint(truthful) as server:
        assert "At most 32 requests" in synthesize(folder, server, "--dry-run")
        assert not server.requests and not list(folder.glob("text*"))
        synthesize(folder, server)
        assert_complete(folder)
        assert "At most 0 requests" in synthesize(folder, server, "--dry-run")
        synthesize(folder, server)
        assert_complete(folder)
    assert len(server.requests) == 32
    (uri,) = next(request["pictures"] for request in server.requests if request["pictures"])
    assert Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).size == (64, 48)


def test_rejects_are_kept_with_their_reasons(folder):
    script = {
        "2": "9 ships at sea.",
        "3": completion("3 ships at", "length"),
        "4": completion(None),
        "5": "Ships at sea.",
        "6": "Ships at sea!",
        "7": "7 red ships.",
        "8": "8 odd ships.",
    }

    def reply(request):
        if request["pictures"]:
            return "No." if "red" in request["prompt"] else "Perhaps" if "odd" in request["prompt"] else "Yes"
        return script.get(truthful(request).split()[0]) or truthful(request)

    with MockEndpoint(reply) as server:
        assert "6 rejected" in synthesize(folder, server, "--questions", 0)
    assert [record.captions for record in open_source(folder / "text.jsonl")] == [
        ("Ships at sea.",),
        ("9 ships at sea.",),
    ]
    assert [(row["id"], row["reason"]) for row in rejects(folder)] == [
        ("0", "count: it says 9 ships, but there are 2"),
        ("1", "form: the reply was cut at the limit of tokens"),
        ("2", "form: the reply is not one caption in the form asked for"),
        ("4", "repeat: an earlier record has this text"),
        ("5", "checker: 'No.'"),
        ("6", "checker: no verdict in 'Perhaps'"),
    ]
    assert rejects(folder)[0]["reply"] == "9 ships at sea."


def test_it_survives_rate_limits_time_outs_and_malformed_replies(folder):
    faults = [Raw(429), Raw(500), Raw(200, "<html>"), Raw(200, '{"choices": []}'), Raw(200, "[]"), None]
    attempts, done = Counter(), threading.Event()

    def reply(request):
        attempts[request["prompt"]] += 1
        if attempts[request["prompt"]] == 1 and faults:
            return faults.pop() or (done.wait(10) and "too late") or "too late"
        return truthful(request)

    with MockEndpoint(reply) as server:
        synthesize(folder, server, "--timeout", 1, "--concurrency", 8)
        done.set()
    assert_complete(folder)
    assert not faults and len(attempts) == 32 and attempts.total() >= 38


def test_records_that_the_server_refuses_do_not_hold_up_the_rest(folder):
    def reply(request):
        return truthful(request) if "9 ships" in request["prompt"] else Raw(400, '{"error": "filtered"}')

    with MockEndpoint(reply) as server:
        synthesize(folder, server, "--concurrency", 1)
    assert [record.id for record in open_source(folder / "text.jsonl")] == ["7"]
    assert len(rejects(folder)) == 14 and all("refused" in row["reason"] for row in rejects(folder))


def test_the_budget_stops_a_run_and_the_next_finishes_it(folder):
    with MockEndpoint(truthful) as server:
        with pytest.raises(EovError, match="unfinished: the budget of 13 requests is spent"):
            synthesize(folder, server, "--budget", 13)
        assert len(server.requests) == 13
        synthesize(folder, server)
    assert_complete(folder)
    assert len(server.requests) == 32


def test_a_kill_loses_only_the_requests_under_way(folder):
    waiting, killed, answered = threading.Semaphore(0), threading.Event(), []

    def reply(request):
        if len(answered) >= 11 and not killed.is_set():
            waiting.release()
            killed.wait(60)
            return "never read"
        answered.append(request["prompt"])
        return truthful(request)

    with MockEndpoint(reply) as server:
        command = [sys.executable, "-c", "from eov_jax.cli.main import main; main()"]
        with subprocess.Popen([*command, *arguments(folder, server, "--concurrency", 2)]) as process:
            both_wait = waiting.acquire(timeout=60) and waiting.acquire(timeout=60)
            process.kill()
        killed.set()
        assert both_wait and not (folder / "text.jsonl").exists()
        synthesize(folder, server)
    assert_complete(folder)
    assert len(answered) == len(set(answered)) == 32


def test_the_key_goes_to_the_writer_alone_and_into_no_output(folder, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caplog.set_level("DEBUG", "eov_jax")
    refusal = Raw(401, json.dumps({"error": {"message": f"Incorrect key {KEY}"}}))
    with MockEndpoint(lambda _: refusal) as server, pytest.raises(EovError, match="answered 401") as error:
        synthesize(folder, server, "--concurrency", 1)
    assert [request["key"] for request in server.requests] == [KEY]  # it is not tried again
    assert KEY not in str(error.value) + caplog.text
    assert not any(KEY.encode() in path.read_bytes() for path in folder.iterdir())

    with MockEndpoint(truthful) as writer, MockEndpoint(truthful) as checker:
        synthesize(folder, writer, "--checker-url", checker.url, "--checker-model", "eye")
    assert {(r["key"], r["model"], len(r["pictures"])) for r in writer.requests} == {(KEY, "scribe", 0)}
    assert {(r["key"], r["model"], len(r["pictures"])) for r in checker.requests} == {("none", "eye", 1)}


def test_files_of_others_and_a_journal_in_use_are_left_alone(folder):
    (folder / "text.jsonl").write_text("mine")
    with MockEndpoint(truthful) as server:
        with pytest.raises(EovError, match="choose another --out"):
            synthesize(folder, server)
        journal = Journal(folder / "text.journal.sqlite")
        with pytest.raises(EovError, match="another run is using it"):
            synthesize(folder, server)
        journal.close()
    assert (folder / "text.jsonl").read_text() == "mine" and not server.requests


def test_concurrency_is_bounded_and_results_keep_their_order():
    running, most, together = [], [], threading.Barrier(3)

    def reply(request):
        running.append(1)
        most.append(len(running))
        together.wait(30)
        running.pop()
        return request["prompt"]

    with MockEndpoint(reply) as server:
        endpoint = Endpoint(server.url, "echo", concurrency=3)
        replies = endpoint.map(endpoint.complete, map(str, range(30)))
        assert [reply.text for reply in replies] == list(map(str, range(30)))
    assert max(most) == 3


def test_retries_wait_as_told_count_against_the_budget_and_end(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with MockEndpoint(lambda _: Raw(429, headers={"Retry-After": "7"})) as server:
        endpoint = Endpoint(server.url, "busy", retries=2, budget=Budget(100))
        for _ in range(9):
            with pytest.raises(RequestFailed, match="answered 429"):
                endpoint.complete("Hello")
    assert len(server.requests) == endpoint.budget.spent == 15 and waits == [7] * 10
    assert endpoint.halted.startswith("5 requests in a row failed")


@pytest.mark.parametrize("url", ["localhost:8000", "http://me:secret@localhost/v1", "http://localhost:port"])
def test_a_bad_address_is_refused_without_being_repeated(url):
    with pytest.raises(EovError, match="address must be like") as error:
        Endpoint(url, "any")
    assert "secret" not in str(error.value)
