import json

import jax
import pytest
from typer.testing import CliRunner

from eov_jax.cli.main import app
from eov_jax.errors import EovError
from eov_jax.train.hardware import chip_grid, local_topology, named_topology
from eov_jax.train.plan import make_plan
from eov_jax.train.recipe import load_config
from tests.runs import minute_run, write_boxes


@pytest.fixture(autouse=True)
def platforms_stay(monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)


def planned(*arguments):
    return CliRunner().invoke(app, ["plan", *arguments], catch_exceptions=False).stdout


def test_2b_is_planned_with_no_weights():
    steps = "--set=stage1.steps=400", "--set=stage2.steps=600"
    plan = json.loads(planned("2b", "--topology=v5e-256", "--json", "--utilisation=0.5", *steps))
    assert plan["fits"] and plan["mesh"] == {"data": 1, "fsdp": 256, "tensor": 1}
    assert plan["bytes_per_device"] == sum(plan["memory"].values()) and not plan["compiled"]
    # The usual count: 6 operations a token for each of the decoder's 1.41e9 weights, and some for the rest.
    assert 1.1 < plan["flops_per_step"] / (6 * 1.41e9 * 256 * 4096) < 1.5
    assert plan["chip_hours"] == pytest.approx(1000 * plan["flops_per_step"] / (0.5 * 197e12) / 3600)


def test_a_job_that_does_not_fit_is_told_what_would():
    arguments = "2b", "--topology=v5e-8", "--set=remat=false", "--set=batch.device_rows=None"
    remedy = planned(*arguments).split("It does not fit. It would with: ")[1].splitlines()[0].split()
    assert remedy == ["--set", "batch.device_rows=1", "--set", "remat=true"]
    assert "It fits." in planned(*arguments, *remedy)
    assert "use more devices" in planned("2b", "--topology=v5e-1")


def test_slices_meet_along_data_and_cores_are_halved():
    assert make_plan(load_config("2b"), named_topology("v5p-128", 2), 0.4).mesh["data"] == 2
    assert [named_topology(name).devices for name in ("v4-8", "V5E-8", "a100-40gb-4", "h100")] == [4, 8, 4, 1]
    assert [chip_grid("v5p", chips) for chips in (4, 32, 256)] == [(2, 2, 1), (2, 4, 4), (4, 8, 8)]
    assert [chip_grid("v5e", chips) for chips in (8, 256)] == [(2, 4), (16, 16)]
    for name, message in (("v9-8", "unknown topology"), ("v4-7", "by its cores"), ("v5e-512", "batch.rows")):
        with pytest.raises(EovError, match=message):
            make_plan(load_config("2b"), named_topology(name), 0.4)


def test_data_gives_the_steps_of_an_epoch(tmp_path):
    questions = {"tasks": {"detect": 1}, "other_tasks": 0}
    config = minute_run(write_boxes(tmp_path, "radar", 160, "sar"), questions=questions, stage2={"epochs": 3})
    # Two strips, so two records in each of eight rows.
    assert make_plan(config, named_topology("h100"), 0.4).steps == 3 * 160 / 16


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("tiny", ["mesh.fsdp=1", "batch.rows=32"]),
        ("tiny", ["batch.rows=64", "batch.device_rows=4", "remat=true", "method.train_encoder=false"]),
        ("2b", ["batch.rows=16", "batch.row_tokens=1024", "pixels.max_area=262144"]),
    ],
)
def test_the_estimate_is_within_a_fifth_of_the_compilers_figure(preset, changes):
    plan = make_plan(load_config(preset, [*changes, "optimizer.kernels=adamw"]), local_topology(), 0.4)
    assert plan.compiled
    assert sum(plan.memory.values()) == pytest.approx(plan.bytes_per_device, rel=0.2)
