"""Choosing each token on the device: the grammar, then greedy or seeded sampling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from eov_jax.errors import EovError
from eov_jax.slis.grammar import Grammar
from eov_jax.slis.vocabulary import BINS

NEAR_BINS = 20  # a coordinate's confidence is the probability of all the bins this near to it

Scores = Float[Array, "rows vocabulary"]
Ids = Int[Array, " rows"]


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. Otherwise `top_k`, then `top_p`, narrow the choice; ties are all kept."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, high in (("temperature", 100), ("top_k", 2**31 - 1), ("top_p", 1)):
            if not 0 <= getattr(self, name) <= high:
                raise EovError(f"{name} must be from 0 to {high}, not {getattr(self, name)}")


GREEDY = Sampling()


class Dials(NamedTuple):
    temperature: Float[Any, " rows"]
    top_k: Int[Any, " rows"]
    top_p: Float[Any, " rows"]


def constrain(logits: Scores, grammar: Grammar, states: Ids, last_but_one: Ids) -> Scores:
    least = jnp.where(grammar.ordered[states], last_but_one, 0)
    allowed = (grammar.transitions[states] >= 0)[:, grammar.classes]
    return jnp.where(allowed & (jnp.arange(logits.shape[1]) >= least[:, None]), logits, -jnp.inf)


def choose(logits: Scores, dials: Dials, draws: Float[Array, " rows"]) -> Ids:
    """`draws` are uniform in [0, 1) and come from the host, so a seed means the same on any device."""
    best = _argmax(logits)

    def sample() -> Ids:
        shifted = logits - logits.max(-1, keepdims=True)
        weights = jnp.exp(shifted / jnp.maximum(dials.temperature, 1e-6)[:, None])
        weights = _keep_largest(weights, jnp.sign, jnp.where(dials.top_k > 0, dials.top_k, jnp.inf))
        mass = jnp.where(dials.top_p < 1, dials.top_p * weights.sum(-1), jnp.inf)
        weights = _keep_largest(weights, lambda kept: kept, mass)
        # Rounding in a parallel sum must not give a step to a token of no weight.
        steps = jnp.where(weights > 0, weights.cumsum(-1), -1)
        drawn = _argmax(steps >= draws[:, None] * steps.max(-1, keepdims=True))
        return jnp.where(dials.temperature > 0, drawn, best)

    return jax.lax.cond((dials.temperature > 0).any(), sample, lambda: best)


def confidence(logits: Scores, tokens: Ids, first_coordinate: int | None) -> Float[Array, " rows"]:
    """The model's own probability of each token, before the grammar or any sampling setting."""
    ids, chosen = jnp.arange(logits.shape[1]), tokens[:, None]
    counted = ids == chosen
    if first_coordinate is not None:
        both = ((ids - first_coordinate) // BINS == 0) & ((chosen - first_coordinate) // BINS == 0)
        counted |= both & (abs(ids - chosen) <= NEAR_BINS)
    return jnp.where(counted, jax.nn.softmax(logits), 0).sum(-1)


def _argmax(scores: Scores) -> Ids:
    """The best block, then the best within it: XLA's CPU code vectorises a maximum, but not its index."""
    blocks = scores.reshape(len(scores), -1, math.gcd(scores.shape[1], 128))
    block = blocks.max(-1).argmax(-1)
    return block * blocks.shape[-1] + blocks[jnp.arange(len(scores)), block].argmax(-1)


def _keep_largest(
    weights: Scores, measure: Callable[[Scores], Scores], enough: Float[Array, " rows"]
) -> Scores:
    """The fewest of the largest weights whose measures add up to `enough`. The largest, 1, always stays.

    Positive floats sort as their bits do, so the threshold is found bit by bit, far faster than by sorting.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(step: Array, threshold: Ids) -> Ids:
        trial = threshold | (1 << 29 - step)
        reached = measure(jnp.where(bits >= trial[:, None], weights, 0)).sum(-1) >= enough
        return jnp.where(reached, trial, threshold)

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= jnp.minimum(threshold, bits.max(-1))[:, None], weights, 0)
