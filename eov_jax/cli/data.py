"""`eov data`: making and inspecting records."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

app = typer.Typer(help="Import, check, show and pack records.", no_args_is_help=True, rich_markup_mode=None)

_FORMATS = (
    "folder, coco, yolo, dota, voc, rsvg, geojson, masks, change, bigearthnet, captions, rsvqa, vrsbench, "
    "sarlang, earthmind, llava or messages."
)
_BOXES = "How boxes in text are written: geochat, vrsbench, qwen, 0-1, 0-100, 0-1000, pixels, or text (kept)."


@app.callback()
def _group() -> None:
    pass


@app.command("import")
def import_(
    format_name: Annotated[str, typer.Argument(metavar="FORMAT", help=_FORMATS)],
    path: Annotated[Path, typer.Argument(help="The label file or folder.")],
    out: Annotated[str, typer.Option(help="The JSON-lines file to write.")],
    sensor: Annotated[
        list[str] | None, typer.Option(help="natural, optical, sar, infrared or multispectral.")
    ] = None,
    images: Annotated[
        list[Path] | None, typer.Option(help="The images' folder; by default found near the labels.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="Its name in scores; by default its folder's.")] = None,
    split: Annotated[str | None, typer.Option(help="A split's name, or a file that lists it.")] = None,
    classes: Annotated[
        str | None, typer.Option(help='Names of class numbers: "plane,ship", "0=land,255=sea" or a file.')
    ] = None,
    without: Annotated[list[str] | None, typer.Option(help="An object class to leave out.")] = None,
    unlabelled: Annotated[list[int] | None, typer.Option(help="A mask value that means no data.")] = None,
    boxes: Annotated[str | None, typer.Option(help=_BOXES)] = None,
    bands: Annotated[str | None, typer.Option(help="Band names or a preset, if the files have none.")] = None,
    units: Annotated[str | None, typer.Option(help="amplitude, power, decibels or reflectance.")] = None,
    label_property: Annotated[str | None, typer.Option(help="geojson: the property with the class.")] = None,
) -> None:
    """Turn a labelled data set into records."""
    from eov_jax.config import Sensor
    from eov_jax.data.importers.job import Job
    from eov_jax.data.importers.run import import_records
    from eov_jax.data.importers.text import parse_classes

    sensors: Any = [name.lower() for name in sensor or ()]
    if not set(sensors) <= set(get_args(Sensor)):
        raise typer.BadParameter(f"choose from {', '.join(get_args(Sensor))}", param_hint="--sensor")
    job = Job(
        path,
        sensors,
        images or (),
        classes=parse_classes(classes) if classes else {},
        split=split,
        boxes=boxes,
        unlabelled=tuple(unlabelled or ()),
        bands=bands,
        units=units,
        label_property=label_property,
    )
    counts = import_records(format_name, job, out, dataset, without or ())
    print(f"{out}: " + ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))
