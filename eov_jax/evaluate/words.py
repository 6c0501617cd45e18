"""Metrics of short answers: labels, yes or no, numbers and choices."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from eov_jax.evaluate.predictions import Prediction
from eov_jax.evaluate.statistics import Measured, mean

_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
_NUMBERS = {word: value for value, word in enumerate(_NUMBER_WORDS.split())} | {"no": 0, "none": 0}
_NUMBER = re.compile(rf"\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,15}}|\b(?:{'|'.join(_NUMBERS)})\b")
_OPTION = re.compile(r"(?:^|\s)\(?([A-Z])[.):] +")


def normalise(text: str) -> str:
    """The one rule by which words match: case, Unicode form, white space and full stops do not count."""
    return re.sub(r"\s+|\.(?!\d)", "", unicodedata.normalize("NFKC", text).casefold())


def is_exact(row: Prediction) -> bool:
    return normalise(row.answer.text) in map(normalise, row.right_answers)


def read_number(text: str) -> int | None:
    """The first whole number, in digits or as a word up to twenty; "no" and "none" are 0."""
    if not (found := _NUMBER.search(text.casefold())):
        return None
    return _NUMBERS[found[0]] if found[0] in _NUMBERS else int(found[0].replace(",", ""))


def read_yes_or_no(text: str) -> str | None:
    found = re.match(r"\W*(yes|no)\b", text.casefold())
    return found[1] if found else None


def read_options(question: str) -> dict[str, str]:
    """Options by their letters. If there are no letters, each line after the first is an option."""
    _, *pieces = _OPTION.split(question)
    if len(pieces) >= 4:
        return {
            letter: text.partition("\n")[0] for letter, text in zip(pieces[::2], pieces[1::2], strict=True)
        }
    return dict(zip("ABCDEFGHIJ", question.splitlines()[1:], strict=False))


def read_choice(text: str, options: dict[str, str]) -> str | None:
    """The letter that an answer chooses, by the first of these rules that finds exactly one."""
    words = re.findall(r"\w+", text)
    rules = (
        [letter for letter, option in options.items() if normalise(option) == normalise(text)],
        re.findall(r"^\W*([A-Z])(?:[.):]|\W*$)", text.upper()),
        re.findall(r"(?i:answer)(?: is|:)\W*([A-Z])\b", text),
        [word for word in words[-4:] if word in options],
        [letter for letter, option in options.items() if _phrase(option).search(text.casefold())],
    )
    letters = ({letter for letter in found if letter in options or not options} for found in rules)
    return next((found.pop() for found in letters if len(found) == 1), None)


def read_labels(text: str, known: Sequence[str]) -> set[str]:
    """The labels in a list. Known labels that hold a comma are taken out before the rest is split."""
    rest, found = normalise(re.sub(r"^|[;\n]|$", ",", text)), set()
    for label in sorted((normalise(label) for label in known if "," in label), key=len, reverse=True):
        if f",{label}," in rest:
            found.add(label)
            rest = rest.replace(f",{label},", ",")
    return found | set(rest.split(",")) - {""}


def token_recall(answer: str, reference: str) -> float:
    """Distinct tokens that both share, over the reference's count of tokens. Commas are tokens."""
    said, wanted = (re.findall(r"\w+(?:[-/]\w+)*|\S", text.casefold()) for text in (answer, reference))
    return len(set(said) & set(wanted)) / max(len(wanted), 1)


def score_exact(rows: Sequence[Prediction]) -> Measured:
    right = [is_exact(row) for row in rows]
    return Measured({"accuracy": mean(right)}, right, sum(not row.answer.text.strip() for row in rows))


def score_presence(rows: Sequence[Prediction]) -> Measured:
    said = np.array([read_yes_or_no(row.answer.text) or "" for row in rows])
    true = np.array([read_yes_or_no(row.truth.text) or "?" for row in rows])
    metrics = {"accuracy": mean(said == true), "hallucination": mean(said == "yes", among=true == "no")}
    return Measured({**metrics}, said == true, int((said == "").sum()))


def score_count(rows: Sequence[Prediction]) -> Measured:
    said = np.array([read_number(row.answer.text) for row in rows], float)
    error = np.abs(said - np.array([read_number(row.truth.text) for row in rows], float))
    metrics = {"accuracy": mean(error == 0), "count_error": mean(error, among=np.isfinite(error))}
    return Measured({**metrics}, -np.nan_to_num(error, nan=np.inf), int(np.isnan(said).sum()))


def score_choice(rows: Sequence[Prediction]) -> Measured:
    right, unparsed = [], 0
    for row in rows:
        options = read_options(row.question.text)
        chosen = read_choice(row.answer.text, options)
        right.append(is_exact(row) or (chosen is not None and chosen == read_choice(row.truth.text, options)))
        unparsed += chosen is None and not right[-1]
    return Measured({"accuracy": mean(right)}, right, unparsed)


def score_labels(rows: Sequence[Prediction]) -> Measured:
    known = list({label for row in rows for label in (*row.labels, *row.label_choices)})
    said = [read_labels(row.answer.text, known) for row in rows]
    true = [set(map(normalise, row.labels)) or read_labels(row.truth.text, known) for row in rows]
    shared, given, wanted = np.array(
        [(len(a & b), len(a), len(b)) for a, b in zip(said, true, strict=True)]
    ).T
    f1 = 2 * shared / np.maximum(given + wanted, 1)
    # The papers' references list labels with commas, whatever this model was taught to put between them.
    lists = [(row.answer.text.replace(";", ","), ", ".join(row.labels) or row.truth.text) for row in rows]
    metrics = {
        "f1": mean(f1),
        "precision": mean(shared / np.maximum(given, 1)),
        "recall": mean(shared / np.maximum(wanted, 1)),
        "token_recall": mean([token_recall(*pair) for pair in lists]),
        "token_recall_unspaced": mean(
            [token_recall(a.replace(" ", ""), b.replace(" ", "")) for a, b in lists]
        ),
    }
    return Measured({**metrics}, f1, int((given == 0).sum()))


def _phrase(text: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(text.casefold().strip(' .'))}(?!\w)")
