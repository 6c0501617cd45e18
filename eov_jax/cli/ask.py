"""`eov ask`."""

import json
import logging
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from eov_jax.cli import media
from eov_jax.errors import EovError

if TYPE_CHECKING:
    from eov_jax.infer.answers import Answer

log = logging.getLogger(__name__)

ModelArgument = Annotated[str, typer.Argument(help="A model folder, a Hugging Face folder or a Hub id.")]
MaxTokensOption = Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")]
PrecisionOption = Annotated[
    Literal["float32", "bfloat16"] | None, typer.Option(help="By default float32 on the CPU, else bfloat16.")
]
TensorOption = Annotated[int, typer.Option(min=1, help="Devices that share one copy of the weights.")]
TemperatureOption = Annotated[float, typer.Option(min=0, help="0 takes the likeliest token each time.")]
TopKOption = Annotated[int, typer.Option(min=0, help="Sample among this many tokens; 0 for all.")]
TopPOption = Annotated[
    float, typer.Option(min=0, max=1, help="Sample among tokens of this much probability.")
]
SeedOption = Annotated[int, typer.Option(help="The seed of sampling.")]


def ask(
    model: ModelArgument,
    question: Annotated[
        list[str],
        typer.Option(
            "--question", "-q", help="May be repeated, and may hold <region>x1, y1, x2, y2</region>."
        ),
    ],
    files: Annotated[
        list[str] | None, typer.Argument(help="Pictures, rasters or a video, of one scene.")
    ] = None,
    sensor: media.SensorOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each answer as one line of JSON.")] = False,
    plot: Annotated[
        str | None, typer.Option(metavar="OUT.png", help="Draw the objects on the image.")
    ] = None,
    max_tokens: MaxTokensOption = 512,
    temperature: TemperatureOption = 0.0,
    top_k: TopKOption = 0,
    top_p: TopPOption = 1.0,
    seed: SeedOption = 0,
    precision: PrecisionOption = None,
    tensor: TensorOption = 1,
    bands: media.BandsOption = None,
    units: media.UnitsOption = None,
    date: media.DateOption = None,
    scale: media.ScaleOption = None,
    offset: media.OffsetOption = None,
) -> None:
    """Ask a model about an image."""
    import eov_jax
    from eov_jax.config import MeshConfig
    from eov_jax.sensors.scene import open_scene

    described = media.describe(files or [], sensor, bands, units, date, scale, offset)
    open_scene(described)  # a mistake is reported before the weights load
    if plot:
        _check_plot(plot, files or [])
    loaded = eov_jax.load(model, precision, MeshConfig(tensor=tensor))
    scene = loaded.open(described)
    answers = loaded.ask(
        scene, question, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    for text, answer in zip(question, answers, strict=True):
        if as_json:
            print(json.dumps({"question": text, **answer.to_json()}))
        else:
            print(f"> {text}\n{_readable(answer)}" if len(answers) > 1 else _readable(answer))
        if answer.looped:
            log.warning("The answer repeats itself.")
        elif answer.truncated:
            log.warning("The answer was cut at %d tokens; see --max-tokens.", len(answer.tokens))
    if plot:
        from eov_jax.data.files import staged
        from eov_jax.draw import draw_shapes

        shapes = [shape for answer in answers for shape in answer.objects]
        with staged(plot) as draft:
            picture = draw_shapes(scene.read()[scene.first_panel], shapes, scene.size)
            picture.save(draft, "PNG" if plot.lower().endswith(".png") else "JPEG")


def _check_plot(plot: str, files: list[str]) -> None:
    from os.path import realpath

    if not files:
        raise EovError("--plot needs an image to draw on")
    if not plot.lower().endswith((".png", ".jpg", ".jpeg")):
        raise EovError(f"--plot {plot} must end in .png or .jpg")
    if realpath(plot) in map(realpath, files):
        raise EovError(f"--plot {plot} would overwrite an input")


def _readable(answer: "Answer") -> str:
    """The words, then a line for each object in pixels, in place of its tokens."""
    lines = [answer.words] if answer.words else []
    for shape in answer.objects:
        coordinates = [round(value, 1) for value in shape.coordinates]
        lines.append(f"{shape.label or 'object'}: {shape.kind} {coordinates}, score {shape.score:.2f}")
    return "\n".join(lines)
