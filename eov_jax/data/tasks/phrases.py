"""Places in a view, and the phrases and regions that pick out exactly one of its objects."""

from collections import Counter
from collections.abc import Iterator, Sequence

from eov_jax.data.facts import area, centre, has_kind
from eov_jax.data.tasks.dice import Dice
from eov_jax.data.tasks.evidence import Evidence, Sighting
from eov_jax.data.tasks.words import words
from eov_jax.slis.shapes import Box, Shape, Size

MARGIN = 0.05  # of the view's side: how far an object must lead the next to be "leftmost" or "nearest"
SIZE_RATIO = 1.5  # how much larger in area the "largest" box is than the next
PLACES = ("top left", "top", "top right", "left", "centre", "right", "bottom left", "bottom", "bottom right")


def place_of(box: Box, size: Size) -> str:
    """The ninth of the view that holds the box's centre."""
    column, row = (min(int(3 * value / side), 2) for value, side in zip(centre(box), size, strict=True))
    return PLACES[3 * row + column]


def phrases_in(group: Sequence[Sighting], size: Size) -> dict[Sighting, list[str]]:
    """The phrases that single out members of a class, given all of its objects in view."""
    name = words(group[0].label)
    if len(group) == 1:
        return {group[0]: [f"the {name}"]}
    found: dict[Sighting, list[str]] = {}
    for axis, ends in enumerate((("leftmost", "rightmost"), ("topmost", "bottommost"))):
        for sign, word in zip((1, -1), ends, strict=True):
            # It must lead by its centre and by its outer edge, so that both readings agree.
            edge = axis if sign > 0 else axis + 2
            first, *rest = sorted(group, key=lambda other: sign * centre(other.box)[axis])
            lead = sign * (centre(rest[0].box)[axis] - centre(first.box)[axis])
            if lead >= MARGIN * size[axis] and all(sign * (o.box[edge] - first.box[edge]) > 0 for o in rest):
                found.setdefault(first, []).append(f"the {word} {name}")
    by_area = sorted(group, key=lambda other: area(other.box))
    if area(by_area[0].box):
        if area(by_area[-1].box) >= SIZE_RATIO * area(by_area[-2].box):
            found.setdefault(by_area[-1], []).append(f"the largest {name}")
        if area(by_area[1].box) >= SIZE_RATIO * area(by_area[0].box):
            found.setdefault(by_area[0], []).append(f"the smallest {name}")
    return found


def referents(evidence: Evidence, dice: Dice) -> list[tuple[str, Sighting]]:
    """Each object that a phrase can single out, once, in random order."""
    groups = [phrases_in(group, evidence.size) for group in evidence.certain.values() if group]
    return dice.shuffled((dice.pick(phrases), one) for group in groups for one, phrases in group.items())


def regions(evidence: Evidence, dice: Dice) -> Iterator[tuple[Shape, Sighting]]:
    """Objects with their boxes as a question gives them: unlabelled, and never one box for two classes."""
    boxes = Counter(sighting.box for sighting in evidence.seen)
    for sighting in dice.shuffled(evidence.seen):
        if has_kind(sighting.item, "box") and boxes[sighting.box] == 1:
            yield Shape("", "box", sighting.box, image_size=evidence.size), sighting
