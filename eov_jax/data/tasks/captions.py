"""Descriptions and reasoning, written from the facts by rule."""

import math
from collections import Counter
from itertools import combinations

from eov_jax.config import Modality
from eov_jax.data.facts import area, centre
from eov_jax.data.tasks.dice import Dice, Questions
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.tasks.phrases import MARGIN, PLACES, place_of, referents, regions
from eov_jax.data.tasks.spatial import patches
from eov_jax.data.tasks.words import counted, listed, percent, plural, sentence, words
from eov_jax.prompt.messages import Part
from eov_jax.slis.codec import reading_order
from eov_jax.slis.shapes import Box

MOST_GROUNDED = 16  # objects in a grounded caption

CAPTION_PROMPTS = {
    "caption": ("Describe the image.", "Write a short caption.", "What does the image show?"),
    "video_caption": ("Describe the video.", "What happens in the video?"),
    "change_caption": ("What changed?", "Describe the change.", "How do the dates differ?"),
}


def caption_task(modality: Modality) -> str:
    """The task that a record's given captions belong to."""
    return {"video": "video_caption", "temporal": "change_caption"}.get(modality, "caption")


def summary(evidence: Evidence) -> str:
    """One sentence of what is in view; empty if nothing is known to be."""
    things = [
        ("" if number == 1 or name in evidence.certain else "at least ") + counted(name, number)
        for name, number in sorted(Counter(sighting.label for sighting in evidence.seen).items())
    ]
    if evidence.labels:
        scene = f"a scene of {listed([words(name) for name in sorted(evidence.labels)])}"
        return sentence(f"{scene} with {listed(things)}" if things else scene)
    if evidence.cover and evidence.cover.masks:
        return sentence(f"a scene with {listed([*map(words, sorted(evidence.cover.masks)), *things])}")
    return sentence(listed(things)) if things else ""


def details(evidence: Evidence) -> list[str]:
    """A sentence on where each class of object lies, and on how much each class of a map covers."""
    sentences = []
    for name, group in sorted(evidence.certain.items()):
        places = Counter(place_of(sighting.box, evidence.size) for sighting in group)
        if len(places) == 1:
            subject = f"The {words(name)} is" if len(group) == 1 else f"The {plural(name)} are"
            sentences.append(f"{subject} at the {next(iter(places))}.")
        elif places:
            spread = [f"{places[place]} at the {place}" for place in PLACES if place in places]
            sentences.append(f"Of the {plural(name)}, there are {listed(spread)}.")
    if (cover := evidence.cover) and cover.complete:
        for name, pixels in sorted(cover.masks.items()):
            sentences.append(sentence(f"{words(name)} covers {percent(pixels.mean())} of the image"))
    return sentences


def caption(evidence: Evidence, dice: Dice, task: str = "caption") -> Questions:
    """A record with captions of its own gets none by rule: one prompt should not have two styles."""
    if (task == "video_caption") == (evidence.scene.modality == "video"):
        given = evidence.record.captions and caption_task(evidence.scene.modality) == task
        if not given and (text := summary(evidence)):
            yield dice.wording(*CAPTION_PROMPTS[task]), text


def caption_detailed(evidence: Evidence, dice: Dice) -> Questions:
    if sentences := details(evidence):
        question = dice.wording("Describe the image in detail.", "Write a detailed caption.")
        yield question, " ".join([summary(evidence), *sentences])


def caption_region(evidence: Evidence, dice: Dice) -> Questions:
    for region, sighting in regions(evidence, dice):
        before, after = dice.wording(("Describe the region ", "."), ("Write a caption for ", "."))
        text = f"{counted(sighting.label, 1)} at the {place_of(sighting.box, evidence.size)}"
        yield (before, region, after), sentence(text)


def caption_grounded(evidence: Evidence, dice: Dice) -> Questions:
    names = sorted(
        name for name in evidence.present if name in evidence.certain and evidence.supports(name, "box")
    )
    if 0 < sum(len(evidence.certain[name]) for name in names) <= MOST_GROUNDED:
        parts: list[Part] = []
        for index, name in enumerate(names):
            lead = "The image shows " if index == 0 else " and " if name == names[-1] else ", "
            parts.append(f"{lead}{counted(name, len(evidence.certain[name]))} ")
            parts += reading_order([sighting.shape("box") for sighting in evidence.certain[name]])
        question = dice.wording("Describe the image with boxes.", "Write a caption that locates each object.")
        yield question, [*parts, "."]


def change_caption(evidence: Evidence, dice: Dice) -> Questions:
    if not evidence.record.captions and (text := changes(evidence)):
        yield dice.wording(*CAPTION_PROMPTS["change_caption"]), text


def changes(evidence: Evidence) -> str:
    """What the change map shows; empty if there is none, or part of it is not labelled."""
    if not (change := evidence.change) or not change.complete:
        return ""
    sentences = []
    for name, pixels in sorted(change.masks.items()):
        boxes = [patch.bounds for patch in patches(name, pixels)]
        place = place_of(max(boxes, key=area), evidence.size)
        where = (
            f"at the {place}" if len(boxes) == 1 else f"in {len(boxes)} places, the largest at the {place}"
        )
        sentences.append(
            sentence(f"{_change_of(name)} {where}, covering {percent(pixels.mean())} of the image")
        )
    return " ".join(sentences) or sentence(f"no {' or '.join(map(_change_of, change.absent)) or 'change'}")


def _change_of(name: str) -> str:
    return words(name) if "change" in words(name) else f"{words(name)} change"


def relation(evidence: Evidence, dice: Dice) -> Questions:
    for pair in dice.shuffled(combinations(referents(evidence, dice), 2)):
        (phrase, one), (anchor, other) = dice.shuffled(pair)
        if direction := _direction(one.box, other.box):
            question = dice.wording("Where is {} relative to {}?", "How is {} placed with respect to {}?")
            yield question.format(phrase, anchor), sentence(direction)


def _direction(box: Box, anchor: Box) -> str:
    """Names each axis along which the boxes lie wholly apart."""
    vertical = "above" if box[3] < anchor[1] else "below" if box[1] > anchor[3] else ""
    horizontal = "to the left" if box[2] < anchor[0] else "to the right" if box[0] > anchor[2] else ""
    return " and ".join(filter(None, (vertical, horizontal)))


def reason(evidence: Evidence, dice: Dice) -> Questions:
    """What follows from the facts in a step or two. Freer questions come from `eov data synthesize`."""
    for questions in dice.shuffled(
        [_nearest(evidence, dice), _route(evidence, dice), _extent(evidence, dice)]
    ):
        yield from questions


def _nearest(evidence: Evidence, dice: Dice) -> Questions:
    for phrase, anchor in referents(evidence, dice):
        gaps = sorted(
            (min(math.dist(centre(anchor.box), centre(other.box)) for other in group), name)
            for name, group in evidence.certain.items()
            if group and name != anchor.label
        )
        if len(gaps) > 1 and gaps[1][0] - gaps[0][0] >= MARGIN * max(evidence.size):
            options = dice.shuffled(counted(name, 1) for _, name in gaps[:2])
            yield (
                f"Which is nearer to {phrase}, {options[0]} or {options[1]}?",
                sentence(counted(gaps[0][1], 1)),
            )


def _route(evidence: Evidence, dice: Dice) -> Questions:
    """Whether a straight crossing through the middle of the view meets a class."""
    axis, way = dice.pick([(1, "left to right"), (0, "top to bottom")])
    middle, margin = evidence.size[axis] / 2, MARGIN * evidence.size[axis]
    for name in dice.shuffled(evidence.present):
        spans = [(sighting.box[axis], sighting.box[axis + 2]) for sighting in evidence.listed[name]]
        grazed = any(abs(edge - middle) < margin for span in spans for edge in span)
        if name in evidence.certain and evidence.supports(name, "box") and not grazed:
            met = sum(low < middle < high for low, high in spans)
            answer = f"No, it meets {counted(name, met)}." if met else "Yes, it is clear."
            yield f"Is a straight route from {way} through the centre clear of {plural(name)}?", answer


def _extent(evidence: Evidence, dice: Dice) -> Questions:
    """How far a class of a map reaches, such as flood water or built-up land."""
    if (cover := evidence.cover) and cover.complete:
        for name in dice.shuffled(cover.masks):
            pixels = cover.masks[name]
            rows, columns = (max(side // 2, 1) for side in pixels.shape)
            halves = {
                "left": pixels[:, :columns].mean(),
                "right": pixels[:, -columns:].mean(),
                "top": pixels[:rows].mean(),
                "bottom": pixels[-rows:].mean(),
            }
            most = max(halves, key=halves.__getitem__)
            lean = f", mostly in the {most} half" if halves[most] > 1.4 * pixels.mean() else ""
            yield (
                f"Assess the extent of the {words(name)}.",
                f"It covers {percent(pixels.mean())} of the image{lean}.",
            )
