import json
import os
import re
import subprocess
import sys

import portpicker
import pytest

from eov_jax.config import WindowConfig
from eov_jax.data.importers.job import Job
from eov_jax.data.importers.run import import_records
from eov_jax.data.simulator import write_simulated
from eov_jax.data.sources import open_source
from eov_jax.data.tasks.names import TASKS
from eov_jax.errors import EovError
from eov_jax.evaluate.run import Scoring, evaluate, rescore
from eov_jax.evaluate.scores import SCORERS, format_scores, metrics_of
from eov_jax.infer.answers import Answer
from eov_jax.weights.folder import save_model
from tests.models import random_params, toy_config, toy_tokenizer
from tests.parrot import Parrot


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return {path.stem: str(path) for path in write_simulated(tmp_path_factory.mktemp("scenes"), 8, seed=1)}


@pytest.fixture(scope="module")
def perfect(simulated, tmp_path_factory):
    out, paths = tmp_path_factory.mktemp("perfect"), list(simulated.values())
    log = out / "metrics.jsonl"
    rows = [{"step": step, "stage": 1 + step // 30, "loss": 5 / step} for step in range(1, 60)]
    log.write_text("\n".join(map(json.dumps, [*rows, {"step": 59, "val_loss": 0.2}])))
    return out, evaluate(Parrot(paths, TASKS), paths, out, log, tasks=TASKS)


def path_of(simulated, modality):
    return next(path for name, path in simulated.items() if name.endswith(modality))


def test_every_task_has_a_scorer():
    assert set(SCORERS) == set(TASKS)


def test_perfect_answers_score_the_maximum_through_the_token_path(perfect):
    _, scores = perfect
    assert len({name.split("/")[1] for name in scores}) >= 23
    for name, entry in scores.items():
        headline = metrics_of(entry)[0]
        # A mask loses a little to its grid; a test on real masks below holds the stated ceiling.
        least = 0.85 if name.endswith(("change_mask", "segment", "segment_semantic")) else 1 - 1e-9
        assert entry[headline] >= least, name
        assert entry["unparsed"] == entry["truncated"] == entry.get("count_error", 0) == 0, name
        # A rotated box's corner may lie outside the image, where no bin reaches.
        assert entry.get("dota_ap", entry.get("ap@0.5:0.95", 1)) == pytest.approx(1), name


@pytest.mark.parametrize(
    ("labels", "ceiling"), [("ssdd/annotations/val.json", 0.92), ("nwpu_vhr10/val.json", 0.87)]
)
def test_perfect_real_masks_reach_the_ceiling_of_the_grid(sample_data, tmp_path, labels, ceiling):
    data = str(tmp_path / "real.jsonl")
    import_records("coco", Job(sample_data / labels), data, "real")
    scores = evaluate(Parrot([data], ["segment"]), [data], tmp_path, tasks=["segment"])["real/segment"]
    assert scores["found"] == 1
    assert scores["found_miou"] >= ceiling


def test_saved_predictions_give_the_same_scores(perfect, tmp_path):
    out, scores = perfect
    assert json.loads((out / "scores.json").read_text()) == scores
    assert rescore(out / "predictions.jsonl", tmp_path) == scores
    assert "<img" not in (tmp_path / "report.html").read_text()
    assert len(format_scores(scores).splitlines()) == len(scores) + 1


def test_scores_name_their_data_and_weights(perfect, simulated):
    _, scores = perfect
    hashes = {open_source(path).fingerprint for path in simulated.values()}
    assert {entry["data_hash"] for entry in scores.values()} == hashes
    assert {entry["weights_hash"] for entry in scores.values()} == {"parrot"}


def test_the_report_is_one_file(perfect):
    page = (perfect[0] / "report.html").read_text()
    assert page.count("<polyline") == 2
    assert 'class="confusion"' in page
    assert {link[:5] for link in re.findall(r'src="([^"]*)"', page)} == {"data:"}


def test_each_record_is_scored_once_and_a_limit_spreads_over_the_file(simulated, tmp_path):
    path = path_of(simulated, "optical")
    for limit, records in (None, range(8)), (3, [0, 2, 5]), (99, range(8)):
        scores = evaluate(Parrot([path], ["classify"]), [path], tmp_path, tasks=["classify"], limit=limit)
        rows = map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())
        assert [row["record"] for row in rows] == list(records)
        assert [entry["count"] for entry in scores.values()] == [len(records)]
    with pytest.raises(EovError, match="repeats the records"):
        evaluate(Parrot([path]), [path, path], tmp_path)


def test_two_hosts_score_thirteen_records_once_each(tmp_path):
    data = next(path for path in write_simulated(tmp_path, 13, seed=2) if path.stem.endswith("optical"))
    save_model(tmp_path / "toy", toy_config(), toy_tokenizer(), random_params(toy_config()))
    command = [
        sys.executable,
        "-c",
        "from eov_jax.cli.main import main; main()",
        "eval",
        tmp_path / "toy",
        data,
    ]
    command += ["--task=classify", "--max-tokens=3", "--json", "--processes=2", "--host-timeout=300"]
    command += [f"--coordinator=127.0.0.1:{portpicker.pick_unused_port()}"]
    options = {
        "env": os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    hosts = [
        subprocess.Popen([*command, f"--process-id={host}", "--out", tmp_path / f"out{host}"], **options)
        for host in range(2)
    ]
    try:
        printed = [host.communicate(timeout=400)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    assert ['"count": 13' in text for text in printed] == [True, False]
    rows = map(json.loads, (tmp_path / "out0/predictions.jsonl").read_text().splitlines())
    assert [row["record"] for row in rows] == list(range(13))
    assert not any((tmp_path / "out1").iterdir())


def test_a_model_trained_on_windows_scans(simulated, tmp_path, monkeypatch, caplog):
    path, scanned = path_of(simulated, "sar"), []

    def scan(model, scene, question, max_tokens):
        scanned.append(question)
        return Answer("None.")

    monkeypatch.setattr("eov_jax.infer.scan.scan", scan)
    model = Parrot([path], windows=WindowConfig(min_side=16, max_side=32, scan_sides=(32,)))
    with caplog.at_level("INFO", "eov_jax"):
        scores = {name.split("/")[1]: entry for name, entry in evaluate(model, [path], tmp_path).items()}
    assert set(scores) == {"classify", "detect", "segment"}
    assert scores["classify"]["accuracy"] == 1
    assert scores["detect"]["f1@0.5"] == 0
    assert scores["detect"]["scanned"] + scores["segment"]["scanned"] == len(scanned)
    assert "questions are left out" in caplog.text


def test_a_missing_image_is_named_and_nothing_is_written(simulated, tmp_path):
    data = tmp_path / "lost.jsonl"
    data.write_text('{"media": [{"path": "lost.png", "size": [8, 8]}], "labels": ["sea"]}\n')
    with pytest.raises(EovError, match=r"lost.jsonl:1: .*lost.png"):
        evaluate(Parrot([]), [str(data)], tmp_path / "out")
    assert not any((tmp_path / "out").iterdir())


def test_text_stays_text_in_the_report(tmp_path):
    markup = '"><script>alert(1)</script>'
    rows = [
        dict.fromkeys(("id", "dataset", "group", "modality", "question", "answer", "data_hash"), markup)
        | {"task": task, "truth": markup + str(index)}
        for task in ("classify", markup)
        for index in range(2)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rescore(tmp_path / "rows.jsonl", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page


@pytest.mark.parametrize(
    ("convention", "answer", "p"),
    [
        ("qwen", '```json\n[{"bbox_2d": [100, 200, 300, 400], "label": "boat"}]\n```', 1),
        ("geochat", "<p>a boat</p> {<15><10><25><50>|<90>}", 1),
        ("pixels", "It is at [20, 20, 60, 40].", 1),
        ("0-100", "It is at [20, 20, 60, 40].", 0),
        ("qwen", '[{"bbox_2d": [100, 200,', 0),
    ],
)
def test_another_models_boxes_are_read_by_a_declared_convention(tmp_path, convention, answer, p):
    truth = {"objects": [{"label": "ship", "kind": "box", "coordinates": [20, 20, 60, 40]}]}
    row = {"dataset": "set", "size": [200, 100], "truth": truth, "answer": answer}
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(json.dumps(row | {"task": task}) for task in ("ground", "detect"))
    )
    scores = rescore(tmp_path / "rows.jsonl", scoring=Scoring(boxes=convention))
    assert scores["set/ground"]["p@0.5"] == scores["set/detect"]["f1@0.5"] == p
