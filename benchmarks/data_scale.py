"""CPU time and peak memory of import, check and pack as the number of records grows.

    python benchmarks/data_scale.py [--records 100000 1000000] [--folder DIR]

The set is made up: a COCO file over distinct 32 x 32 PNG files of noise, with a box in each.
A million records need about 9 GB of disk, which is freed at the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

EOV = [sys.executable, "-c", "from eov_jax.cli.main import main; main()", "data"]
OPEN = (
    "import sys; from eov_jax.data.sources import open_source as o; s = o(sys.argv[1]); s[s.indices(2)[-1]]"
)


def make_set(folder: Path, count: int) -> None:
    """Streams the COCO file, since a child's peak memory starts from this process's."""
    rng = np.random.default_rng(0)
    with open(folder / "labels.json", "w") as file:
        file.write('{"categories": [{"id": 1, "name": "ship"}], "images": [')
        for index in range(count):
            name = f"{index // 1000}/{index}.png"
            if index % 1000 == 0:
                (folder / "images" / name).parent.mkdir(parents=True)
            pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(folder / "images" / name, compress_level=0)
            file.write("," * bool(index) + json.dumps({"id": index, "file_name": name}))
        file.write('], "annotations": [')
        for index in range(count):
            box = [index % 16, index % 13, 12, 8]
            file.write("," * bool(index) + json.dumps({"image_id": index, "category_id": 1, "bbox": box}))
        file.write("]}")


def measure(command: list[str], folder: Path) -> tuple[float, float]:
    """Seconds of CPU, and peak resident megabytes."""
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--folder", help="where to make the files; by default the temporary folder")
    arguments = parser.parse_args()
    steps = {
        "import": [*EOV, "import", "coco", "labels.json", "--images=images", "--sensor=sar", "--out=a.jsonl"],
        "check": [*EOV, "check", "a.jsonl"],
        "pack": [*EOV, "pack", "a.jsonl", "--out=packed"],
        "open JSON": [sys.executable, "-c", OPEN, "a.jsonl"],
        "open shards": [sys.executable, "-c", OPEN, "packed"],
    }
    print(f"{'records':>10} {'step':<12} {'CPU s':>8} {'µs each':>8} {'peak MB':>8}")
    for count in arguments.records:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            folder = Path(name)
            make_set(folder, count)
            for step, command in steps.items():
                seconds, peak = measure(command, folder)
                print(
                    f"{count:>10,} {step:<12} {seconds:>8.1f} {seconds / count * 1e6:>8.0f} {peak:>8.0f}",
                    flush=True,
                )
            size = sum(file.stat().st_size for file in (folder / "packed").iterdir())
            print(f"{count:>10,} records make {size / 1e6:,.0f} MB of shards", flush=True)


if __name__ == "__main__":
    main()
