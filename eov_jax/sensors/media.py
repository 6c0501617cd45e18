"""One input as a user or a record describes it."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from eov_jax.config import Sensor, Settings

Modality = Literal["natural", "optical", "sar", "infrared", "multispectral", "temporal", "video", "fusion"]


class Media(Settings):
    """A file, a product folder or pixels in memory. What is left unset is read from the file."""

    path: str | None = None
    content: Any = Field(default=None, exclude=True, repr=False)  # a file's bytes, a PIL image or an array
    sensor: Sensor | None = None
    size: tuple[PositiveInt, PositiveInt] | None = None  # width, height
    date: str | None = None
    bands: tuple[str, ...] | None = None  # the name of each band, in the file's order
    units: Literal["amplitude", "power", "decibels", "reflectance"] | None = None
    fps: float | None = None  # of a video given as an array of frames

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is None and self.content is None:
            raise ValueError("media needs a path")
        return self
