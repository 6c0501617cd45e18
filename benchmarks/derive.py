"""CPU time of simulating a scene and of deriving one view's questions.

python -m benchmarks.derive [RECORDS.jsonl]...
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from eov_jax.config import QuestionConfig, WindowConfig
from eov_jax.data.records import Record
from eov_jax.data.simulator import SIMULATED, simulate
from eov_jax.data.sources import open_source
from eov_jax.data.tasks.derive import derive
from eov_jax.sensors.scene import open_scene

CALLS = 2000
WINDOWS = WindowConfig(min_side=110, max_side=260, scan_sides=(160,))
RECIPES = {
    "detect": QuestionConfig(tasks={"detect": 1}, other_tasks=0),
    "detect, on windows": QuestionConfig(tasks={"detect": 1}, other_tasks=0, windows=WINDOWS),
    "segment": QuestionConfig(tasks={"segment": 1}, other_tasks=0),
    "every task": QuestionConfig(),
}


def milliseconds(call: Callable[[int], object]) -> float:
    """The mean over a second pass, after the first has filled the caches."""
    for _ in range(2):
        start = time.process_time()
        for index in range(CALLS):
            call(index)
    return 1000 * (time.process_time() - start) / CALLS


def time_views(name: str, records: list[Record]) -> None:
    scenes, rng = [(record, open_scene(record.media)) for record in records], np.random.default_rng(0)

    def visit(settings: QuestionConfig, index: int) -> None:
        derive(*scenes[index % len(scenes)], settings, rng)

    for recipe, settings in RECIPES.items():
        print(f"{name}, {recipe}: {milliseconds(partial(visit, settings)):.2f} ms a view")


if __name__ == "__main__":
    for modality in SIMULATED:
        print(f"simulated {modality}: {milliseconds(partial(simulate, modality, 0)):.2f} ms a scene")
    time_views("simulated optical", [simulate("optical", 0, index) for index in range(500)])
    for path in sys.argv[1:]:
        time_views(path, list(open_source(path)))
