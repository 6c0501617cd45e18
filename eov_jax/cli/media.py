"""The options that describe input files, shared by `ask`, `scan` and `preview`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from eov_jax.sensors.media import Media

_EACH = 'Once for all files, or once for each ("auto" leaves it to the file).'

SensorOption = Annotated[
    list[str] | None,
    typer.Option(metavar="S", help=f"natural, optical, sar, infrared or multispectral. {_EACH}"),
]
BandsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAMES",
        help="Names in the file's order (VV,VH), a choice (red=3,green=2,blue=1), "
        "or a preset: sentinel2-l1c, sentinel2-l2a, eurosat, landsat8, enmap.",
    ),
]
UnitsOption = Annotated[
    list[str] | None, typer.Option(metavar="U", help="amplitude, power, decibels or reflectance.")
]
DateOption = Annotated[list[str] | None, typer.Option(metavar="DAY", help="Each file's date, as 2019-06-01.")]
ScaleOption = Annotated[
    list[str] | None, typer.Option(metavar="X", help="A measurement is the stored number x scale + offset.")
]
OffsetOption = Annotated[
    list[str] | None, typer.Option(metavar="X", help="-0.1 for Sentinel-2 numbers that include 1000.")
]


def describe(
    files: list[Any],
    sensor: list[str] | None = None,
    bands: list[str] | None = None,
    units: list[str] | None = None,
    date: list[str] | None = None,
    scale: list[str] | None = None,
    offset: list[str] | None = None,
) -> "list[Media]":
    from eov_jax.errors import EovError
    from eov_jax.sensors.media import as_media

    options = {
        "sensor": sensor,
        "bands": bands,
        "units": units,
        "date": date,
        "scale": scale,
        "offset": offset,
    }
    fields: list[dict[str, str]] = [{} for _ in files]
    for key, values in options.items():
        if values and len(values) not in (1, len(files)):
            raise EovError(
                f"--{key} is given {len(values)} times for {len(files)} files: give it once, or once for each"
            )
        for described, value in zip(fields, (values or []) * len(files), strict=False):
            if value != "auto":
                described[key] = value.lower() if key in ("sensor", "units") else value
    return [
        media for file, described in zip(files, fields, strict=True) for media in as_media(file, **described)
    ]
