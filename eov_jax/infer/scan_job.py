"""A scan from files to files: it shows its progress, resumes, and never leaves half an output."""

import glob
import hashlib
import logging
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from etils import epath

from eov_jax.data.files import is_remote, staged
from eov_jax.errors import EovError
from eov_jax.infer.answers import MAX_TOKENS
from eov_jax.infer.scan import Survey, ask_windows, combine, tiling_of
from eov_jax.infer.scan_output import is_class_raster, is_on_the_map, write_classes, write_geojson
from eov_jax.progress import progress_bar
from eov_jax.sensors.scene import Scene

if TYPE_CHECKING:
    from eov_jax.infer.model import Model

log = logging.getLogger(__name__)


def scan_to_files(
    model: "Model",
    scene: Scene,
    question: str,
    out: str,
    threshold: float | None = None,
    max_tokens: int = MAX_TOKENS,
) -> Survey:
    """Writes `out`, and for masks or classes a GeoTIFF beside it."""
    target, tiling = epath.Path(out), tiling_of(model.config, scene)
    if target.suffix.lower() not in (".geojson", ".json"):
        raise EovError(f"{out}: the output is GeoJSON, so its name ends in .geojson")
    folder = Path(tempfile.gettempdir() if is_remote(out) else target.parent)
    folder.mkdir(parents=True, exist_ok=True)
    journal = folder / f".{target.name}.{_identity(model, scene, question, max_tokens)}.progress"
    with progress_bar() as progress:
        task = progress.add_task("Windows", total=len(tiling))
        answers = ask_windows(
            model, scene, question, tiling, max_tokens, journal, lambda: progress.advance(task)
        )
        found = combine(answers, tiling, model.config, threshold)
    if found.has_masks:
        with staged(raster := _raster_path(target)) as draft:
            write_classes(draft, found.regions, scene)
        log.info("Wrote %s", raster)
    with staged(target) as draft:
        unplaced = write_geojson(draft, found, scene, question)
    for stale in folder.glob(f".{glob.escape(target.name)}.*.progress"):
        stale.unlink()
    if not is_on_the_map(scene):
        log.warning("%s is not on the map, so coordinates are its pixels, with y down.", scene.name)
    if unplaced:
        log.warning("%d objects reach off the globe, so they have a pixel box and no geometry.", unplaced)
    if found.truncated:
        log.warning(
            "%d windows' answers were cut at %d tokens; see --max-tokens.", found.truncated, max_tokens
        )
    return found


def _raster_path(target: epath.Path) -> epath.Path:
    """X.tif for X.geojson, unless that is someone else's file, such as the scene itself."""
    for path in (target.with_suffix(".tif"), target.with_suffix(".classes.tif")):
        if not path.exists() or is_class_raster(path):
            return path
    raise EovError(f"{path} exists and no scan wrote it: move it, and run the same command to finish")


def _identity(model: "Model", scene: Scene, question: str, max_tokens: int) -> str:
    """Changes with anything that could change a window's answer."""
    paths = [Path(media.name).absolute() for media in scene.media]
    files = [file for path in paths for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    versions = [(str(file), os.path.getsize(file), os.path.getmtime(file)) for file in files]
    described = [media.model_dump(exclude={"path"}) for media in scene.media]
    precision = {str(weight.dtype) for weight in model.params.values()}
    facts = model.fingerprint, model.config, sorted(precision), described, versions, question, max_tokens
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
