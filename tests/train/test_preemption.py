"""Real processes on loopback, killed and resumed. EOV_KILLS and EOV_KILL_PROCESSES change the first test."""

import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import portpicker
import pytest

from eov_jax.weights.folder import open_model
from tests.runs import logged, minute_run, write_boxes

KILLS = int(os.environ.get("EOV_KILLS", 2))
PROCESSES = int(os.environ.get("EOV_KILL_PROCESSES", 2))
STEPS = 12 + KILLS * (6 if PROCESSES == 2 else 15)  # one process gets further before each kill


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    data = write_boxes(folder, "optical", 41), write_boxes(folder, "radar", 3, "sar")
    steps = {"stage1": {"steps": STEPS // 3}, "stage2": {"steps": STEPS - STEPS // 3}}
    values = minute_run(*data, **steps, checkpoint_every=3).model_dump()
    values["sources"]["source1"]["weight"] = 5
    (folder / "recipe.py").write_text(f"get_config = lambda: {values!r}")
    return folder / "recipe.py"


@contextmanager
def job(recipe, workdir, processes, timeout=300, **options):
    """One process of one device, or two of two each."""
    command = [sys.executable, "-c", "from eov_jax.cli.main import main; main()", "train", recipe]
    command += [f"--workdir={workdir}", f"--host-timeout={timeout}"]
    joining = [f"--coordinator=127.0.0.1:{portpicker.pick_unused_port()}", "--processes=2"]
    options["env"] = os.environ | {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={processes} --xla_backend_optimization_level=0"
    }
    options["env"]["JAX_PLATFORMS"] = "cpu"
    extras = [[*joining, f"--process-id={index}"] for index in (0, 1)] if processes == 2 else [[]]
    hosts = [
        subprocess.Popen(command + extra, stderr=subprocess.PIPE, text=True, **options) for extra in extras
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
        for host in hosts:
            host.wait()


def ending(hosts, code):
    messages = [host.communicate(timeout=400)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [code] * len(hosts), messages
    return messages


def wait_until(condition, hosts):
    limit = time.monotonic() + 400
    while not condition():
        assert all(host.poll() is None for host in hosts), ending(hosts, 0)
        assert time.monotonic() < limit
        time.sleep(0.002)


def saved_step(workdir):
    return max((int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit()), default=0)


def wait_for_a_save(workdir, hosts):
    before = saved_step(workdir)
    wait_until(lambda: saved_step(workdir) > before, hosts)


def is_saving(workdir):
    return any(workdir.glob("checkpoints/*tmp*"))


@pytest.fixture(scope="module")
def uninterrupted(recipe, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    with job(recipe, workdir, PROCESSES) as hosts:
        ending(hosts, 0)
    assert len(logged(workdir)) == STEPS
    assert set(logged(workdir, "loss_by_sensor")[-1][2]) == {"optical", "sar"}
    return workdir


def test_kills_at_random_moments_change_no_bit(recipe, uninterrupted, tmp_path):
    dice, inside_a_save = random.Random(0), 0
    for kill in range(KILLS):
        with job(recipe, tmp_path, PROCESSES) as hosts:
            if kill % 5 == 4:  # anywhere in starting, restoring or compiling
                time.sleep(dice.uniform(3, 8))
                continue
            wait_for_a_save(tmp_path, hosts)
            if kill % 2:
                time.sleep(dice.uniform(0, 0.3))
            else:
                wait_until(lambda: is_saving(tmp_path), hosts)
        inside_a_save += is_saving(tmp_path)
    assert inside_a_save and saved_step(tmp_path) < STEPS
    with job(recipe, tmp_path, PROCESSES) as hosts:
        wait_for_a_save(tmp_path, hosts)
        hosts[-1].send_signal(signal.SIGTERM)
        assert all(f"saved at step {saved_step(tmp_path)};" in text for text in ending(hosts, 143))
    with job(recipe, tmp_path, PROCESSES) as hosts:
        ending(hosts, 0)
    assert logged(tmp_path) == logged(uninterrupted)
    assert open_model(tmp_path).fingerprint == open_model(uninterrupted).fingerprint


def test_a_run_survives_a_lost_peer_other_meshes_and_a_full_disk(recipe, uninterrupted, tmp_path):
    with job(recipe, tmp_path, 2, timeout=30) as hosts:
        wait_for_a_save(tmp_path, hosts)
        hosts[1].kill()
        message = hosts[0].communicate(timeout=120)[1]
        # Inside a save it is JAX that notices.
        assert hosts[0].returncode and re.search("same command resumes|another task died", message), message
    with job(recipe, tmp_path, 1) as hosts:
        wait_for_a_save(tmp_path, hosts)
        time.sleep(random.Random(1).uniform(0, 0.1))

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    before = saved_step(tmp_path)
    with job(recipe, tmp_path, 1, preexec_fn=limit_files) as hosts:
        assert "cannot write a checkpoint" in ending(hosts, 1)[0]
    assert saved_step(tmp_path) == before
    with job(recipe, tmp_path, 2) as hosts:
        assert f"Resuming after step {before}." in ending(hosts, 0)[0]
    np.testing.assert_allclose(logged(tmp_path), logged(uninterrupted), rtol=0, atol=1e-4)
