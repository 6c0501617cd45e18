"""Tasks answered with shapes: detection, grounding, segmentation and the place of a change."""

from collections.abc import Iterable

import numpy as np

from eov_jax.data.facts import has_kind, shape_of
from eov_jax.data.tasks.dice import NOTHING, Dice, Questions, Text
from eov_jax.data.tasks.evidence import Evidence, Sighting
from eov_jax.data.tasks.phrases import referents, regions
from eov_jax.data.tasks.words import plural, words
from eov_jax.slis.codec import reading_order
from eov_jax.slis.shapes import Kind, Shape

ABSENT_SHARE = 0.2  # of views with objects also ask after a class that is absent
UNMATCHED_SHARE = 0.1  # of views ask for "the ship" where there are none or several

_ALL: dict[Kind, tuple[str, ...]] = {
    "box": ("Detect all {}.", "Find all {}.", "Locate all {}.", "Give a box for each of the {}."),
    "rotated_box": ("Detect all {} with rotated boxes.", "Give a rotated box for each of the {}."),
    "point": ("Point to all {}.", "Mark each of the {} with a point."),
    "mask": ("Segment all {}.", "Give a mask for each of the {}."),
}
_ONE: dict[Kind, tuple[str, ...]] = {
    "box": ("Locate {}.", "Find {}.", "Give the box of {}."),
    "rotated_box": ("Locate {} with a rotated box.", "Give the rotated box of {}."),
    "mask": ("Segment {}.", "Give the mask of {}."),
}


def asked_classes(evidence: Evidence, dice: Dice) -> list[str]:
    """The classes in view, in random order, and at times an absent one: most of a long list are absent."""
    names = list(evidence.present)
    if evidence.absent and (not names or dice.sometimes(ABSENT_SHARE)):
        names.append(dice.pick(evidence.absent))
    return dice.shuffled(names)


def detect(evidence: Evidence, dice: Dice, kind: Kind = "box") -> Questions:
    # Evaluation asks after every class, so that each false alarm counts.
    names = evidence.present + evidence.absent if dice.plain else asked_classes(evidence, dice)
    mixed = len(evidence.certain) > 1 and evidence.all_known and dice.sometimes(0.1)
    if mixed and all(evidence.supports(name, kind) for name in evidence.certain):
        yield dice.wording(*_ALL[kind]).format("objects"), _shapes(evidence.seen, kind)
    for name in names:
        if evidence.supports(name, kind):
            yield dice.wording(*_ALL[kind]).format(plural(name)), _shapes(evidence.listed[name], kind)


def ground(evidence: Evidence, dice: Dice, kind: Kind = "box") -> Questions:
    """A phrase to its one shape. Given phrases, where they hold, take the place of derived ones."""
    if given := given_phrases(evidence, dice, kind):
        yield from given
        return
    found = referents(evidence, dice)
    if dice.sometimes(UNMATCHED_SHARE if found else 1):
        yield from _unmatched(evidence, dice, kind)
    for phrase, sighting in found:
        if has_kind(sighting.item, kind):
            yield dice.wording(*_ONE[kind]).format(phrase), [sighting.shape(kind)]


def given_phrases(evidence: Evidence, dice: Dice, kind: Kind) -> list[tuple[Text, Text]]:
    questions: list[tuple[Text, Text]] = []
    for item in evidence.record.objects if evidence.verbatim else ():
        if item.phrases and (shape := shape_of(item, kind, evidence.size)):
            for phrase in item.phrases:
                first, space, rest = phrase.strip().removesuffix(".").partition(" ")
                first = first.lower() if first in ("The", "A", "An") else first
                questions.append((dice.wording(*_ONE[kind]).format(first + space + rest), [shape]))
    return dice.shuffled(questions)


def segment(evidence: Evidence, dice: Dice) -> Questions:
    """One object by a phrase or a box, every object of a class, or one class of a label map."""
    if given := given_phrases(evidence, dice, "mask"):
        yield from given
        return
    if dice.sometimes(UNMATCHED_SHARE):
        yield from _unmatched(evidence, dice, "mask")
    for name in asked_classes(evidence, dice):
        group = evidence.listed[name]
        if not evidence.supports(name, "mask") or len(group) > dice.max_masks:
            continue
        if len(group) == 1 and name in evidence.certain and not dice.sometimes(0.2):
            yield dice.wording(*_ONE["mask"]).format(f"the {words(name)}"), _shapes(group, "mask")
        elif len(group) < 2 or not dice.sometimes(0.3):
            yield dice.wording(*_ALL["mask"]).format(plural(name)), _shapes(group, "mask")
    for phrase, sighting in () if dice.plain else referents(evidence, dice):
        if len(evidence.listed[sighting.label]) > 1 and has_kind(sighting.item, "mask"):
            yield dice.wording(*_ONE["mask"]).format(phrase), [sighting.shape("mask")]
    # An object among too many, or of a class that is not all labelled, can still be shown by its box.
    for region, sighting in () if dice.plain else regions(evidence, dice):
        group = evidence.listed.get(sighting.label, [])
        if not 0 < len(group) <= dice.max_masks and has_kind(sighting.item, "mask"):
            yield (f"Segment the {words(sighting.label)} in ", region, "."), [sighting.shape("mask")]
    if cover := evidence.cover:
        absent = cover.absent if not cover.masks or dice.sometimes(ABSENT_SHARE) else []
        for name in dice.shuffled([*cover.masks, *dice.shuffled(absent)[:1]]):
            if name not in evidence.listed:
                answer: Text = [cover.shape(name)] if name in cover.masks else NOTHING
                yield dice.wording(*_ONE["mask"]).format(f"the {words(name)}"), answer


def segment_semantic(evidence: Evidence, dice: Dice) -> Questions:
    if (cover := evidence.cover) and (cover.masks or cover.complete) and len(cover.masks) <= dice.max_masks:
        question = dice.wording(
            "Segment every class.", "Map the land cover.", "Give one mask for each class."
        )
        yield question, reading_order([cover.shape(name) for name in cover.masks]) or NOTHING


def change_mask(evidence: Evidence, dice: Dice) -> Questions:
    if (
        (change := evidence.change)
        and (change.masks or change.complete)
        and len(change.masks) <= dice.max_masks
    ):
        question = dice.wording("Segment the change.", "Give the mask of what changed.")
        yield question, reading_order([change.shape(name) for name in change.masks]) or NOTHING


def change_boxes(evidence: Evidence, dice: Dice) -> Questions:
    if (change := evidence.change) and (change.masks or change.complete):
        boxes = [box for name, pixels in change.masks.items() for box in patches(name, pixels)]
        yield dice.wording("Detect all changes.", "Locate the changes."), reading_order(boxes) or NOTHING


def patches(name: str, pixels: np.ndarray) -> list[Shape]:
    """The box of each connected part of a mask. Pixels that touch at a corner are connected."""
    from scipy import ndimage

    parts = ndimage.find_objects(ndimage.label(pixels, np.ones((3, 3)))[0])
    size = pixels.shape[1], pixels.shape[0]
    return [Shape(name, "box", (x.start, y.start, x.stop, y.stop), image_size=size) for y, x in parts]


def _unmatched(evidence: Evidence, dice: Dice, kind: Kind) -> Questions:
    """Asks for "the ship" where there are none or several, as a scan will. No one ship is picked."""
    for name in dice.shuffled(evidence.certain):
        group = evidence.certain[name]
        if len(group) != 1 and len(group) <= dice.max_masks and evidence.supports(name, kind):
            answer = ["Several: ", *_shapes(group, kind)] if group else NOTHING
            yield dice.wording(*_ONE[kind]).format(f"the {words(name)}"), answer
            return


def _shapes(sightings: Iterable[Sighting], kind: Kind) -> Text:
    return reading_order([sighting.shape(kind) for sighting in sightings]) or NOTHING
