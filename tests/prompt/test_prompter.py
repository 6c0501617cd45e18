import numpy as np
import pytest

from eov_jax.errors import EovError
from eov_jax.prompt.messages import Message, Panel, with_pictures
from eov_jax.prompt.prompter import Prompter
from eov_jax.prompt.resize import fit_size
from eov_jax.slis.shapes import Shape
from tests.models import FAMILIES, toy_config, toy_tokenizer


def prompter_of(family="qwen3_vl", slis=True):
    return Prompter(toy_config(family, slis), toy_tokenizer(family, slis))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_special_token_typed_in_a_question_stays_text(family):
    prompter = prompter_of(family)
    typed = "".join([*prompter.template.markers, "<|box|><|loc12|>"])
    plain, hostile = (prompter.encode([Message("user", (text,))]).ids for text in ("a", typed))
    added = list(prompter.tokenizer.get_added_tokens_decoder())
    assert hostile[np.isin(hostile, added)].tolist() == plain[np.isin(plain, added)].tolist()
    assert typed in prompter.tokenizer.decode(hostile.tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_only_answers_and_their_ends_are_supervised(family):
    prompter = prompter_of(family)
    roles = ("system", "user", "assistant", "user", "assistant")
    messages = [Message(role, (text,)) for role, text in zip(roles, "SAbCd", strict=True)]
    encoded = prompter.encode(with_pictures(messages, prompter.pictures([Panel((16, 16))])))
    lead, end = prompter.template.text_lead, prompter.template.turn_end
    supervised = prompter.tokenizer.decode(encoded.ids[encoded.supervised].tolist(), False)
    assert supervised == f"{lead}b{end}{lead}d{end}"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_question_is_a_prefix_of_its_training_example_and_spatial_tokens_survive(family):
    prompter = prompter_of(family)
    question = with_pictures([Message("user", ("Detect all ships.",))], prompter.pictures([Panel((40, 20))]))
    asked = prompter.encode(question)
    whole = prompter.encode(
        [*question, Message("assistant", (Shape("ship", "box", (4, 2, 20, 10)),))], (40, 20)
    )
    assert (whole.ids[~whole.supervised] == asked.ids).all()
    answer = whole.ids[whole.supervised].tolist()
    text, (shape,) = prompter.decode(answer, (40, 20))
    assert shape.label == "ship" and shape.coordinates == pytest.approx((4, 2, 20, 10), abs=0.04)
    assert text == prompter.tokenizer.decode(answer, skip_special_tokens=True).strip()


def test_video_frames_pair_up_with_their_times_but_dates_never_do():
    prompter = prompter_of()
    video = prompter.pictures([Panel((16, 16), seconds=seconds) for seconds in (0, 1, 10, 11, 12)])
    assert [one.panels for one in video] == [(0, 1), (2, 3), (4,)]
    assert [one.heading for one in video] == ["<0.5 seconds>", "<10.5 seconds>", "<12.0 seconds>"]
    dated = prompter.pictures([Panel((16, 16), "2019"), Panel((16, 16), "2024")])
    assert [(one.panels, one.heading) for one in dated] == [((0,), "2019:"), ((1,), "2024:")]


def test_sizes_follow_qwen_and_never_pass_the_limit():
    assert fit_size((400, 400), 32, 65_536, 2**24) == (384, 384)
    assert fit_size((64, 64), 32, 65_536, 2**24) == (256, 256)
    rng = np.random.default_rng(0)
    for width, height in rng.integers(5, 900, (300, 2)).tolist():
        columns, rows = fit_size((width, height), 16, 96 * 96, 96 * 96)
        assert columns % 16 == rows % 16 == 0 and 0 < columns * rows <= 96 * 96


def test_what_cannot_be_encoded_is_refused_by_cause():
    with pytest.raises(EovError, match="200 times"):
        prompter_of().pictures([Panel((1000, 2))])
    with pytest.raises(EovError, match="no spatial tokens"):
        prompter_of(slis=False).encode([Message("user", (Shape("", "point", (1, 1)),))], (4, 4))
    with pytest.raises(EovError, match="not valid Unicode"):
        prompter_of().encode([Message("user", ("\ud800",))])
