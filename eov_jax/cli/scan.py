"""`eov scan`: a whole scene, onto the map."""

from typing import Annotated

import typer

from eov_jax.cli import ask, media


def scan(
    model: ask.ModelArgument,
    files: Annotated[
        list[str], typer.Argument(metavar="SCENE...", help="Files or product folders of one place.")
    ],
    question: Annotated[str, typer.Option("-q", "--question", help="What to ask of every window.")],
    out: Annotated[str, typer.Option(help="The GeoJSON file. Masks and classes also give a .tif beside it.")],
    sensor: media.SensorOption = None,
    bands: media.BandsOption = None,
    units: media.UnitsOption = None,
    date: media.DateOption = None,
    scale: media.ScaleOption = None,
    offset: media.OffsetOption = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="The least score; by default the model's.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer for one window.")] = 512,
    precision: ask.PrecisionOption = None,
    tensor: ask.TensorOption = 1,
) -> None:
    """Ask one question of every window of a scene, and merge the answers. Run it again to resume."""
    import eov_jax
    from eov_jax.config import MeshConfig
    from eov_jax.infer.scan_job import scan_to_files
    from eov_jax.sensors.scene import open_scene

    described = media.describe(files, sensor, bands, units, date, scale, offset)
    open_scene(described)  # a mistake in the files shows before the weights load
    loaded = eov_jax.load(model, precision, MeshConfig(tensor=tensor))
    scene = open_scene(described, loaded.config.sensors)
    print(f"{out}: {scan_to_files(loaded, scene, question, out, threshold, max_tokens).summary}")
