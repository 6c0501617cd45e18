"""A perfect model."""

from eov_jax.data.sources import open_source
from eov_jax.data.tasks.derive import evaluation_conversations
from eov_jax.infer.answers import Answer
from eov_jax.prompt.prompter import Prompter
from eov_jax.sensors.scene import open_scene
from tests.models import toy_config, toy_tokenizer


class Parrot:
    """Answers with the truth, turned into tokens and back, as a perfect model would."""

    fingerprint = "parrot"

    def __init__(self, paths, tasks=None, **changes):
        self.config = toy_config(**changes)
        self.prompter = Prompter(self.config, toy_tokenizer())
        self.truths = {}
        for source in map(open_source, paths):
            for index, record in enumerate(source):
                asked = evaluation_conversations(record, open_scene(record.media), tasks)
                self.truths[source.describe(index)] = asked

    def answer(self, inquiries, max_tokens):
        # Reading ahead is what a batching model does.
        for inquiry in list(inquiries):
            truths = iter(self.truths[inquiry.name])
            yield [self._repeat(turns, truths, inquiry.size) for turns in inquiry.conversations]

    def _repeat(self, turns, truths, size):
        words = [part for part in turns[-1].parts if isinstance(part, str)]
        truth = next(one for one in truths if set(words) <= set(one.messages[-2].parts))
        encoded = self.prompter.encode(truth.messages, size)
        return Answer(*self.prompter.decode(encoded.ids[encoded.supervised][:-1], size))
