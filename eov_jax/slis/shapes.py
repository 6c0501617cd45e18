"""Labelled geometry in pixels. The origin is the image's top-left corner, and y runs down."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

Kind = Literal["box", "rotated_box", "point", "mask"]
Box = tuple[float, float, float, float]  # x1, y1, x2, y2
Window = tuple[int, int, int, int]  # a box in whole pixels
Size = tuple[int, int]  # width, height


@dataclass(frozen=True, eq=False)
class Shape:
    """One object. A mask's `coordinates` are the box that its `cells` span, at any resolution."""

    label: str
    kind: Kind
    coordinates: tuple[float, ...]
    score: float = 1.0
    cells: "Bool[np.ndarray, 'rows columns'] | None" = field(default=None, repr=False)
    image_size: Size | None = field(default=None, repr=False)

    @property
    def corners(self) -> "Float[np.ndarray, 'corners 2']":
        """The outline, clockwise on screen for a box; a point has one corner."""
        if self.kind in ("box", "mask"):
            x1, y1, x2, y2 = self.coordinates
            return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], float)
        return np.array(self.coordinates, float).reshape(-1, 2)

    @property
    def bounds(self) -> Box:
        xs, ys = self.coordinates[0::2], self.coordinates[1::2]
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def window(self) -> Window:
        """The least box of whole pixels that holds the shape."""
        x1, y1, x2, y2 = self.bounds
        return math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)

    @property
    def mask(self) -> "Bool[np.ndarray, 'height width']":
        """The mask over the whole image."""
        if self.image_size is None:
            raise AttributeError(f"a {self.kind} with no image size has no mask")
        return self.mask_within((0, 0, *self.image_size))

    def mask_within(self, window: Window) -> "Bool[np.ndarray, 'height width']":
        """The mask over one window of the image: each pixel takes the cell under its centre."""
        if self.cells is None:
            raise AttributeError(f"a {self.kind} has no mask")
        x1, y1, x2, y2 = self.coordinates
        rows = _cell_indices(window[1], window[3], y1, y2, self.cells.shape[0])
        columns = _cell_indices(window[0], window[2], x1, x2, self.cells.shape[1])
        return np.pad(self.cells, 1)[rows + 1][:, columns + 1]

    def to_json(self) -> dict[str, Any]:
        """Plain fields. A mask's `cells` are rows of "0" and "1" that span its coordinates."""
        fields: dict[str, Any] = {
            "label": self.label,
            "kind": self.kind,
            "coordinates": [round(float(value), 3) for value in self.coordinates],
            "score": round(float(self.score), 6),
        }
        if self.cells is not None:
            fields["mask"] = [row.tobytes().decode() for row in self.cells.astype(np.uint8) + ord("0")]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any], image_size: Size | None = None) -> "Shape":
        rows = fields.get("mask")
        cells = (
            np.array([np.frombuffer(row.encode(), np.uint8) == ord("1") for row in rows]) if rows else None
        )
        coordinates = tuple(fields["coordinates"])
        return cls(fields["label"], fields["kind"], coordinates, fields.get("score", 1.0), cells, image_size)


def mask_shape(
    label: str, pixels: "Bool[np.ndarray, 'height width']", origin: tuple[int, int] = (0, 0)
) -> Shape | None:
    """The shape of a pixel mask whose top-left pixel lies at `origin`; None if no pixel is set."""
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    if not rows.size:
        return None
    x1, y1, x2, y2 = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
    x, y = origin
    return Shape(label, "mask", (x + x1, y + y1, x + x2, y + y2), cells=pixels[y1:y2, x1:x2] != 0)


def _cell_indices(start: int, stop: int, low: float, high: float, count: int) -> np.ndarray:
    """The cell under each pixel centre; -1 and `count` lie outside."""
    centres = np.arange(start, stop) + 0.5
    return np.clip(np.floor((centres - low) / max(high - low, 1e-9) * count), -1, count).astype(int)
