"""AdamW, with a warm-up and a cosine decay in each PCMA stage."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import jax.numpy as jnp
import optax

from eov_jax.config import OptimizerConfig
from eov_jax.model.network import Params


def learning_rate(settings: OptimizerConfig, stage_steps: Sequence[int]) -> optax.Schedule:
    """Over steps counted across stages."""
    peak, lengths = settings.learning_rate, [steps for steps in stage_steps if steps]
    stages = []
    for steps in lengths:
        warmup = min(round(settings.warmup * steps), steps - 1)
        first, last = peak / (warmup + 1), peak * settings.final_rate
        stages.append(optax.warmup_cosine_decay_schedule(first, peak, warmup, steps, last))
    return optax.join_schedules(stages, list(accumulate(lengths))[:-1])


def make_optimizer(
    settings: OptimizerConfig, stage_steps: Sequence[int], new_rows: Mapping[str, int]
) -> optax.GradientTransformation:
    """`new_rows` gives, for each weight that the starting model lacks in whole or part, its first new row."""

    def hasten_new(updates: Params, _: Params | None) -> Params:
        hastened = dict(updates)
        for name in new_rows.keys() & updates.keys():
            is_new = jnp.indices(updates[name].shape, sparse=True)[0] >= new_rows[name]
            hastened[name] *= jnp.where(is_new, settings.new_rate_factor, 1.0)
        return hastened

    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm),
        optax.adamw(
            learning_rate(settings, stage_steps),
            settings.beta1,
            settings.beta2,
            weight_decay=settings.weight_decay,
            mask=lambda params: {name: name.endswith(".kernel") for name in params},
        ),
        optax.stateless(hasten_new),
    )
