"""Imported shapes: turning them, and bringing them inside their image."""

import math
from collections.abc import Sequence

from eov_jax.data.findings import Findings
from eov_jax.data.records import Object
from eov_jax.slis.shapes import Size


def turned_box(x: float, y: float, width: float, height: float, radians: float) -> tuple[float, ...]:
    """The corners of a box about the centre (x, y), turned clockwise on screen."""
    cos, sin = math.cos(radians), math.sin(radians)
    offsets = [(dx * width / 2, dy * height / 2) for dx, dy in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return tuple(value for dx, dy in offsets for value in (x + dx * cos - dy * sin, y + dx * sin + dy * cos))


def in_pixels(coordinates: Sequence[float], size: Size, scale: float = 1.0) -> tuple[float, ...]:
    """Coordinates that run from 0 to `scale` along each side."""
    return tuple(value * size[axis % 2] / scale for axis, value in enumerate(coordinates))


def is_inside(coordinates: Sequence[float], size: Size, margin: float = 0.0) -> bool:
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(coordinates) >= -margin and max(xs) <= size[0] + margin and max(ys) <= size[1] + margin


def centre(coordinates: Sequence[float]) -> tuple[float, float]:
    corners = len(coordinates) // 2
    return sum(coordinates[0::2]) / corners, sum(coordinates[1::2]) / corners


def has_area(coordinates: Sequence[float]) -> bool:
    return len(set(coordinates[0::2])) > 1 and len(set(coordinates[1::2])) > 1


def fit(thing: Object, size: Size, where: object, notes: Findings) -> Object | None:
    """The object clipped to the image, to a hundredth of a pixel; None if nothing of it is left.

    Clipping would bend a rotated box, so one whose centre is inside keeps its corners.
    """
    clipped = False

    def clip(coordinates: Sequence[float]) -> tuple[float, ...]:
        nonlocal clipped
        if not is_inside(coordinates, size):
            clipped |= not is_inside(coordinates, size, margin=0.005)
            coordinates = [min(max(value, 0.0), size[axis % 2]) for axis, value in enumerate(coordinates)]
        return _rounded(coordinates)

    def outlines(given: Sequence[Sequence[float]]) -> tuple[tuple[float, ...], ...]:
        nonlocal clipped
        clipped |= not all(is_inside(outline, size, margin=0.005) for outline in given)
        return tuple(_rounded(piece) for outline in given for piece in _pieces_inside(outline, size))

    box, rotated = thing.box and clip(thing.box), thing.rotated_box and _rounded(thing.rotated_box)
    if rotated and not is_inside(centre(rotated), size):
        rotated = clip(rotated)
    update = {
        "box": box if box and has_area(box) else None,
        "rotated_box": rotated if rotated and has_area(rotated) else None,
        "point": thing.point if thing.point and is_inside(thing.point, size) else None,
        "polygons": outlines(thing.polygons),
    }
    place = f"{where}: {thing.label}"
    if not (thing.rle or any(update.values())):
        notes.add("skipped, shape with no area inside the image", place)
        return None
    if clipped:
        notes.add("shape clipped to the image", place)
    elif rotated and not is_inside(rotated, size):
        notes.add("rotated box kept with a corner outside the image", place)
    return thing.model_copy(update=update)


def _rounded(coordinates: Sequence[float]) -> tuple[float, ...]:
    return tuple(round(float(value), 2) for value in coordinates)


def _pieces_inside(outline: Sequence[float], size: Size) -> list[Sequence[float]]:
    if is_inside(outline, size):
        return [outline]
    import shapely

    polygon = shapely.make_valid(shapely.Polygon(zip(outline[0::2], outline[1::2], strict=True)))
    pieces = shapely.get_parts(shapely.get_parts(polygon & shapely.box(0, 0, *size)))
    return [shapely.get_coordinates(piece.exterior)[:-1].ravel().tolist() for piece in pieces if piece.area]
