"""Shapes to tokens, and back.

    <|label|>ship<|/label|><|box|><|loc12|><|loc40|><|loc88|><|loc97|><|/shape|><|box|>...

A label holds for every shape that follows it directly. A mask is its box, then the runs of its rows.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from .bins import box_from_bins, corner_bins, from_bins, to_bins
from .rle import from_runs, pool, to_runs
from .shapes import Kind, Shape, Size, mask_shape
from .vocabulary import Vocabulary

Piece = str | int  # words, or the id of a spatial token


@dataclass(frozen=True)
class Parsed:
    shapes: list[Shape]
    malformed: int  # shapes that were begun and not completed; an empty mask is not one


def reading_order(shapes: Iterable[Shape]) -> list[Shape]:
    """The canonical order: by label, then from top to bottom, then from left to right."""
    return sorted(shapes, key=lambda shape: (shape.label, shape.bounds[1], shape.bounds))


def encode_shapes(shapes: Iterable[Shape], vocabulary: Vocabulary, size: Size) -> list[Piece]:
    """In the order given. A shape with an empty label, such as a region in a question, has no label span."""
    pieces: list[Piece] = []
    for label, group in groupby(shapes, key=lambda shape: shape.label):
        if label or pieces:
            pieces += [vocabulary.label_start, label, vocabulary.label_end]
        for shape in group:
            pieces += [vocabulary.shape_starts[shape.kind], *_body(shape, vocabulary, size)]
            pieces.append(vocabulary.shape_end)
    return pieces


def parse(
    pieces: str | Sequence[Piece],
    vocabulary: Vocabulary,
    size: Size,
    confidences: Sequence[float] | None = None,
) -> Parsed:
    """Every whole shape, in pixels of an image of `size`.

    With a confidence for each piece, a shape's score is that of the tokens that open it (its label's
    too, if it is the first under that label) times the geometric mean of its coordinates'.
    """
    if isinstance(pieces, str):
        pieces = vocabulary.split(pieces)
    if confidences is None:
        confidences = [1.0] * len(pieces)
    kinds = {token: kind for kind, token in vocabulary.shape_starts.items()}
    shapes: list[Shape] = []
    malformed, label, opening, at = 0, "", 1.0, 0
    while at < len(pieces):
        piece, stop = pieces[at], at + 1
        if piece == vocabulary.label_start:
            while stop < len(pieces) and isinstance(pieces[stop], str):
                stop += 1
            label, opening = "".join(map(str, pieces[at + 1 : stop])), confidences[at]
        elif isinstance(piece, int) and piece in kinds:
            kind = kinds[piece]
            while stop < len(pieces) and _is_body(pieces[stop], vocabulary):
                stop += 1
            closed = stop < len(pieces) and pieces[stop] == vocabulary.shape_end
            body = [int(token) for token in pieces[at + 1 : stop]]
            found = _shapes_of(kind, body, vocabulary, size) if closed else None
            malformed += found is None
            located = confidences[at + 1 : at + 1 + vocabulary.coordinate_count(kind)]
            score = opening * confidences[at] * math.prod(located) ** (1 / max(len(located), 1))
            shapes += [replace(shape, label=label, score=score, image_size=size) for shape in found or ()]
            opening = 1.0
        elif isinstance(piece, str) and piece.strip():
            label, opening = "", 1.0
        at = stop
    return Parsed(shapes, malformed)


def _body(shape: Shape, vocabulary: Vocabulary, size: Size) -> list[int]:
    binning = corner_bins if shape.kind == "rotated_box" else to_bins
    bins = binning(shape.coordinates, size)[: vocabulary.coordinate_count(shape.kind)]
    tokens = [vocabulary.first_id + index for index in bins]
    if shape.kind == "mask":
        frame = shape.bounds if vocabulary.frame == "box" else (0, 0, *size)
        tokens += [vocabulary.run_id(*run) for run in to_runs(pool(shape, frame, vocabulary.grid))]
    return tokens


def _is_body(piece: Piece, vocabulary: Vocabulary) -> bool:
    return isinstance(piece, int) and (piece in vocabulary.coordinates or piece in vocabulary.runs)


def _shapes_of(kind: Kind, body: list[int], vocabulary: Vocabulary, size: Size) -> list[Shape] | None:
    """The one shape that `body` spells, no shape for an empty mask, or None if it is malformed."""
    count = vocabulary.coordinate_count(kind)
    bins = [token - vocabulary.first_id for token in body[:count] if token in vocabulary.coordinates]
    runs = [vocabulary.run_of(token) for token in body[count:] if token in vocabulary.runs]
    if len(bins) != count or len(bins) + len(runs) != len(body) or (runs and kind != "mask"):
        return None
    if kind in ("point", "rotated_box"):
        return [Shape("", kind, from_bins(bins, size))]
    if bins and (bins[0] > bins[2] or bins[1] > bins[3]):
        return None
    if kind == "box":
        return [Shape("", kind, box_from_bins(bins, size))]
    cells = from_runs(runs, vocabulary.grid)
    if cells is None:
        return None
    tight = mask_shape("", cells)
    if tight is None:
        return []
    if bins:
        return [Shape("", kind, box_from_bins(bins, size), cells=cells)]
    box = tuple(cell * size[axis % 2] / vocabulary.grid for axis, cell in enumerate(tight.coordinates))
    return [replace(tight, coordinates=box)]
