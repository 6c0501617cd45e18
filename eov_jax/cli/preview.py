"""`eov preview`: what the model will see."""

import os
from typing import Annotated

import typer

from eov_jax.cli import media


def preview(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files or product folders of one place.")
    ],
    out: Annotated[str, typer.Option(help="The PNG file to write.")],
    sensor: media.SensorOption = None,
    bands: media.BandsOption = None,
    units: media.UnitsOption = None,
    date: media.DateOption = None,
    scale: media.ScaleOption = None,
    offset: media.OffsetOption = None,
    model: Annotated[str | None, typer.Option(help="Use this model's recipe and picture size.")] = None,
) -> None:
    """Draw the panels that a model is given for these files, each with its name."""
    from eov_jax.data.files import staged
    from eov_jax.draw import contact_sheet
    from eov_jax.errors import EovError
    from eov_jax.sensors.scene import open_scene

    if not out.lower().endswith(".png") or os.path.realpath(out) in map(os.path.realpath, files):
        raise EovError(f"--out {out} must end in .png, and not be one of the inputs")
    described = media.describe(files, sensor, bands, units, date, scale, offset)
    if model is None:
        scene = open_scene(described)
        pixels = scene.read()
    else:
        from eov_jax.prompt.prompter import Prompter
        from eov_jax.prompt.resize import resize
        from eov_jax.weights.folder import open_model

        stored = open_model(model)
        scene, settings = open_scene(described, stored.config.sensors), stored.config.pixels
        pictures, whole = Prompter(stored.config, stored.tokenizer).pictures(scene.panels), scene.read()
        sized = [(whole[panel], picture.size) for picture in pictures for panel in picture.panels]
        pixels = [resize(panel, size, settings.resample, settings.staging_edge) for panel, size in sized]
    names = [
        p.name or scene.modality if p.seconds is None else f"{p.name} {p.seconds:.1f} s".strip()
        for p in scene.panels
    ]
    with staged(out) as draft:
        contact_sheet(pixels, names).save(draft, "PNG")
    crs = scene.georeference and scene.georeference.crs
    place = (":".join(crs.to_authority() or ()) or "a custom projection") if crs else "not on the map"
    print(f"{out}: {scene.modality}, {scene.size[0]} x {scene.size[1]} pixels, {place}")
    for name, panel in zip(names, pixels, strict=True):
        print(f"  {name}: {panel.shape[1]} x {panel.shape[0]}")
