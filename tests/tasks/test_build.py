import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from eov_jax.cli.main import app
from eov_jax.config import QuestionConfig
from eov_jax.data.records import Record, write_records
from eov_jax.data.simulator import write_simulated
from eov_jax.data.sources import open_source
from eov_jax.data.tasks.derive import derive, evaluation_conversations
from eov_jax.errors import EovError
from eov_jax.sensors.scene import open_scene
from eov_jax.slis.codec import parse
from eov_jax.slis.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    paths = write_simulated(tmp_path_factory.mktemp("simulated"), 6, seed=0)
    return {path.stem.removeprefix("simulated_"): path for path in paths}


def build(*arguments):
    return CliRunner().invoke(app, ["data", "build", *map(str, arguments)], catch_exceptions=False)


def test_built_records_hold_the_conversations_that_were_derived(data, tmp_path):
    assert "change_mask" in build(data["temporal"], "--out", tmp_path / "built.jsonl", "--seed", 3).stdout
    pairs = zip(open_source(data["temporal"]), open_source(tmp_path / "built.jsonl"), strict=True)
    for index, (record, built) in enumerate(pairs):
        scene, rng = open_scene(built.media), np.random.default_rng([3, 0, index])
        (example,) = derive(record, scene, QuestionConfig(flips=False), rng)
        for derived, read in zip(example.conversations, evaluation_conversations(built, scene), strict=True):
            assert derived.task == read.task
            parts = ([part for message in one.messages for part in message.parts] for one in (derived, read))
            for one, other in zip(*parts, strict=True):
                assert one == other if isinstance(one, str) else one.to_json() == other.to_json()


def test_messages_have_shapes_that_lie_on_the_pictures_written(data, tmp_path):
    options = "--format", "messages", "--task", "segment=3", "--flips", "--window", 40, 56, "--windows", 2
    build(data["infrared"], "--out", tmp_path / "chat.jsonl", *options)
    masks = 0
    for row in map(json.loads, (tmp_path / "chat.jsonl").read_text().splitlines()):
        image = Image.open(tmp_path / row["images"][0])
        assert image.width <= 56 and row["messages"][0]["content"].count("<image>") == 1
        for shape in parse(row["messages"][1]["content"], Vocabulary(0), image.size).shapes:
            assert np.mean(np.asarray(image)[shape.mask] > 150) > 0.85  # only objects are that warm
            masks += 1
    assert masks > 10


def test_records_with_nothing_to_ask_are_named(data, tmp_path, caplog):
    first = open_source(data["optical"])[0]
    write_records(tmp_path / "some.jsonl", [first, Record(media=first.media)])
    assert (
        "1 conversations"
        in build(tmp_path / "some.jsonl", "--out", tmp_path / "x.jsonl", "--task", "classify").stdout
    )
    assert "some.jsonl:2" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--task", "detection"], "unknown task"),
        (["--task", "detect=often"], "tasks.detect"),
        (["--task", "change_mask", "--format", "messages"], "no enabled task applies"),
        (["--flips"], "--format messages"),
    ],
)
def test_a_failed_build_leaves_nothing(data, tmp_path, options, cause):
    with pytest.raises(EovError, match=cause):
        build(data["optical"], "--out", tmp_path / "x.jsonl", *options)
    assert not list(tmp_path.iterdir())


def test_labels_are_never_overwritten(data):
    with pytest.raises(EovError, match="is an input"):
        build(data["sar"], "--out", data["sar"])
    with pytest.raises(EovError, match="not replaced"):
        build(data["sar"], "--out", data["optical"])
