"""The chat format of each family, and a tokenizer for a new decoder."""

from collections.abc import Iterable
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from eov_jax.config import Family
from eov_jax.slis.vocabulary import Vocabulary


@dataclass(frozen=True)
class Template:
    """The markers, each of them one special token, and the plain text around a turn."""

    chat_start: tuple[str, ...]
    turn_start: tuple[str, ...]
    headers: dict[str, str]  # by role
    text_lead: str  # between a header and a turn that does not begin with a picture
    turn_end: str  # ends generation; a newline follows it
    picture_start: tuple[str, ...]
    image: str
    video: str
    picture_end: tuple[str, ...]
    padding: str

    @property
    def markers(self) -> list[str]:
        around = (*self.chat_start, *self.turn_start, *self.picture_start, *self.picture_end)
        return list(dict.fromkeys((self.padding, self.turn_end, *around, self.image, self.video)))


_ROLES = ("system", "user", "assistant")

TEMPLATES: dict[Family, Template] = {
    "qwen3_vl": Template(
        chat_start=(),
        turn_start=("<|im_start|>",),
        headers={role: f"{role}\n" for role in _ROLES},
        text_lead="",
        turn_end="<|im_end|>",
        picture_start=("<|vision_start|>",),
        image="<|image_pad|>",
        video="<|video_pad|>",
        picture_end=("<|vision_end|>",),
        padding="<|endoftext|>",
    ),
    "idefics3": Template(
        chat_start=("<|im_start|>",),
        turn_start=(),
        headers={role: f"{role.capitalize()}:" for role in _ROLES},
        text_lead=" ",
        turn_end="<end_of_utterance>",
        picture_start=("<fake_token_around_image>", "<global-img>"),
        image="<image>",
        video="<image>",
        picture_end=("<fake_token_around_image>",),
        padding="<|im_end|>",
    ),
}


def learn_tokenizer(family: Family, texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level BPE with single digits, like the backbones' own, so that any text can be spelled."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    template = TEMPLATES[family]
    tokenizer.train_from_iterator([*texts, *list(template.headers.values()) * 1000], trainer)
    tokenizer.add_special_tokens(template.markers)
    return tokenizer


def with_spatial_tokens(tokenizer: Tokenizer, vocabulary: Vocabulary) -> Tokenizer:
    """A copy with the spatial tokens added. They are not special, so they survive `skip_special_tokens`."""
    extended = Tokenizer.from_str(tokenizer.to_str())
    extended.add_tokens([AddedToken(token, normalized=False, special=False) for token in vocabulary.tokens])
    if [extended.token_to_id(token) for token in vocabulary.tokens] != list(vocabulary.ids):
        raise ValueError(f"the spatial tokens do not start at id {vocabulary.first_id} of this tokenizer")
    return extended
