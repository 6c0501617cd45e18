import numpy as np
import pytest

from eov_jax.slis.codec import encode_shapes, parse
from eov_jax.slis.grammar import START, build_grammar
from eov_jax.slis.shapes import Shape, mask_shape
from eov_jax.slis.vocabulary import Vocabulary

END, MARKER, WORD, SIZE = 0, 1, 2, (200, 100)
VOCABULARIES = [Vocabulary(5), Vocabulary(5, 7, "image"), Vocabulary(5, 1)]


def grammar_of(vocabulary):
    return build_grammar(vocabulary, vocabulary.ids.stop + 3, END, [MARKER, END])


def allowed(grammar, state, tokens):
    ids = np.flatnonzero(grammar.transitions[state][grammar.classes] >= 0)
    return ids[ids >= tokens[-2]] if grammar.ordered[state] else ids


def accepts(grammar, tokens):
    state = START
    for index, token in enumerate([*tokens, END]):
        if token not in allowed(grammar, state, tokens[:index]):
            return False
        state = grammar.transitions[state, grammar.classes[token]]
    return True


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_every_walk_parses(vocabulary):
    grammar, rng, kinds = grammar_of(vocabulary), np.random.default_rng(0), set()
    for _ in range(60):
        state, tokens = START, []
        while tokens[-1:] != [END]:
            tokens.append(int(rng.choice(allowed(grammar, state, tokens))))
            state = grammar.transitions[state, grammar.classes[tokens[-1]]]
        assert MARKER not in tokens and max(tokens) < vocabulary.ids.stop
        parsed = parse([token if token in vocabulary.ids else "a" for token in tokens], vocabulary, SIZE)
        assert parsed.malformed == 0
        kinds |= {shape.kind for shape in parsed.shapes}
    assert kinds == {"box", "rotated_box", "point", "mask"}


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_whatever_training_writes_is_allowed(vocabulary):
    grammar, rng = grammar_of(vocabulary), np.random.default_rng(1)
    for _ in range(20):
        x, y = np.sort(rng.uniform(0, 100, (2, 2)))
        shapes = [
            Shape("ship", "box", (x[0], y[0], x[1], y[1])),
            Shape("ship", "box", (x[0], y[0], x[0], y[0])),
            Shape("", "point", (x[0], y[1])),
            Shape("tank", "rotated_box", tuple(rng.uniform(0, 100, 8))),
            mask_shape("road", rng.random((30, 40)) < rng.uniform(0.02, 1)),
        ]
        pieces = encode_shapes(shapes, vocabulary, SIZE)
        assert accepts(
            grammar, [WORD if isinstance(piece, str) else piece for piece in pieces if piece != ""]
        )


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ("box loc1 loc2 loc3 loc4 /shape", True),
        ("box loc3 loc2 loc1 loc4 /shape", False),
        ("box loc1 loc4 loc3 loc2 /shape", False),
        ("box loc1 loc2 loc3 /shape", False),
        ("point loc1 loc2", False),
        ("label /label", False),
        ("loc1", False),
        ("mask loc1 loc2 loc3 loc4 on2 off1 on1 /shape", True),
        ("mask loc1 loc2 loc3 loc4 on2 /shape", False),
        ("mask loc1 loc2 loc3 loc4 on1 off2 on1 /shape", False),
        ("mask loc1 loc2 loc3 loc4 on2 on2 on2 /shape", False),
    ],
)
def test_cases(text, is_allowed):
    vocabulary = Vocabulary(5, 2)
    tokens = vocabulary.split("".join(f"<|{name}|>" for name in text.split()))
    assert accepts(grammar_of(vocabulary), tokens) == is_allowed
