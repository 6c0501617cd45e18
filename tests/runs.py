"""A minute run, and records for it."""

import json

import numpy as np
from PIL import Image

from eov_jax.config import TrainConfig
from tests.models import toy_config


def write_boxes(folder, name, count, sensor="optical", **extra):
    """Pictures of one bright rectangle each, and the JSON-lines file that labels them."""
    rng = np.random.default_rng([count, len(name)])
    lines = []
    for index in range(count):
        x1, y1, x2, y2 = (rng.integers(0, 7, 4) + np.array([0, 0, 10, 10])).tolist()
        pixels = rng.integers(0, 60, (16, 16, 3), np.uint8)
        pixels[y1:y2, x1:x2] = 255
        Image.fromarray(pixels).save(folder / f"{name}{index}.png")
        ship = {"label": "ship", "box": [x1, y1, x2, y2], "polygons": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
        media = [{"path": f"{name}{index}.png", "sensor": sensor, "size": [16, 16]}]
        lines.append(json.dumps({"id": f"{name}{index}", "media": media, "objects": [ship], **extra}) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(lines))
    return str(folder / f"{name}.jsonl")


def minute_run(*paths, **changes):
    model = toy_config(slis=False, acsa=False)
    architecture = model.model_dump()
    architecture["encoder"] |= {"depth": 1, "taps": (0,)}
    architecture["decoder"] |= {"depth": 1, "vocab_size": 0}
    architecture["pixels"] |= {"max_area": 256}
    settings = {
        "architecture": architecture,
        "text_tokens": 280,
        "sources": {f"source{number}": {"path": path} for number, path in enumerate(paths)},
        "questions": {"tasks": {"detect": 1, "count": 0.5}, "other_tasks": 0},
        "batch": {"row_tokens": 128, "row_strips": 2},
        "stage1": {"steps": 4},
        "stage2": {"steps": 4},
        "optimizer": {"learning_rate": 3e-3},
        "log_every": 1,
        "checkpoint_every": 100,
        "eval_batches": 1,
    }
    return TrainConfig(**settings | changes)


def logged(workdir, key="loss"):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["stage"], row[key]) for row in rows if key in row]
