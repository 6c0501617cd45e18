"""BLEU, ROUGE-L, CIDEr and METEOR, from pycocoevalcap."""

import logging
import re
import shutil
from collections.abc import Callable, Sequence

import numpy as np

from eov_jax.evaluate.predictions import Prediction
from eov_jax.evaluate.statistics import Measured, Statistic, Weights, mean

log = logging.getLogger(__name__)

_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_TOKEN = re.compile(
    r"can(?=not\b)|\w+(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b"  # contractions come apart
    r"|\w+(?:(?:[-/]|(?<=\d)[.,:](?=\d))\w+)*"  # hyphenated words and numbers stay whole
    r"|[^\w\s.,:;?!'\"`\-\u2013\u2014\u201c\u201d\u2018\u2026]"  # symbols stay, and punctuation goes
)


def tokenize(text: str) -> str:
    """Penn Treebank tokens, in lower case and without punctuation: pycocoevalcap's, with no need of Java."""
    tokens = _TOKEN.findall(text.lower().replace("\u2019", "'"))
    return " ".join(_BRACKETS.get(token, token) for token in tokens)


def score_captions(rows: Sequence[Prediction], prepare: Callable[[str], str] = tokenize) -> Measured:
    from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    references, answers = _corpus(rows, prepare)
    _, rouge = Rouge().compute_score(references, answers)
    has_words = any(text.split() for texts in references.values() for text in texts)
    cider = Cider().compute_score(references, answers)[1] if has_words else np.zeros(len(rows))
    counts = [cook_test(answers[key][0], cook_refs(references[key]), eff="closest") for key in answers]
    table = np.array([[each["testlen"], each["reflen"], *each["correct"], *each["guess"]] for each in counts])
    metrics = {"rouge_l": mean(rouge), "cider": mean(cider)} | {
        f"bleu{n}": _bleu(table, n) for n in (4, 3, 2, 1)
    }
    return Measured({**metrics}, rouge, sum(not row.answer.text.strip() for row in rows))


def meteor(rows: Sequence[Prediction]) -> float:
    """Meteor 1.5, or NaN where there is no Java to run it."""
    if not shutil.which("java"):
        log.warning("METEOR is left out: it needs Java, and `java` is not on the PATH")
        return np.nan
    from pycocoevalcap.meteor.meteor import Meteor

    return float(Meteor().compute_score(*_corpus(rows, tokenize))[0])


def _corpus(
    rows: Sequence[Prediction], prepare: Callable[[str], str]
) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
    references = {key: [prepare(text) for text in row.right_answers] for key, row in enumerate(rows)}
    return references, {key: [prepare(row.answer.words)] for key, row in enumerate(rows)}


def _bleu(table: np.ndarray, order: int) -> Statistic:
    """Corpus BLEU from the library's counts, which a resample has only to sum again."""

    def statistic(weights: Weights) -> np.ndarray:
        length, reference_length, correct, guessed = np.split(weights @ table, [1, 2, 6], axis=1)
        precisions = ((correct + 1e-15) / (guessed + 1e-9))[:, :order]
        brevity = np.exp(np.minimum(0, 1 - (reference_length + 1e-9) / (length + 1e-15)))
        return precisions.prod(1) ** (1 / order) * brevity[:, 0]

    return statistic
