import json
import logging
import os
import shutil
import signal
from pathlib import Path

import jax
import pytest
from eov_jax.configs import PRESETS

import eov_jax
from eov_jax.errors import EovError
from eov_jax.train.loop import Loop
from eov_jax.train.metrics import MetricsLog
from eov_jax.train.recipe import load_config
from eov_jax.train.run import train
from eov_jax.train.stopping import Stopped
from eov_jax.weights.folder import open_model
from tests.runs import logged, minute_run, write_boxes


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with pytest.MonkeyPatch.context() as patch:
        first = jax.devices()[:1]
        patch.setattr(jax, "devices", lambda *_: first)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return write_boxes(folder, "optical", 11), write_boxes(folder, "radar", 5, "sar")


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    train(minute_run(*data), workdir)
    return workdir


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Loop, "run", lambda *_: pytest.fail("the mistake should have been found sooner"))


def test_a_run_goes_through_both_stages_and_leaves_both_models(finished):
    assert [row[:2] for row in logged(finished)] == [(step, 1 + (step > 4)) for step in range(1, 9)]
    sensors = [set(row[2]) for row in logged(finished, "loss_by_sensor")]
    assert sensors[0] == {"optical"} and sensors[-1] == {"optical", "sar"}
    assert set(logged(finished, "loss_by_task")[0][2]) == {"detect", "count"}
    assert open_model(finished / "stage1").fingerprint != open_model(finished / "model").fingerprint
    assert any((finished / "tensorboard").iterdir())


def test_resumed_equals_uninterrupted_across_the_change_of_stage(data, finished, tmp_path, monkeypatch):
    write = MetricsLog.write

    def write_then_stop(self, row):
        write(self, row)
        if "loss" in row and row["step"] in (2, 4, 6):
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(MetricsLog, "write", write_then_stop)
    for step in (2, 4, 6):
        with pytest.raises(Stopped, match=f"saved at step {step}"):
            train(minute_run(*data), tmp_path)
    train(minute_run(*data), tmp_path)
    assert logged(tmp_path) == logged(finished)
    for model in ("stage1", "model"):
        assert open_model(tmp_path / model).fingerprint == open_model(finished / model).fingerprint


def test_another_runs_folder_is_left_alone(data, finished, tmp_path, no_training):
    before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    with pytest.raises(EovError, match="seed was 0 and is 1"):
        train(minute_run(*data, seed=1), finished)
    with pytest.raises(EovError, match=r"data\.source1 was '5 records"):
        train(minute_run(data[0], write_boxes(tmp_path, "radar", 6, "sar")), finished)
    assert before == {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "precious").touch()
    with pytest.raises(EovError, match="not this run's"):
        train(minute_run(*data), tmp_path)


def test_a_model_whose_checkpoints_are_gone_is_not_trained_over(data, finished, tmp_path, no_training):
    shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(EovError, match="no checkpoint to resume from"):
        train(minute_run(*data), tmp_path / "run")


def test_accepted_changes_lengthen_a_run_but_never_rewind_its_stage(data, finished, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "run")
    for changes, message in (
        ({"stage1": {"steps": 9}}, "in stage 2 at step 8"),
        ({"method": {"train_encoder": True}}, "saved state does not fit"),
    ):
        with pytest.raises(EovError, match=message):
            train(minute_run(*data, accept_changes=True, **changes), workdir)
    assert (workdir / "run.json").read_text() == (finished / "run.json").read_text()
    train(minute_run(*data, accept_changes=True, stage2={"steps": 6}), workdir)
    assert logged(workdir)[:8] == logged(finished) and len(logged(workdir)) == 10


def test_a_missing_image_stops_the_run_by_name_and_it_resumes_once_mended(finished, tmp_path):
    data = write_boxes(tmp_path, "optical", 11), write_boxes(tmp_path, "radar", 5, "sar")
    image = tmp_path / "radar3.png"
    image.rename(tmp_path / "aside")
    with pytest.raises(EovError, match=r"radar\.jsonl:4.*radar3\.png.*saved at step [45]"):
        train(minute_run(*data), tmp_path / "run")
    (tmp_path / "aside").rename(image)
    train(minute_run(*data), tmp_path / "run")
    assert logged(tmp_path / "run") == logged(finished)


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(data, tmp_path):
    config = minute_run(*data, optimizer={"learning_rate": 1e30}, checkpoint_every=1)
    with pytest.raises(EovError, match=r"step (\d) is not finite") as error:
        train(config, tmp_path)
    good = int(str(error.value).split()[1]) - 1
    assert max(int(path.name) for path in (tmp_path / "checkpoints").glob("[0-9]*")) == good
    assert len(logged(tmp_path)) == good and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh": {"fsdp": 3}}, "does not divide 1 device"),
        ({"batch": {"row_tokens": 20}}, r"optical\.jsonl:\d+.*too long for a row of 20"),
        ({"stage1": {"steps": 0}, "stage2": {"epochs": 0}}, "nothing to train"),
        ({"sources": {}}, "give --data"),
        ({"pixels": {"max_aera": 64}}, "max_aera: unknown key"),
    ],
)
def test_mistakes_are_named_before_training(data, tmp_path, no_training, changes, message):
    with pytest.raises(EovError, match=message):
        train(minute_run(*data, **changes), tmp_path)


def test_a_malformed_record_is_named(data, tmp_path, no_training):
    path = tmp_path / "bad.jsonl"
    path.write_text(Path(data[0]).read_text() + '{"media": [], "lables": []}\n')
    with pytest.raises(EovError, match=r"bad\.jsonl:12.*lables"):
        train(minute_run(str(path)), tmp_path / "run")


def test_eight_samples_are_learned_and_answered_after_reloading(tmp_path, caplog):
    data = write_boxes(tmp_path, "radar", 8, "sar")
    config = minute_run(
        data,
        validation=[data],
        method={"train_encoder": True, "mask_grid": 4},
        questions={"tasks": {"detect": 1, "segment": 1}, "other_tasks": 0, "flips": False},
        stage2={"steps": 250},
        optimizer={"learning_rate": 1e-2},
    )
    with caplog.at_level(logging.INFO, "eov_jax"):
        scores = train(config, tmp_path / "run")
    assert "Stage 1 is skipped" in caplog.text
    assert scores == json.loads((tmp_path / "run/eval/scores.json").read_text())
    assert scores["radar/detect"]["f1@0.5"] == 1 and scores["radar/segment"]["miou"] > 0.9
    (ship,) = eov_jax.load(tmp_path / "run/model").ask(tmp_path / "radar0.png", "Detect all ships.").objects
    truth = json.loads(Path(data).read_text().splitlines()[0])["objects"][0]
    assert ship.coordinates == pytest.approx(truth["box"], abs=0.1)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_valid_and_its_batch_is_a_multiple_of_eight(name):
    assert load_config(name).batch.rows % 8 == 0


def test_the_command_line_changes_a_config(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from eov_jax.configs import preset\nget_config = lambda: preset('tiny')\n"
    )
    changes = ["stage1.steps=None", "mesh.fsdp=2", "remat=True", "sources.train_2.weight=3", "init_from=a/b"]
    config = load_config(str(tmp_path / "mine.py"), changes, ["a/train.jsonl", "b/train.jsonl"])
    assert (config.stage1.steps, config.mesh.fsdp, config.remat, config.init_from) == (None, 2, True, "a/b")
    assert [(source.path, source.weight) for source in config.sources.values()] == [
        ("a/train.jsonl", 1),
        ("b/train.jsonl", 3),
    ]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tiny", "stage1.stpes=3", r"stage1\.stpes: unknown key"),
        ("tiny", "questions.tasks.detcet=1", "unknown task 'detcet'"),
        ("tiny", "log_every=0", "log_every"),
        ("tiny", "seed", "KEY=VALUE"),
        ("huge", "seed=1", "neither a preset"),
    ],
)
def test_a_bad_setting_is_named(name, change, message):
    with pytest.raises(EovError, match=message):
        load_config(name, [change])
