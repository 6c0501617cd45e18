"""The grammar of spatial answers in `generate`, from the tables that the JAX engine uses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from eov_jax.slis.grammar import START, Grammar, build_grammar
from eov_jax.slis.vocabulary import Vocabulary


class GrammarMask(LogitsProcessor):
    """For one call of `generate`. It rereads each answer at every token, since beams change places."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.prompt_length: int | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        classes, transitions, ordered = self.grammar
        if self.prompt_length is None:
            self.prompt_length = input_ids.shape[1]
        answers = input_ids[:, self.prompt_length :].cpu().numpy()
        states = np.full(len(answers), START)
        for tokens in answers.T:
            states = transitions[states, classes[tokens]].clip(START)  # padding follows a finished answer
        allowed = (transitions[states] >= 0)[:, classes]
        for row in np.flatnonzero(ordered[states]):
            allowed[row, : answers[row, -2]] = False
        return scores.masked_fill(~torch.from_numpy(allowed).to(scores.device), -torch.inf)


class FollowsGrammar:
    config: Any

    def generate(
        self, *inputs: Any, grammar: bool = True, logits_processor: Any = None, **options: Any
    ) -> Any:
        eov, processors = self.config.eov, LogitsProcessorList(logits_processor or ())
        if grammar and eov["slis"]:
            size = self.config.text_config.vocab_size
            tables = build_grammar(Vocabulary(**eov["slis"]), size, eov["end_id"], eov["marker_ids"])
            processors.append(GrammarMask(tables))
        return super().generate(*inputs, logits_processor=processors, **options)  # type: ignore[misc]
