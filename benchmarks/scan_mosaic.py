"""F1 of one scan over a mosaic of labelled images, beside that of the same images scanned one by one.

    python -m benchmarks.scan_mosaic MODEL RECORDS [--question "Detect all ships."]

The images are laid edge to edge in a UTM GeoTIFF. The mosaic's objects are read back from the GeoJSON, and
matched in longitude and latitude with the labels, which GDAL alone has placed.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import shapely
from rasterio.warp import transform_geom

import eov_jax
from eov_jax.data.sources import open_source
from eov_jax.infer.scan import tiling_of
from eov_jax.infer.scan_job import scan_to_files

CRS, GRID = "EPSG:32651", rasterio.Affine(10, 0, 400_000, 0, -10, 3_500_000)


def lay_out(sizes):
    """Each image's top-left corner, in rows from the tallest down."""
    width = math.isqrt(sum(w * h for w, h in sizes))
    corners, x, y, row_height = {}, 0, 0, 0
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index][1]):
        if x >= width:
            x, y, row_height = 0, y + row_height, 0
        corners[index] = x, y
        x, row_height = x + sizes[index][0], max(row_height, sizes[index][1])
    return np.array([corners[index] for index in range(len(sizes))])


def count_hits(found, truth):
    """Each object found, surest first, takes the free true one that it overlaps most, by 0.5 or more."""
    free, hits = np.array(truth, object), 0
    for outline in found:
        overlaps = shapely.area(outline & free) / shapely.area(outline | free) if len(free) else [0]
        if max(overlaps) >= 0.5:
            free, hits = np.delete(free, np.argmax(overlaps)), hits + 1
    return hits


def report(name, hits, found, truth):
    print(f"{name}: F1@0.5 {2 * hits / (found + truth):.3f} ({hits} hits, {found} found, {truth} labelled)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("records")
    parser.add_argument("--question", default="Detect all ships.")
    options = parser.parse_args()
    model, source = eov_jax.load(options.model), open_source(options.records)
    records = [source[index] for index in range(len(source))]
    scenes = [model.open(record.media) for record in records]
    labels = [[shapely.box(*thing.box) for thing in record.objects] for record in records]

    alone = [
        [shapely.box(*s.bounds) for s in model.scan(scene, options.question).objects] for scene in scenes
    ]
    report("one by one", sum(map(count_hits, alone, labels)), sum(map(len, alone)), sum(map(len, labels)))

    sizes = [scene.size for scene in scenes]
    corners = lay_out(sizes)
    width, height = (corners + sizes).max(0).tolist()
    pixels = np.zeros((height, width, 3), np.uint8)
    for scene, (x, y) in zip(scenes, corners, strict=True):
        pixels[y : y + scene.size[1], x : x + scene.size[0]] = scene.read()[0]
    boxes = [
        shapely.affinity.translate(box, *xy) for some, xy in zip(labels, corners, strict=True) for box in some
    ]
    on_map = [shapely.affinity.affine_transform(box, GRID.to_shapely()) for box in boxes]
    truth = [shapely.geometry.shape(transform_geom(CRS, "EPSG:4326", box)) for box in on_map]
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "mosaic.tif"), Path(folder, "found.geojson")
        with rasterio.open(path, "w", "GTiff", width, height, 3, CRS, GRID, "uint8", tiled=True) as file:
            file.write(pixels.transpose(2, 0, 1))
        mosaic = model.open(path, sensor=records[0].media[0].sensor)
        scan_to_files(model, mosaic, options.question, str(out))
        found = [shapely.geometry.shape(f["geometry"]) for f in json.loads(out.read_text())["features"]]
    report(f"mosaic of {width} x {height}", count_hits(found, truth), len(found), len(truth))
    windows = shapely.box(*np.concatenate(list(tiling_of(model.config, mosaic).blocks())).T)
    cut = set(shapely.STRtree(windows).query(boxes, "overlaps")[0])
    print(f"{len(cut)} of the {len(boxes)} labelled objects cross the edge of a window")


if __name__ == "__main__":
    main()
