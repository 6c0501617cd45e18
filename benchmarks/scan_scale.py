"""Time and peak memory of a scan as the scene grows, and the share of the time that goes to reading.

    python -m benchmarks.scan_scale MODEL [--sides 10980 34722] [--window 448] [--folder DIR]

The scenes are simulated: 16-bit SAR speckle with bright ships, as tiled GeoTIFFs. The larger takes 2.4 GB of
disk, which is freed at the end. `--window` scans at that one side in place of the model's, which leaves the
model less to do and the reading the same.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image, ImageDraw

TILE = 2048


def write_scene(path, side):
    rng, ships = np.random.default_rng(0), Image.new("L", (TILE, TILE))
    for x, y, angle in rng.uniform((50, 50, 0), (TILE - 50, TILE - 50, np.pi), (12, 3)):
        dx, dy = 30 * np.cos(angle), 30 * np.sin(angle)
        ImageDraw.Draw(ships).line((x - dx, y - dy, x + dx, y + dy), 60, 14)
    tile = (rng.gamma(30, 2, (TILE, TILE)) * (1.0 + np.asarray(ships))).astype(np.uint16)
    tile[-40:, -800:] = 4000  # a shore, which sets the top of the stretch
    grid = rasterio.Affine(10, 0, 300_000, 0, -10, 3_500_000)
    with rasterio.open(path, "w", "GTiff", side, side, 1, "EPSG:32651", grid, "uint16", tiled=True) as file:
        for y in range(0, side, TILE):
            for x in range(0, side, TILE):
                part = tile[: side - y, : side - x]
                file.write(part, 1, window=((y, y + part.shape[0]), (x, x + part.shape[1])))


def measure(name, path, window):
    import eov_jax
    from eov_jax.infer.scan import tiling_of
    from eov_jax.infer.scan_job import scan_to_files

    model = eov_jax.load(name)
    if window:
        windows = model.config.windows.model_copy(update={"scan_sides": (window,)})
        model.config = model.config.model_copy(update={"windows": windows})
    scene = model.open(path, sensor="sar")
    model.scan(scene.read((0, 0, 1500, 1500))[0], "Detect all ships.")  # compiles
    read, reading = scene.read, []

    def timed_read(window):
        start = time.thread_time()
        pixels = read(window)
        reading.append(time.thread_time() - start)
        return pixels

    scene.read = timed_read
    wall, cpu = time.perf_counter(), time.process_time()
    found = scan_to_files(model, scene, "Detect all ships.", f"{path}.geojson")
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{scene.size[0]:,} x {scene.size[1]:,}: {len(tiling_of(model.config, scene)):,} windows, "
        f"{len(found.shapes):,} objects, {wall:.0f} s, {cpu:.0f} s of CPU "
        f"({cpu / np.prod(scene.size) * 1e6:.3f} a megapixel), {sum(reading) / cpu:.0%} of it reading, "
        f"peak memory {peak:.2f} GB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--sides", type=int, nargs="+", default=[10_980, 34_722])
    parser.add_argument("--window", type=int)
    parser.add_argument("--folder")
    options = parser.parse_args()
    for side in options.sides:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            path = Path(folder, "simulated.tif")
            # Each step has a process of its own, so that the peak is the scan's alone.
            for step, arguments in (
                (write_scene, (path, side)),
                (measure, (options.model, path, options.window)),
            ):
                process = multiprocessing.get_context("spawn").Process(target=step, args=arguments)
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
