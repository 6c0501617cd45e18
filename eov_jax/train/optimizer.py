"""AdamW, or Muon for a model from scratch, with a warm-up and a cosine decay in each PCMA stage."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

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
        for name in sorted(new_rows.keys() & updates.keys()):  # every host must trace the same program
            is_new = jnp.indices(updates[name].shape, sparse=True)[0] >= new_rows[name]
            hastened[name] *= jnp.where(is_new, settings.new_rate_factor, 1.0)
        return hastened

    def kernels(params: Params) -> dict[str, bool]:
        return {name: name.endswith(".kernel") for name in params}

    def groups(params: Params) -> dict[str, str]:
        return {name: "kernels" if is_kernel else "rest" for name, is_kernel in kernels(params).items()}

    direction = optax.scale_by_adam(settings.beta1, settings.beta2)
    if settings.kernels == "muon":
        direction = optax.partition({"kernels": _muon(settings.beta1), "rest": direction}, groups)
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm),
        direction,
        optax.add_decayed_weights(settings.weight_decay, kernels),
        optax.scale_by_learning_rate(learning_rate(settings, stage_steps)),
        optax.stateless(hasten_new),
    )


def _muon(momentum: float) -> optax.GradientTransformation:
    """Orthogonalised momentum, scaled to the size of Adam's updates so that both take one learning rate.

    Optax's Muon takes the matrices one by one; those of one shape are faster as a stack.
    """

    def orthogonalise(updates: Params, _: Params | None) -> Params:
        matrices = {name: update for name, update in updates.items() if isinstance(update, jax.Array)}
        result = dict(updates)
        for shape in sorted({matrix.shape for matrix in matrices.values()}):
            names = [name for name, matrix in matrices.items() if matrix.shape == shape]
            stack = _newton_schulz(jnp.stack([matrices[name] for name in names]))
            result |= zip(names, 0.2 * max(shape) ** 0.5 * stack, strict=True)
        return result

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(orthogonalise))


def _newton_schulz(x: Float[Array, "count rows columns"]) -> Float[Array, "count rows columns"]:
    """Brings every singular value near 1, by Muon's quintic iteration."""
    if x.shape[1] > x.shape[2]:
        return _newton_schulz(x.mT).mT

    def iterate(_: int, x: Array) -> Array:
        gram = x @ x.mT
        return 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x

    return jax.lax.fori_loop(0, 5, iterate, x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8))
