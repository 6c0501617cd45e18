"""A prediction: one question with its truth and its answer, which is all that scoring needs."""

import operator
import re
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from etils import epath
from pycocotools import mask as coco
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from eov_jax.config import Settings
from eov_jax.data.facts import given_kind, shape_of
from eov_jax.data.importers.markup import SCALES, split_boxes
from eov_jax.data.records import Object, RunLengths
from eov_jax.errors import EovError, check_version, explain
from eov_jax.slis.shapes import Kind, Shape, Size
from eov_jax.slis.vocabulary import COORDINATE_COUNTS

PREDICTION_VERSION = 1
MOST_MASK_CELLS = 2**28
_FORM = (
    'A prediction is one line of JSON such as {"dataset": "ucm", "task": "classify", "truth": "port", '
    '"answer": "beach"}; `eov eval` writes them, while the rows of `eov predict` hold no truth'
)
_SPATIAL = re.compile(r"<\|label\|>[^<]*|<\|[/\w]{1,16}\|>")


class _ShapeFields(Settings):
    """What `Shape.to_json` writes. A mask may also be in COCO's compressed form."""

    label: str = ""
    kind: Kind
    coordinates: tuple[Annotated[float, Field(ge=-1e7, le=1e7)], ...]
    score: float = 1.0
    mask: RunLengths | tuple[Annotated[str, Field(pattern="^[01]+$")], ...] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.coordinates) != COORDINATE_COUNTS[self.kind]:
            raise ValueError(f"a {self.kind} has {COORDINATE_COUNTS[self.kind]} coordinates")
        if len(self.coordinates) == 4 and any(map(operator.gt, self.coordinates, self.coordinates[2:])):
            raise ValueError("a box is [x1, y1, x2, y2] with x1 <= x2 and y1 <= y2")
        if (self.kind == "mask") != bool(self.mask):
            raise ValueError("an object has a `mask` if its kind is mask, and only then")
        if isinstance(self.mask, RunLengths):
            if self.mask.size[0] * self.mask.size[1] > MOST_MASK_CELLS:
                raise ValueError(f"a mask has at most {MOST_MASK_CELLS:,} cells")
        elif self.mask and len({len(row) for row in self.mask}) > 1:
            raise ValueError("the rows of a mask differ in length")
        return self


def _read_shape(value: Any) -> Shape:
    if isinstance(value, Shape):
        return value
    fields = _ShapeFields.model_validate(value)
    if not isinstance(fields.mask, RunLengths):
        return Shape.from_json(fields.model_dump())
    cells = coco.decode(fields.mask.model_dump()).astype(bool)
    if _compress(cells) != fields.mask:  # the decoder leaves what the runs do not reach unset
        raise ValueError("the runs of a mask do not fill its size")
    return Shape(fields.label, "mask", fields.coordinates, fields.score, cells)


def _write_shape(shape: Shape) -> dict[str, Any]:
    fields = shape.to_json()
    if shape.cells is not None:
        fields["mask"] = _compress(shape.cells).model_dump()
    return fields


def _compress(cells: np.ndarray) -> RunLengths:
    return RunLengths.model_validate(coco.encode(np.asfortranarray(cells, np.uint8)))


if TYPE_CHECKING:
    Shapes = tuple[Shape, ...]
else:  # pydantic cannot look inside a `Shape`
    Shapes = tuple[Annotated[Any, PlainValidator(_read_shape), PlainSerializer(_write_shape)], ...]


class Said(BaseModel):
    """A question or an answer. Other keys are let through, since other programs write answers too."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    text: str = ""
    objects: Shapes = ()
    truncated: bool = False

    @property
    def words(self) -> str:
        """The text without its spatial tokens."""
        return _SPATIAL.sub("", self.text)

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str | int | float) else value


class Prediction(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    version: int = PREDICTION_VERSION
    id: str = ""  # of the record; questions that share one are resampled together
    dataset: str
    task: str
    group: str | None = None  # the benchmark's own question type
    modality: str = ""
    size: tuple[PositiveInt, PositiveInt] | None = None
    question: Said = Said()
    truth: Said
    answer: Said
    references: tuple[str, ...] = ()  # every right answer, where there are several
    labels: tuple[str, ...] = ()  # those of a multi-label truth, since a label may hold a comma
    label_choices: tuple[str, ...] = ()
    ignored: Shapes = ()  # pixels with no label, where a mask is neither right nor wrong
    difficult: tuple[NonNegativeInt, ...] = ()  # indices among the true objects
    scanned: bool = False
    judge: str | None = None  # the model that gave `rating` or `verdict`
    rating: Annotated[int, Field(ge=1, le=5)] | None = None
    verdict: bool | None = None
    record: int | None = None  # its index in the data
    data_hash: str = ""
    weights_hash: str = ""

    @property
    def right_answers(self) -> tuple[str, ...]:
        return self.references or (self.truth.text,)

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        check_version("the prediction", version, PREDICTION_VERSION)
        return version

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(index >= len(self.truth.objects) for index in self.difficult):
            raise ValueError("`difficult` names an object that the truth lacks")
        return self

    def to_json(self) -> str:
        """One line, with the version and no other default."""
        fields = self.model_dump_json(exclude_defaults=True, exclude={"version"})
        return f'{{"version":{PREDICTION_VERSION},{fields[1:]}'


def check_convention(convention: str | None) -> None:
    if convention not in (None, *SCALES):
        raise EovError(f"--boxes must be one of {', '.join(SCALES)}")


def with_text_boxes(row: Prediction, convention: str) -> Prediction:
    """The boxes that an answer spells as text, as objects. A malformed one leaves the answer unparsed."""
    if row.answer.objects:
        return row
    size = size_of(row)
    try:
        parts = split_boxes(row.answer.text, convention, size)
    except (ValueError, LookupError, TypeError, RecursionError):
        return row
    boxes = [part for part in parts if isinstance(part, Object)]
    if len({shape.label for shape in row.truth.objects}) <= 1:  # one class was asked for, in whatever words
        boxes = [box.model_copy(update={"label": ""}) for box in boxes]
    shapes = tuple(filter(None, (shape_of(box, given_kind(box) or "box", size) for box in boxes)))
    return row.model_copy(update={"answer": row.answer.model_copy(update={"objects": shapes})})


def size_of(row: Prediction) -> Size:
    if row.size is None:
        raise EovError(f"{row.dataset}/{row.task}, id {row.id!r}: scoring it needs the image's `size`")
    return row.size


def read_predictions(path: epath.Path) -> list[Prediction]:
    predictions = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    predictions.append(Prediction.model_validate_json(text))
            except ValidationError as error:
                raise EovError(f"{path}:{number}: {explain(error)}. {_FORM}") from None
            except (EovError, UnicodeDecodeError) as error:
                raise EovError(f"{path}:{number}: {error}") from None
    if not predictions:
        raise EovError(f"{path} holds no predictions")
    return predictions
