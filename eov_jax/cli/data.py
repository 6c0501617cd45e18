"""`eov data`: making and inspecting records."""

from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer(help="Import, check, show and pack records.", no_args_is_help=True, rich_markup_mode=None)

Sensor = Literal["natural", "optical", "sar", "infrared", "multispectral"]


@app.callback()
def _group() -> None:
    pass


@app.command("import")
def import_(
    format_name: Annotated[str, typer.Argument(metavar="FORMAT", help="folder, coco or geojson.")],
    path: Annotated[Path, typer.Argument(help="The label file or folder.")],
    out: Annotated[str, typer.Option(help="The JSON-lines file to write.")],
    sensor: Annotated[Sensor | None, typer.Option(help="What took the images.")] = None,
    images: Annotated[
        list[Path] | None, typer.Option(help="The images' folder; by default found near the labels.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="Its name in scores; by default its folder's.")] = None,
    split: Annotated[str | None, typer.Option(help="A split's name, or a file that lists it.")] = None,
    classes: Annotated[
        str | None, typer.Option(help='Names of class numbers: "plane,ship", "0=land,255=sea" or a file.')
    ] = None,
    without: Annotated[list[str] | None, typer.Option(help="An object class to leave out.")] = None,
    label_property: Annotated[str | None, typer.Option(help="geojson: the property with the class.")] = None,
) -> None:
    """Turn a labelled data set into records."""
    from eov_jax.data.importers.job import Job
    from eov_jax.data.importers.run import import_records

    job = Job(path, sensor, images or (), split=split, label_property=label_property)
    counts = import_records(format_name, job, out, dataset, without or ())
    print(f"{out}: " + ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))
