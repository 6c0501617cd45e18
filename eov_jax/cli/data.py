"""`eov data`: making and inspecting records."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from eov_jax.cli.media import BandsOption, OffsetOption, ScaleOption, SensorOption, UnitsOption, describe
from eov_jax.errors import EovError

if TYPE_CHECKING:
    from eov_jax.data.check import Run

app = typer.Typer(help="Import, check, show and pack records.", no_args_is_help=True, rich_markup_mode=None)

_FORMATS = (
    "folder, coco, yolo, dota, voc, rsvg, geojson, masks, change, bigearthnet, captions, rsvqa, vrsbench, "
    "sarlang, earthmind, llava or messages."
)
_BOXES = "How boxes in text are written: geochat, vrsbench, qwen, 0-1, 0-100, 0-1000, pixels, or text (kept)."


Data = Annotated[str, typer.Argument(help="A JSON-lines file, packed shards or a TFDS folder.")]


@app.command("import")
def import_(
    format_name: Annotated[str, typer.Argument(metavar="FORMAT", help=_FORMATS)],
    path: Annotated[Path, typer.Argument(help="The label file or folder.")],
    out: Annotated[str, typer.Option(help="The JSON-lines file to write.")],
    sensor: SensorOption = None,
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
    bands: BandsOption = None,
    units: UnitsOption = None,
    scale: ScaleOption = None,
    offset: OffsetOption = None,
    label_property: Annotated[str | None, typer.Option(help="geojson: the property with the class.")] = None,
) -> None:
    """Turn a labelled data set into records."""
    from eov_jax.data.importers.job import Job
    from eov_jax.data.importers.run import import_records
    from eov_jax.data.importers.text import parse_classes

    folders = describe(images or [path], sensor, bands, units, scale=scale, offset=offset)
    job = Job(
        path,
        [folder.model_dump(include={"sensor", "bands", "units", "scale", "offset"}) for folder in folders],
        images or (),
        classes=parse_classes(classes) if classes else {},
        split=split,
        boxes=boxes,
        unlabelled=tuple(unlabelled or ()),
        label_property=label_property,
    )
    counts = import_records(format_name, job, out, dataset, without or ())
    print(f"{out}: " + ", ".join(f"{count:,} {kind}" for kind, count in counts.items()))


@app.command()
def check(
    data: Annotated[list[str], typer.Argument(help="Records; val or test in a name means validation.")],
    val: Annotated[list[str] | None, typer.Option(help="Validation records, whatever their name.")] = None,
    config: Annotated[str | None, typer.Option(help="A preset or config file to measure lengths by.")] = None,
    assignments: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE, for the config.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every count and finding as JSON.")] = False,
) -> None:
    """Find every problem in records, and count them by sensor, task and class."""
    from eov_jax.data.check import check
    from eov_jax.data.importers.layout import splits_in

    if assignments and not config:
        raise typer.BadParameter("it needs --config", param_hint="--set")
    held_out = [path for path in data if splits_in(Path(path).name) & {"val", "test"}]
    training, validation = [path for path in data if path not in held_out], [*held_out, *(val or ())]
    report = check(training, validation, _run_of(config, assignments or [], data) if config else None)
    findings = {
        "counts": report.counts,
        "warnings": report.warnings.places,
        "problems": report.problems.places,
    }
    print(json.dumps({"version": 1, **findings}) if as_json else report.describe(most=20))
    raise typer.Exit(bool(report.problems))


def _run_of(name: str, assignments: list[str], data: list[str]) -> "Run":
    from eov_jax.data.check import Run, sample_texts
    from eov_jax.prompt.prompter import Prompter
    from eov_jax.train.recipe import load_config
    from eov_jax.train.start import starting_model
    from eov_jax.weights.folder import open_description

    config = load_config(name, assignments)
    stored = open_description(config.init_from) if config.init_from else None
    model, tokenizer = starting_model(config, stored, lambda: sample_texts(data, config.questions))
    return Run(Prompter(model, tokenizer), model.sensors, config.questions, config.batch.row_tokens)


@app.command()
def show(
    data: Data,
    out: Annotated[str, typer.Option(help="The page to write.")] = "records.html",
    count: Annotated[int, typer.Option(min=1, max=1000, help="Records to show, evenly spread.")] = 24,
) -> None:
    """Write a page of records with their labels drawn."""
    from eov_jax.data.show import show
    from eov_jax.data.sources import open_source

    failed = show(open_source(data), out, count)
    print(out)
    if failed:
        raise EovError(f"{failed} of the records could not be shown; the page says why")


@app.command()
def pack(
    data: Data,
    out: Annotated[str, typer.Option(help="The folder for the shards, local or in object storage.")],
    workers: Annotated[int, typer.Option(min=1, max=64, help="Shards written at once.")] = 8,
) -> None:
    """Pack records and their files into ArrayRecord shards. The same command resumes."""
    from eov_jax.data.shards import pack
    from eov_jax.data.sources import open_source

    manifest = pack(open_source(data), out, workers)
    print(f"{out}: {sum(manifest.shards):,} records in {len(manifest.shards)} shards")
