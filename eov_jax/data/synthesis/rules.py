"""Rules that hold written English to a record's facts. They lean towards rejecting what is unclear."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from eov_jax.data.facts import centre
from eov_jax.data.synthesis.prompts import Draft, read_verdict
from eov_jax.data.tasks.evidence import Evidence, Sighting
from eov_jax.data.tasks.words import plural, words

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = (
    {word: n for n, word in enumerate(f"{_UNITS} sixteen seventeen eighteen nineteen".split())}
    | {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
    | {"single": 1, "lone": 1, "both": 2, "pair": 2, "dozen": 12, "hundred": 100}
)
_MANY = {"several", "many", "multiple", "numerous", "few"}
_NEGATIONS = {"no", "not", "without", "nor", "neither", "none", "absent", "absence", "lacks", "lack"}
_LINKS = {"in", "on", "at", "to", "by", "near", "with", "and", "or", "is", "are", "from", "the"}
# A side is an axis and a direction along it. North is taken to be up.
_SIDES = {
    word: side
    for side, names in {
        (0, -1): "left leftmost west western",
        (0, 1): "right rightmost east eastern",
        (1, -1): "top topmost upper above north northern",
        (1, 1): "bottom bottommost lower below beneath south southern",
    }.items()
    for word in names.split()
}
_MIDDLE = {"centre", "center", "central", "middle"}
_CLAUSE_END = re.compile(r"[.;:!?](?:\s|$)|\b(?:but|while|whereas|because|so)\b")
_PHRASE_END = {",", "and", "with"}
_LEAK = re.compile(r"\b(?:(?:these|the|given) facts|annotat\w+|bounding box\w*|as an ai|i cannot|i can't)\b")


@dataclass(frozen=True)
class _Mention:
    name: str
    before: list[str]  # the words since the last mention of the clause
    after: list[str]  # and those up to the next
    negated: bool
    following: str | None  # the class that the clause names next


def tokens(text: str) -> list[str]:
    spaced = re.sub(r"\b(north|south)(east|west)", r"\1 \2", text.lower().replace("n't", " not"))
    return re.findall(r"\d[\d,.]*\d%?|[^\W_]+%?|,", spaced)


def wording(draft: Draft) -> tuple[str, ...]:
    """Equal for drafts that differ only in case and punctuation."""
    return tuple(word for word in tokens(f"{draft.question} {draft.text}") if word != ",")


def objection(draft: Draft, evidence: Evidence) -> str | None:
    """Why the draft must be rejected, as "rule: cause"; None if no rule finds fault with it."""
    return next(_objections(draft, evidence), None)


def _objections(draft: Draft, evidence: Evidence) -> Iterator[str]:
    said = tokens(draft.text)
    sentences = Counter(filter(None, (tuple(tokens(part)) for part in re.split(r"[.!?]\s", draft.text))))
    runs = Counter(tuple(said[at : at + 6]) for at in range(len(said) - 5))
    if max(sentences.values(), default=0) > 1 or max(runs.values(), default=0) > 2:
        yield "repeat: it repeats itself"
    if leak := _LEAK.search(f"{draft.question} {draft.text}".lower()):
        yield f"form: it speaks of its instructions ({leak[0]!r})"

    record, cover = evidence.record, evidence.cover
    present = {*evidence.labels, *(one.label for one in evidence.seen), *(cover.masks if cover else ())}
    other_scenes = set(record.label_choices) - present if evidence.labels else set()
    absent = {*evidence.absent, *(cover.absent if cover else ())} - present
    absent |= other_scenes if evidence.multi_label else set()
    changed = set(evidence.change.masks) if evidence.change else set()
    names = sorted(absent | other_scenes) + sorted(changed | present)
    asked, stated = _mentions(draft.question, names), _mentions(draft.text, names)

    question, verdict = " ".join(tokens(draft.question)), read_verdict(draft.text)
    if len(asked) == 1 and question.startswith("how many"):
        said = ["0" if word in ("no", "none") else word for word in said]
        # The question's class and place, with the answer's number.
        first = next((at for at, word in enumerate(said) if _number([word]) is not None), None)
        if first is not None:
            count = str(_number(said[first : first + 2]))
            stated.append(_Mention(asked[0].name, [count], asked[0].after, count == "0", None))
    elif (
        asked
        and verdict is not None
        and re.match("(is|are) there|(can|do) you see|does .* contain", question)
    ):
        if len(asked) == 1:
            stated.append(_Mention(asked[0].name, asked[0].before, asked[0].after, not verdict, None))
    else:
        stated += asked  # what a question takes for granted must hold too

    affirmed = {mention.name for mention in stated if not mention.negated}
    if not draft.question and present and not affirmed & (present | changed):
        yield "class: it names nothing that the scene is known to hold"
    # A scene of one class may hold a little of another, so another is wrong only in place of the right one.
    if affirmed & other_scenes and not affirmed & set(evidence.labels):
        yield f"class: the scene is {evidence.labels[0]}, not {min(affirmed & other_scenes)}"
    for mention in stated:
        if mention.name in absent and not mention.negated:
            yield f"class: there is no {words(mention.name)}"
        elif group := evidence.certain.get(mention.name):
            yield from _against_objects(mention, group, evidence)
        elif mention.negated and mention.name in present and _next_to_negation(mention):
            yield f"class: it denies the {words(mention.name)}"


def _against_objects(mention: _Mention, group: list[Sighting], evidence: Evidence) -> Iterator[str]:
    name, lead = mention.name, _noun_phrase(mention.before)
    stop = next((at for at, word in enumerate(mention.after) if word in _PHRASE_END), len(mention.after))
    tail = mention.after[:stop]
    # The place follows the class, or else opens the clause, as in "at the top, two ships".
    place = [word for word in lead + tail if word in _SIDES or word in _MIDDLE]
    if not place and mention.before[:1] in (["at"], ["in"], ["on"], ["to"]):
        place = [word for word in mention.before if word in _SIDES or word in _MIDDLE]
    relative = stop == len(mention.after) and re.search(
        r"\b(of|above|below|beneath)( the| an?)?$", " ".join(tail)
    )
    anchors = evidence.certain.get(mention.following or "") if relative else None
    there = [one for one in group if _lies(one, place, anchors, evidence)]
    where = f" at the {' '.join(place)}" if place else ""

    number = _number(lead)
    if mention.negated:
        if there and _next_to_negation(mention):
            yield f"class: it denies the {words(name)}{where}"
    elif not there:
        yield f"position: there is no {words(name)}{where}"
    elif place and (number or 0) > len(there):
        yield f"count: it says {number} {plural(name)}{where}, but there are at most {len(there)}"
    elif not place and number is not None and number != len(group):
        yield f"count: it says {number} {plural(name)}, but there are {len(group)}"
    elif _MANY & set(lead) and len(group) == 1:
        yield f"count: it says several {plural(name)}, but there is one"


def _lies(one: Sighting, place: list[str], anchors: list[Sighting] | None, evidence: Evidence) -> bool:
    """Whether an object is on those sides of some anchor, or else of the image's middle."""
    point, size = centre(one.box), evidence.size
    sides = [_SIDES[word] for word in place if word in _SIDES]
    if _MIDDLE & set(place) and not sides and any(abs(point[i] / size[i] - 0.5) > 0.25 for i in (0, 1)):
        return False
    origins = [centre(anchor.box) for anchor in anchors] if anchors else [(size[0] / 2, size[1] / 2)]
    return any(all(sign * (point[axis] - origin[axis]) > 0 for axis, sign in sides) for origin in origins)


def _mentions(text: str, names: list[str]) -> list[_Mention]:
    """Each naming of a class. The longest name wins, so "small vehicle" is not "vehicle"."""
    forms = {" ".join(tokens(form)): name for name in names for form in (words(name), plural(name))}
    forms.pop("", None)
    if not forms:
        return []
    pattern = rf"(?<!\S)({'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})(?!\S)"
    mentions = []
    for clause in _CLAUSE_END.split(text.lower()):
        pieces = re.split(pattern, " ".join(tokens(clause)))
        negated = False
        for at in range(1, len(pieces), 2):
            before, after = pieces[at - 1].split(), pieces[at + 1].split()
            # A negation runs on through a list, as in "no ships, planes or tanks".
            in_list = negated and set(before) <= {",", "or", "and", "any"}
            near = " ".join(before[-4:]).rpartition(",")[2].split()
            negated = in_list or bool(_NEGATIONS & set(near)) or _number(before[-1:]) == 0
            denied = negated or bool({"absent", "not"} & set(after[:2]) and after[0] in ("is", "are"))
            following = forms[pieces[at + 2]] if at + 2 < len(pieces) else None
            mentions.append(_Mention(forms[pieces[at]], before, after, denied, following))
    return mentions


def _next_to_negation(mention: _Mention) -> bool:
    """Whether the class itself is denied, unlike the ship in "no damage to the ship" or "is not moving"."""
    return "the" not in mention.before[-2:] or "absent" in mention.after[:2]


def _noun_phrase(before: list[str]) -> list[str]:
    """The few words that qualify a class, such as "two large white" or "a pair of"."""
    start = max((at + 1 for at, word in enumerate(before) if word in _LINKS), default=0)
    return before[start:][-4:]


def _number(said: list[str]) -> int | None:
    """The number among a few words: digits, or words such as "twenty one"."""
    values = [
        int(word.replace(",", "")) if word.replace(",", "").isdecimal() else _NUMBERS[word]
        for word in said
        if word in _NUMBERS or (word.replace(",", "").isdecimal() and len(word) < 12)
    ]
    if len(values) > 1 and values[-2] >= 20 and values[-1] < 10:
        return values[-2] + values[-1]
    return values[-1] if values else None
