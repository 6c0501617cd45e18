"""An object's geometry in any kind that its annotation implies, and the regions of a label map."""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Int

from eov_jax.data.records import LabelMap, Object, Record, RunLengths
from eov_jax.errors import EovError
from eov_jax.slis.shapes import Box, Kind, Shape, Size, Window, mask_shape

if TYPE_CHECKING:
    from eov_jax.sensors.scene import Scene

Pixels = Bool[np.ndarray, "height width"]

# pycocotools' compiled decoder predates NumPy 2's `copy` keyword; its result is right.
warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning, "pycocotools")


def given_kind(item: Object) -> Kind | None:
    """The most exact geometry that the object was given."""
    if item.polygons or item.rle:
        return "mask"
    return "rotated_box" if item.rotated_box else "box" if item.box else "point" if item.point else None


def has_kind(item: Object, kind: Kind) -> bool:
    """Whether the kind is given or follows. A box implies neither a mask nor an orientation."""
    order = (None, "point", "box", "rotated_box", "mask")
    return order.index(given_kind(item)) >= order.index(kind)


def extent_of(item: Object, size: Size) -> Box | None:
    """The object's box, clipped to the image; a point's has no area."""
    if item.box:
        x1, y1, x2, y2 = item.box
    elif item.rle and not item.polygons:
        from pycocotools import mask as coco

        x1, y1, width, height = coco.toBbox(_runs(item.rle, size)).tolist()
        return (x1, y1, x1 + width, y1 + height) if width else None
    elif outlines := item.polygons or [values for values in [item.rotated_box or item.point] if values]:
        x1, y1, x2, y2 = _bounds(outlines)
    else:
        return None
    return max(x1, 0), max(y1, 0), min(x2, size[0]), min(y2, size[1])


def shape_of(item: Object, kind: Kind, size: Size) -> Shape | None:
    """The object as one kind of shape, in an image of `size`; None if its annotation does not imply one."""
    if not has_kind(item, kind):
        return None
    if kind == "rotated_box" and (item.rotated_box or item.polygons):
        corners = item.rotated_box or _rotated_box(np.concatenate(item.polygons).reshape(-1, 2))
        return Shape(item.label, kind, corners, image_size=size)
    if kind == "point" and item.point:
        return Shape(item.label, kind, item.point, image_size=size)
    if kind != "box" and given_kind(item) == "mask":
        mask = footprint(item, size)
        return mask and from_mask(mask, kind, size)
    box = extent_of(item, size)
    if box is None or box[0] > box[2] or box[1] > box[3]:  # wholly outside the image
        return None
    return Shape(item.label, kind, box if kind == "box" else centre(box), image_size=size)


def from_mask(mask: Shape, kind: Kind, size: Size) -> Shape:
    """A mask with one cell a pixel, as any kind of shape. Its point is its pixel nearest the centroid."""
    if kind in ("mask", "box"):
        cells = mask.cells if kind == "mask" else None
        return Shape(mask.label, kind, mask.coordinates, cells=cells, image_size=size)
    assert mask.cells is not None
    if kind == "point":
        pixels = np.argwhere(mask.cells)[:, ::-1] + mask.coordinates[:2]
        nearest = pixels[np.square(pixels - pixels.mean(0)).sum(1).argmin()]
        return Shape(mask.label, kind, tuple((nearest + 0.5).tolist()), image_size=size)
    rows = np.flatnonzero(mask.cells.any(1))
    ends = mask.cells[rows].argmax(1), mask.cells.shape[1] - mask.cells[rows, ::-1].argmax(1)
    corners = np.concatenate([np.stack([x, y], 1) for x in ends for y in (rows, rows + 1)])
    return Shape(mask.label, kind, _rotated_box(corners + mask.coordinates[:2]), image_size=size)


def footprint(item: Object, size: Size) -> Shape | None:
    """The pixels under an object's mask, or else its rotated box. Outlines are filled in their box only."""
    from pycocotools import mask as coco

    if item.rle and not item.polygons:
        try:
            return mask_shape(item.label, coco.decode(_runs(item.rle, size)))
        except ValueError:
            raise EovError(f"the `rle` of a {item.label!r} does not fit its size") from None
    outlines = item.polygons or [item.rotated_box or ()]
    x1, y1, x2, y2 = _bounds(outlines)
    x, y = max(math.floor(x1), 0), max(math.floor(y1), 0)
    width, height = min(math.ceil(x2), size[0]) - x, min(math.ceil(y2), size[1]) - y
    if width <= 0 or height <= 0:
        return None
    pixels = fill(outlines, (x, y, x + width, y + height))
    if item.holes:
        pixels &= ~fill(item.holes, (x, y, x + width, y + height))
    if not pixels.any():  # thinner than a pixel, yet still an object
        pixels[height // 2, width // 2] = True
    return mask_shape(item.label, pixels, (x, y))


def fill(outlines: Sequence[Sequence[float]], window: Window) -> Pixels:
    """The union of flat outlines over one window, by COCO's rule."""
    from pycocotools import mask as coco

    x1, y1, x2, y2 = window
    moved = [[value - window[index % 2] for index, value in enumerate(outline)] for outline in outlines]
    return coco.decode(coco.merge(coco.frPyObjects(moved, y2 - y1, x2 - x1))) != 0


def class_masks(label_map: LabelMap, values: Int[np.ndarray, "height width"]) -> dict[str, Pixels]:
    """The pixels of each class that occurs. Several values may share a class."""
    masks: dict[str, Pixels] = {}
    for value, name in label_map.classes.items():
        if value not in label_map.ignore and (pixels := values == value).any():
            masks[name] = masks[name] | pixels if name in masks else pixels
    return masks


def shapes_of(record: Record, scene: "Scene") -> list[Shape]:
    """All of a record's geometry, for drawing: each class of its maps, and each kind given for an object."""
    from eov_jax.sensors.labels import read_label_map

    shapes: list[Shape | None] = []
    for label_map in filter(None, (record.label_map, record.change_map)):
        for name, pixels in class_masks(label_map, read_label_map(label_map.media, scene)).items():
            mask = mask_shape(name, pixels)
            shapes.append(mask and from_mask(mask, "mask", scene.size))
    said = (part for turns in record.conversations for turn in turns for part in turn.content)
    for item in (*record.objects, *(part for part in said if isinstance(part, Object))):
        given: dict[Kind, object] = {
            "mask": item.polygons or item.rle,
            "rotated_box": item.rotated_box,
            "box": item.box,
            "point": item.point,
        }
        shapes += [shape_of(item, kind, scene.size) for kind, value in given.items() if value]
    return [shape for shape in shapes if shape]


def centre(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _runs(rle: RunLengths, size: Size) -> dict[str, Any]:
    if rle.size != (size[1], size[0]):
        raise EovError(
            f"an `rle` has size {list(rle.size)}, but its image has {[size[1], size[0]]} (height, width)"
        )
    return {"size": list(rle.size), "counts": rle.counts}


def _bounds(outlines: Sequence[Sequence[float]]) -> Box:
    xs = [x for outline in outlines for x in outline[0::2]]
    ys = [y for outline in outlines for y in outline[1::2]]
    return min(xs), min(ys), max(xs), max(ys)


def _rotated_box(points: np.ndarray) -> tuple[float, ...]:
    """The corners of the least rectangle around the points. Collinear points repeat their two ends."""
    import shapely

    corners = shapely.get_coordinates(shapely.oriented_envelope(shapely.linestrings(points)))
    if len(corners) < 4:
        corners = corners[[0, -1, -1, 0]]
    return tuple(corners[:4].ravel().tolist())
