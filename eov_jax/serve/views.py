"""What the page shows and saves: the panels that the model sees, and an answer as GeoJSON."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import shapely
from PIL import Image
from rasterio import Affine, features

from eov_jax.draw import data_uri
from eov_jax.infer.model import Model
from eov_jax.infer.scan import Survey
from eov_jax.infer.scan_output import is_on_the_map, write_geojson
from eov_jax.infer.scan_regions import Region
from eov_jax.prompt.resize import resize
from eov_jax.sensors.scene import Scene
from eov_jax.slis.shapes import Shape

DISPLAY_SIDE = 1600


def preview(model: Model, scene: Scene) -> dict[str, Any]:
    """Each panel as a `picture` to draw on, and as it is `seen` after the model's resize."""
    settings, pixels, panels = model.config.pixels, scene.read(), []
    for picture in model.prompter.pictures(scene.panels):
        for index in picture.panels:
            display = Image.fromarray(pixels[index])
            display.thumbnail((DISPLAY_SIDE, DISPLAY_SIDE))
            seen = resize(pixels[index], picture.size, settings.resample, settings.staging_edge)
            panel = scene.panels[index]
            name = panel.name if panel.seconds is None else f"{panel.name} {panel.seconds:.1f} s".strip()
            panels.append(
                {
                    "name": name or scene.modality,
                    "picture": data_uri(display, "png" if max(display.size) <= 512 else "jpeg"),
                    "seen": data_uri(seen, "png"),
                    "seen_size": picture.size,
                }
            )
    about = {"size": scene.size, "modality": scene.modality, "on_the_map": is_on_the_map(scene)}
    return {**about, "first_panel": scene.first_panel, "panels": panels}


def as_geojson(shapes: Sequence[Shape], scene: Scene, question: str) -> dict[str, Any]:
    """In the form that `eov scan` writes."""
    regions = [Region(shape.label, shape.score, _outline(shape)) for shape in shapes if shape.kind == "mask"]
    found = Survey([shape for shape in shapes if shape.kind != "mask"], regions)
    with tempfile.TemporaryDirectory() as folder:
        write_geojson(path := Path(folder, "answer.geojson"), found, scene, question)
        return json.loads(path.read_bytes())


def _outline(mask: Shape) -> shapely.Geometry:
    assert mask.cells is not None
    (x1, y1, x2, y2), (rows, columns) = mask.coordinates, mask.cells.shape
    to_pixels = Affine((x2 - x1) / columns, 0, x1, 0, (y2 - y1) / rows, y1)
    parts = features.shapes(mask.cells.astype("uint8"), mask.cells, transform=to_pixels)
    return shapely.union_all([shapely.geometry.shape(part) for part, _ in parts])
