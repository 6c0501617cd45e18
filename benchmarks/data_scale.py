"""CPU time and peak memory of import, check and pack as the number of records grows.

    python -m benchmarks.data_scale [--records 100000 1000000] [--folder DIR]

The set is made up: a COCO file over distinct 32 x 32 PNG files of noise, with a box in each.
A million records need about 9 GB of disk, which is freed at the end.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import EOV, measure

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--folder", help="where to make the files; by default the temporary folder")
    arguments = parser.parse_args()
    steps = {
        "import": [
            *EOV,
            "data",
            "import",
            "coco",
            "labels.json",
            "--images=images",
            "--sensor=sar",
            "--out=a.jsonl",
        ],
        "check": [*EOV, "data", "check", "a.jsonl"],
        "pack": [*EOV, "data", "pack", "a.jsonl", "--out=packed"],
        "open JSON": [sys.executable, "-c", OPEN, "a.jsonl"],
        "open shards": [sys.executable, "-c", OPEN, "packed"],
    }
    print(f"{'records':>10} {'step':<12} {'CPU s':>8} {'µs each':>8} {'peak MB':>8}")
    for count in arguments.records:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            folder = Path(name)
            make_set(folder, count)
            for step, command in steps.items():
                usage = measure(*command, folder=folder)
                seconds, peak = usage.cpu_seconds, 1000 * usage.peak_gb
                print(
                    f"{count:>10,} {step:<12} {seconds:>8.1f} {seconds / count * 1e6:>8.0f} {peak:>8.0f}",
                    flush=True,
                )
            size = sum(file.stat().st_size for file in (folder / "packed").iterdir())
            print(f"{count:>10,} records make {size / 1e6:,.0f} MB of shards", flush=True)


if __name__ == "__main__":
    main()
