import json

import pytest
from typer.testing import CliRunner

from eov_jax.cli.main import app
from eov_jax.errors import EovError
from tests.mock_endpoint import MockEndpoint, Raw


def save(folder, task, pairs):
    rows = ({"dataset": "set", "task": task, "truth": truth, "answer": answer} for truth, answer in pairs)
    (folder / "predictions.jsonl").write_text("\n".join(map(json.dumps, rows)))


def run(folder, *options):
    arguments = ["score", str(folder / "predictions.jsonl"), "--out", str(folder), *options]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    (scores,) = json.loads((folder / "scores.json").read_text()).values()
    return scores


def answer_in(request):
    return json.loads(request["prompt"].splitlines()[-1])["answer"]


def test_ratings_are_kept_and_failures_are_left_out_and_asked_again(tmp_path):
    replies = {"same": "5", 'a "quoted"\nline': "Rating: 2.", "odd": "10 out of 10"}
    save(tmp_path, "reason", [("truth", answer) for answer in replies])
    with MockEndpoint(lambda request: replies[answer_in(request)]) as server:
        options = "--judge", server.url, "--judge-model", "judge"
        scores = run(tmp_path, *options)
        assert (scores["rating"], scores["unjudged"], scores["judge"]) == (3.5, 1, "judge")
        assert run(tmp_path) == scores
        replies["odd"] = "2"
        scores = run(tmp_path, *options)
    assert (scores["rating"], scores["unjudged"], len(server.requests)) == (3, 0, 4)


def test_a_lenient_protocol_asks_only_what_its_rule_leaves_open(tmp_path):
    save(tmp_path, "vqa", [("car", "a car"), ("yes", "sure"), ("car", "vehicle"), ("car", "tree")])
    with MockEndpoint(lambda request: str(int(answer_in(request) == "vehicle"))) as server:
        scores = run(tmp_path, "--protocol", "vrsbench", "--judge", server.url, "--judge-model", "judge")
    assert sorted(map(answer_in, server.requests)) == ["tree", "vehicle"]
    assert (scores["lenient_accuracy"], scores["unjudged"]) == (0.5, 0)


def test_a_judge_that_refuses_is_an_error_and_the_other_scores_are_written(tmp_path):
    save(tmp_path, "caption", [("a port", "a port")])
    with MockEndpoint(lambda request: Raw(401)) as server, pytest.raises(EovError, match="did not finish"):
        run(tmp_path, "--judge", server.url, "--judge-model", "judge")
    scores = json.loads((tmp_path / "scores.json").read_text())["set/caption"]
    assert (scores["rouge_l"], scores["unjudged"], "rating" in scores) == (1, 1, False)
