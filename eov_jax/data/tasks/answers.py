"""Tasks with a short answer: classification, presence, counting, comparison and multiple choice."""

from collections.abc import Iterator
from itertools import combinations, cycle, takewhile

from eov_jax.data.facts import area
from eov_jax.data.tasks.dice import Dice, Questions
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.tasks.phrases import SIZE_RATIO, regions
from eov_jax.data.tasks.spatial import asked_classes
from eov_jax.data.tasks.words import counted, plural, words

LETTERS = "ABCD"


def classify(evidence: Evidence, dice: Dice) -> Questions:
    if evidence.labels and not evidence.multi_label:
        question = dice.wording(
            "Classify the scene.", "What kind of scene is this?", "Name the scene's class."
        )
        yield question, evidence.labels[0]


def video_classify(evidence: Evidence, dice: Dice) -> Questions:
    if evidence.labels and not evidence.multi_label and evidence.scene.modality == "video":
        yield dice.wording("Classify the video.", "What does this video show?"), evidence.labels[0]


def classify_multi(evidence: Evidence, dice: Dice) -> Questions:
    """Labels are joined by semicolons, since some land-cover names hold commas."""
    labels = evidence.labels if evidence.multi_label else ()
    if not evidence.record.labels and (cover := evidence.cover) and cover.complete:
        labels = tuple(cover.masks)
    if labels:
        question = dice.wording("List every class in the scene.", "Which classes does the scene contain?")
        yield question, "; ".join(sorted(labels))


def classify_region(evidence: Evidence, dice: Dice) -> Questions:
    for region, sighting in regions(evidence, dice):
        before, after = dice.wording(("Classify the region ", "."), ("What is in ", "?"))
        yield (before, region, after), sighting.label


def count(evidence: Evidence, dice: Dice) -> Questions:
    for name in asked_classes(evidence, dice):
        if name in evidence.certain:
            question = dice.wording("How many {} are there?", "Count the {}.", "What is the number of {}?")
            yield question.format(plural(name)), str(len(evidence.certain[name]))


def presence(evidence: Evidence, dice: Dice) -> Questions:
    """Yes and no take turns, a coin says which is first, and questions end when either runs out."""
    yes = [counted(name, 1) for name in dict.fromkeys(sighting.label for sighting in evidence.seen)]
    no = [counted(name, 1) for name in evidence.absent]
    if yes and not no:  # as in a set of one class: halves of the view supply the other answer
        for subject, found in _halves(evidence):
            (yes if found else no).append(subject)
    if cover := evidence.cover:
        yes += [f"any {words(name)}" for name in cover.masks]
        no += [f"any {words(name)}" for name in cover.absent]
    elif evidence.labels and evidence.multi_label:
        yes += [f"any {words(name)}" for name in evidence.labels]
        no += [f"any {words(name)}" for name in evidence.record.label_choices if name not in evidence.labels]
    turns = dice.shuffled([("Yes.", yes), ("No.", no)])
    if dice.plain and not turns[0][1]:
        turns.reverse()
    elif not (no or dice.plain):
        return
    pending = [(answer, dice.shuffled(subjects)) for answer, subjects in turns]
    for answer, subjects in takewhile(lambda turn: turn[1], cycle(pending)):
        question = dice.wording("Is there {}?", "Can you see {}?", "Does the image show {}?")
        yield question.format(subjects.pop()), answer


def _halves(evidence: Evidence) -> Iterator[tuple[str, bool]]:
    """For each half that wholly holds an object of a class, or that none of them touches, which it is."""
    for name, group in evidence.certain.items():
        for axis, halves in enumerate((("left", "right"), ("top", "bottom"))):
            middle = evidence.size[axis] / 2
            before = [sighting.box[axis + 2] < middle for sighting in group]
            after = [sighting.box[axis] > middle for sighting in group]
            for half, inside, outside in zip(halves, (before, after), (after, before), strict=True):
                if any(inside) or all(outside):
                    yield f"{counted(name, 1)} in the {half} half", any(inside)


def compare(evidence: Evidence, dice: Dice) -> Questions:
    """The numbers of two classes, the sizes of two objects, or the areas of two classes of a map."""
    present = [name for name in evidence.present if name in evidence.certain]
    for pair in dice.shuffled(combinations(present, 2)):
        first, second = dice.shuffled(pair)
        one, other = evidence.certain[first], evidence.certain[second]
        sizes = area(one[0].box), area(other[0].box)
        if len(one) == len(other) == 1 and 0 < SIZE_RATIO * min(sizes) <= max(sizes):
            question = dice.wording("Which is larger, the {} or the {}?", "Is the {} or the {} larger?")
            yield (
                question.format(words(first), words(second)),
                f"The {words(_greater(first, second, sizes))}.",
            )
        else:
            question = dice.wording("Are there more {} or {}?", "Which are more numerous, {} or {}?")
            most = plural(_greater(first, second, (len(one), len(other))))
            answer = "Equally many." if len(one) == len(other) else f"More {most}."
            yield question.format(plural(first), plural(second)), answer
    if (cover := evidence.cover) and cover.complete:
        for pair in dice.shuffled(combinations(cover.masks, 2)):
            first, second = dice.shuffled(pair)
            sizes = cover.masks[first].sum(), cover.masks[second].sum()
            if SIZE_RATIO * min(sizes) <= max(sizes):
                question = f"Which covers more, the {words(first)} or the {words(second)}?"
                yield question, f"The {words(_greater(first, second, sizes))}."


def _greater(first: str, second: str, amounts: tuple[float, float]) -> str:
    return first if amounts[0] > amounts[1] else second


def choose(evidence: Evidence, dice: Dice) -> Questions:
    """The scene's class or a count, among up to four shuffled options. The answer is the letter."""
    asked = []
    if evidence.labels and (wrong := [x for x in evidence.record.label_choices if x not in evidence.labels]):
        question = (
            "Which class does the scene contain?" if evidence.multi_label else "Which class is the scene?"
        )
        asked.append((question, dice.pick(evidence.labels), wrong))
    for name in asked_classes(evidence, dice):
        if name in evidence.certain:
            number = len(evidence.certain[name])
            # The run of options starts anywhere, so that the middle one is no better a guess.
            start = max(number - dice.pick(range(len(LETTERS))), 0)
            wrong = [str(other) for other in range(start, start + len(LETTERS)) if other != number]
            asked.append((f"How many {plural(name)} are there?", str(number), wrong))
    for question, right, wrong in dice.shuffled(asked):
        options = dice.shuffled([right, *dice.shuffled(wrong)[: len(LETTERS) - 1]])
        lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
        ending = dice.wording("Answer with the letter.", "Give the letter of the right option.")
        yield "\n".join([question, *lines, ending]), LETTERS[options.index(right)]
