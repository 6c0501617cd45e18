"""The grammar of an answer, as the tables of a finite automaton that a decoder can run on any device.

    answer := (word | label shape | shape)* end
    label  := <|label|> word* <|/label|>
    shape  := start coordinate* run* <|/shape|>

A box's second corner is not before its first. A mask's runs fill every row exactly, and alternate within it.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxtyping import Bool, Int

START = 0  # the state between shapes
_WORD, _END, _BANNED, _COORDINATE, _FIRST_SINGLE = range(5)  # classes; each other spatial token has its own


class Grammar(NamedTuple):
    classes: "Int[Any, ' vocabulary']"
    transitions: "Int[Any, 'states classes']"  # the next state, or -1 if the class may not come here
    ordered: "Bool[Any, ' states']"  # the token may not be less than the last but one


def build_grammar(vocabulary: Vocabulary, size: int, end: int, banned: Iterable[int]) -> Grammar:
    """For `size` token ids, of which `end` closes an answer. Ids past the spatial tokens are banned too."""
    singles = range(vocabulary.coordinates.stop, vocabulary.ids.stop)
    classes = np.full(size, _BANNED, np.int32)
    classes[: vocabulary.first_id] = _WORD
    classes[list(banned)] = _BANNED
    classes[end] = _END
    classes[vocabulary.coordinates] = _COORDINATE
    classes[singles] = _FIRST_SINGLE + np.arange(len(singles))

    states: list[dict[int, int]] = [{}]

    def state(moves: dict[int, int]) -> int:
        states.append(moves)
        return len(states) - 1

    # Each shape is built from its end backwards.
    closing = state({classes[vocabulary.shape_end]: START})
    runs = closing
    for _ in range(vocabulary.grid):
        after = {(0, value): runs for value in (False, True)}  # by cells left in the row, and the last value
        for left in range(1, vocabulary.grid + 1):
            moves = {
                value: {
                    classes[vocabulary.run_id(value, n)]: after[left - n, value] for n in range(1, left + 1)
                }
                for value in (False, True)
            }
            if left < vocabulary.grid:
                after |= {(left, value): state(moves[not value]) for value in (False, True)}
        runs = state(moves[False] | moves[True])
    starts, ordered = {}, []
    for kind, token in vocabulary.shape_starts.items():
        following = runs if kind == "mask" else closing
        for index in reversed(range(vocabulary.coordinate_count(kind))):
            following = state({_COORDINATE: following})
            if kind in ("box", "mask") and index >= 2:
                ordered.append(following)
        starts[classes[token]] = following
    label = state({classes[vocabulary.label_end]: state(starts)})
    states[label][_WORD] = label
    states[START] = {_WORD: START, _END: START, classes[vocabulary.label_start]: label, **starts}

    transitions = np.full((len(states), _FIRST_SINGLE + len(singles)), -1, np.int32)
    for row, targets in zip(transitions, states, strict=True):
        row[list(targets)] = list(targets.values())
    return Grammar(classes, transitions, np.isin(np.arange(len(states)), ordered))
