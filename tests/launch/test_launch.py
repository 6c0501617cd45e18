"""The launch scripts, against stand-ins for the cloud's tools."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
AWKWARD = ["train", "2b", "--workdir", "my run", "--set", "a='b' \"c\" $(HOME) `id` $$ \\ & %s *;\nd", ""]
SETTINGS = {
    "NAME": "job",
    "PROJECT": "my project",
    "ZONE": "zone",
    "TYPE": "v5e-64",
    "IMAGE": "image:1",
    "ACCELERATOR": "tpu-v5-lite-podslice",
    "TOPOLOGY": "8x8",
    "POLL_SECONDS": "0",
}
# Records each call, and answers questions about state from a list that ends in its last line for ever.
STAND_IN = """
import json, os, shutil, sys
home, words = os.environ["HOME"], [os.path.basename(sys.argv[0]), *sys.argv[1:]]
print(json.dumps(words), file=open(home + "/calls", "a"))
if "scp" in words:
    shutil.copy(words[5], home + "/eov.tar.gz")
if "describe" in words or any(word.endswith("SubState --value") for word in words):
    answer, *later = open(home + "/answers").read().split()
    open(home + "/answers", "w").write(" ".join(later or [answer]))
    sys.exit(answer) if answer.startswith("ERROR") else print(answer)
"""


class Cloud:
    def __init__(self, home):
        self.home = home
        (home / "bin").mkdir()
        (home / "calls").touch()
        for tool in ("gcloud", "kubectl", "docker", "srun", "sudo", "systemctl"):
            self.add(home / "bin" / tool)

    def add(self, tool):
        tool.parent.mkdir(parents=True, exist_ok=True)
        tool.write_text(f"#!{sys.executable} -S{STAND_IN}")
        tool.chmod(0o755)

    def run(self, *command, answers="", cwd=ROOT, **settings):
        (self.home / "answers").write_text(answers)
        path = f"{self.home}/bin:{os.environ['PATH']}"
        env = {"PATH": path, "HOME": str(self.home), **SETTINGS, **settings}
        return subprocess.run(
            ["bash", *command], cwd=cwd, env=env, capture_output=True, text=True, timeout=60
        )

    @property
    def calls(self):
        return [json.loads(line) for line in (self.home / "calls").read_text().splitlines()]

    @property
    def changes(self):
        """The verbs of gcloud that change something, with the start of the job as "run"."""
        verbs = ["run" if "systemd-run" in " ".join(call) else call[4] for call in self.calls]
        return [verb for verb in verbs if verb not in ("describe", "ssh")]


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


def test_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    scripts = [*ROOT.glob("launch/*.sh"), ROOT / "launch/gpu.sbatch"]
    checked = subprocess.run(["shellcheck", "-x", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_dry_run_prints_and_calls_nothing(cloud):
    verbs = {"tpu": "create install run keep status logs stop delete", "gke": "build run logs delete"}
    for script, names in verbs.items():
        for verb in names.split():
            done = cloud.run(f"launch/{script}.sh", "--dry-run", verb, *AWKWARD * (verb in ("run", "keep")))
            assert done.returncode == 0 and done.stdout, done.stderr
    assert cloud.run("launch/gpu.sbatch", "--dry-run", "train").stdout.startswith("srun ")
    assert cloud.calls == []


def test_a_dry_run_prints_what_the_real_one_calls(cloud):
    printed = cloud.run("launch/tpu.sh", "--dry-run", "create", SLICES="2").stdout
    cloud.run("launch/tpu.sh", "create", SLICES="2")
    assert [shlex.split(printed)] == cloud.calls
    assert {"--accelerator-type=v5litepod-64", "--node-count=2", "--spot"} <= set(cloud.calls[0])


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        (["tpu.sh", "delete", "--dry-run"], {}, "goes before the verb"),
        (["tpu.sh", "delete", "another"], {}, "takes no arguments"),
        (["tpu.sh", "destroy"], {}, "unknown verb"),
        (["tpu.sh", "keep"], {}, "takes the arguments of eov"),
        (["tpu.sh", "create"], {"ZONE": ""}, "set ZONE"),
        (["tpu.sh", "create"], {"TYPE": "h100"}, "TYPE must be"),
        (["tpu.sh", "create"], {"SLICES": "two"}, "SLICES must be"),
        (["gke.sh", "run", "train"], {"TOPOLOGY": "64"}, "TOPOLOGY must be"),
    ],
)
def test_a_mistake_is_named_and_calls_nothing(cloud, command, settings, message):
    done = cloud.run(f"launch/{command[0]}", *command[1:], **settings)
    assert done.returncode == 1 and message in done.stderr
    assert cloud.calls == []


def test_arguments_reach_a_tpu_worker_unchanged(cloud):
    cloud.run("launch/tpu.sh", "run", *AWKWARD)
    (remote,) = (word.removeprefix("--command=") for word in cloud.calls[0] if word.startswith("--command="))
    cloud.add(cloud.home / "eov/venv/bin/eov")
    (cloud.home / "eov/source").mkdir()
    assert cloud.run("-c", remote, cwd=cloud.home).returncode == 0
    assert cloud.calls[-1][:2] == ["sudo", "systemd-run"]
    cloud.run(cloud.calls[-1][-1], cwd=cloud.home / "eov/source")
    assert cloud.calls[-1] == ["eov", *AWKWARD, "--distributed"]


def test_arguments_reach_slurm_and_kubernetes_unchanged(cloud):
    cloud.run("launch/gpu.sbatch", *AWKWARD)
    assert cloud.calls[0][2:] == ["eov", *AWKWARD, "--distributed"]
    manifest = yaml.safe_load(cloud.run("launch/gke.sh", "--dry-run", "run", *AWKWARD, SLICES="3").stdout)
    (slices,) = manifest["spec"]["replicatedJobs"]
    job = slices["template"]["spec"]
    assert (slices["replicas"], job["parallelism"], job["completions"]) == (3, 16, 16)
    arguments = job["template"]["spec"]["containers"][0]["args"]
    assert arguments == [word.replace("$", "$$") for word in [*AWKWARD, "--distributed"]]


def test_keep_starts_again_after_a_preemption_and_leaves_the_finished_slice(cloud):
    first = "ERROR:NOT_FOUND WAITING_FOR_RESOURCES ACTIVE dead ACTIVE running ERROR:UNAVAILABLE ACTIVE failed"
    second = "SUSPENDING SUSPENDED PROVISIONING ACTIVE dead ACTIVE running ACTIVE exited"
    done = cloud.run("launch/tpu.sh", "keep", "train", answers=f"{first} {second}")
    assert done.returncode == 0 and "finished" in done.stderr
    assert cloud.changes == ["create", "scp", "run", "delete", "create", "scp", "run"]
    with tarfile.open(cloud.home / "eov.tar.gz") as archive:
        assert {"pyproject.toml", "eov_jax/cli/main.py"} <= set(archive.getnames())


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ("ERROR:PERMISSION_DENIED", "PERMISSION_DENIED"),
        ("ACTIVE ACTIVE running" + " ACTIVE failed" * 10, "not running"),
        ("ACTIVE ACTIVE running ACTIVE dead", "was stopped"),
        ("ACTIVE ACTIVE running ERROR:NOT_FOUND", "not running"),
    ],
    ids=["no access", "the job fails", "stopped by hand", "deleted by hand"],
)
def test_keep_replaces_only_what_was_preempted(cloud, answers, message):
    done = cloud.run("launch/tpu.sh", "keep", "train", answers=answers)
    assert done.returncode == 1 and message in done.stderr
    assert cloud.changes == []
