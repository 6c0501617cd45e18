import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import eov_jax
from eov_jax.cli.main import app
from eov_jax.errors import EovError
from eov_jax.infer import journal
from eov_jax.infer.predict import Job, predict
from eov_jax.weights.folder import open_model, save_model
from tests.answering import toy_model

JOB = Job(("Detect all ships.", "Describe the image."), max_tokens=12)


@pytest.fixture(scope="module")
def model():
    return toy_model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    save_model(path, model.config, model.prompter.tokenizer, model.params)
    return str(path)


@pytest.fixture
def data(tmp_path):
    """Five good records; the image of the third line is missing, and the fifth is not JSON."""
    rng, lines = np.random.default_rng(0), []
    for index in range(6):
        Image.fromarray(rng.integers(0, 256, (20 + index, 30, 3), np.uint8)).save(tmp_path / f"{index}.png")
        lines.append(json.dumps({"id": f"r{index}", "media": [{"path": f"{index}.png"}]}))
    (tmp_path / "2.png").rename(tmp_path / "late.png")
    lines.insert(4, "{oops")
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    return tmp_path / "data.jsonl"


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def texts_of(path):
    return sorted((row["record"], row.get("question"), row.get("text")) for row in rows_of(path))


def test_bad_records_get_error_rows_and_are_tried_again(model, data):
    out = data.with_name("out.jsonl")
    assert predict(model, str(data), str(out), JOB) == {"answered": 5, "failed": 2}
    errors = [row["error"] for row in rows_of(out) if "error" in row]
    assert "data.jsonl:3" in errors[0] and "2.png" in errors[0] and "data.jsonl:5" in errors[1]
    data.with_name("late.png").rename(data.with_name("2.png"))
    assert predict(model, str(data), str(out), JOB) == {"done before": 5, "answered": 1, "failed": 1}
    answered = [row for row in rows_of(out) if "error" not in row]
    assert len(answered) == len(rows_of(out)) - 1 == 12
    for row in answered:
        assert (
            row["text"]
            == model.ask(data.with_name(f"{row['id'][1]}.png"), row["question"], max_tokens=12).text
        )


def test_a_run_killed_at_any_byte_resumes_to_the_same_rows(model, data):
    out = data.with_name("out.jsonl")
    predict(model, str(data), str(out), JOB)
    whole, expected = out.read_bytes(), texts_of(out)
    line = whole.index(b"\n")
    for length in (0, 3, line, line + 1, line + 40, len(whole) // 2, len(whole) - 1):
        out.write_bytes(whole[:length])
        predict(model, str(data), str(out), JOB)
        assert texts_of(out) == expected


def test_another_file_or_job_is_left_alone(model, data):
    out, records = data.with_name("out.jsonl"), data.read_bytes()
    with pytest.raises(EovError, match=r"data.jsonl:1 is not a row"):
        predict(model, str(data), str(data), JOB)
    assert data.read_bytes() == records
    predict(model, str(data), str(out), JOB)
    before = out.read_bytes()
    with pytest.raises(EovError, match="other data, weights or settings"):
        predict(model, str(data), str(out), Job(("Count the ships.",)))
    data.write_bytes(records.replace(b"5.png", b"0.png"))
    with pytest.raises(EovError, match="record 6 with other data"):
        predict(model, str(data), str(out), JOB)
    assert out.read_bytes() == before


def test_storage_that_cannot_append_gets_whole_copies(model, data, monkeypatch):
    monkeypatch.setattr(journal, "is_remote", lambda path: True)
    out = data.with_name("out.jsonl")
    predict(model, str(data), str(out), JOB)
    assert predict(model, str(data), str(out), JOB) == {"done before": 5, "failed": 2}
    assert len(rows_of(out)) == 12


def test_records_bring_their_own_questions(model, data):
    asked = [[{"role": "user", "content": "What is in <region>1, 2, 9, 9</region>?"}]]
    facts = [{"conversations": asked}, {"labels": ["port"]}, {}]
    data.write_text("\n".join(json.dumps({"media": [{"path": "0.png"}], **fact}) for fact in facts))
    predict(model, str(data), str(data.with_name("out.jsonl")), Job(max_tokens=8))
    given, derived, bare = rows_of(data.with_name("out.jsonl"))
    assert given["question"] == asked[0][0]["content"]
    assert given["text"] == model.ask(data.with_name("0.png"), given["question"], max_tokens=8).text
    assert derived["question"] == "Classify the scene." and "-q" in bare["error"]


def test_two_processes_give_the_same_rows(model, folder, data):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    alone, shared = data.with_name("alone.jsonl"), data.with_name("shared.jsonl")
    stored = toy_model(fingerprint=lambda: open_model(folder).fingerprint)
    predict(stored, str(data), str(alone), JOB)
    shared.write_text("".join(alone.read_text().splitlines(keepends=True)[:3]))
    command = [sys.executable, "-c", "from eov_jax.cli.main import main; main()", "predict", folder, data]
    command += [
        "--out",
        shared,
        "--max-tokens=12",
        "--tensor=2",
        *(f"--question={text}" for text in JOB.questions),
    ]
    command += ["--coordinator", address, "--processes=2", "--host-timeout=200"]
    environment = os.environ | {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "JAX_PLATFORMS": "cpu",
    }
    hosts = [
        subprocess.Popen(
            [*command, f"--process-id={index}"], env=environment, stderr=subprocess.PIPE, text=True
        )
        for index in range(2)
    ]
    try:
        messages = [host.communicate(timeout=400)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [1, 1], messages
    assert all("done before: 1" in text and "2 record(s) failed" in text for text in messages), messages
    assert texts_of(shared) == texts_of(alone)


def test_ask_prints_json_and_draws(model, data, monkeypatch):
    monkeypatch.setattr(eov_jax, "load", lambda *arguments: model, raising=False)
    image, plot = data.with_name("0.png"), data.with_name("plot.png")
    options = {"max_tokens": 60, "temperature": 1.0}
    seed = next(seed for seed in range(99) if model.ask(image, "Where?", seed=seed, **options).objects)
    expected = model.ask(image, "Where?", seed=seed, **options)
    command = [
        "ask",
        "toy",
        str(image),
        "-q",
        "Where?",
        "--max-tokens=60",
        "--temperature=1",
        f"--seed={seed}",
    ]
    printed = (
        CliRunner().invoke(app, [*command, "--json", "--plot", str(plot)], catch_exceptions=False).stdout
    )
    assert json.loads(printed) == {"question": "Where?", **expected.to_json()}
    assert Image.open(plot).format == "PNG"
    assert f"{expected.objects[0].kind} [" in CliRunner().invoke(app, command).stdout
    assert "would overwrite an input" in str(
        CliRunner().invoke(app, [*command, "--plot", str(image)]).exception
    )
