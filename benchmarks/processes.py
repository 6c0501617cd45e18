"""Running a command as a user would, and measuring it."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

EOV = [sys.executable, "-c", "from eov_jax.cli.main import main; main()"]
SAMPLE_DATA = Path(
    os.environ.get("EOV_SAMPLE_DATA", Path(__file__).parents[2] / "shared" / "data")
).absolute()


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float
    output: str


def measure(*command, folder=None):
    """A child's peak memory starts from its parent's, so the parent should hold little."""
    start = time.perf_counter()
    with subprocess.Popen([*map(str, command)], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{output}\n{' '.join(map(str, command))} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak, output)


def call(module, function, *arguments):
    """Measures a function of a benchmark in a process of its own. Its arguments arrive as text."""
    script = f"import sys; from benchmarks.{module} import {function}; {function}(*sys.argv[1:])"
    return measure(sys.executable, "-c", script, *arguments, folder=Path(__file__).parents[1])
