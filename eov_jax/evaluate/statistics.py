"""A metric as a function of how often each answer counts, which gives its value and its bootstrap alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

Weights = Float[np.ndarray, "draws answers"]
Statistic = Callable[[Weights], Float[np.ndarray, " draws"]]

DRAWS = 1000
_WEIGHTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Measured:
    """What a scorer finds in the answers of one task."""

    metrics: dict[str, Statistic | float]  # the headline comes first; a plain number has no interval
    quality: Sequence[float] | np.ndarray  # of each answer, to find the best and the worst
    unparsed: int = 0


def divide(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """NaN, which stands for "undefined", where there is nothing to divide by."""
    return np.asarray(numerator) / np.where(np.asarray(denominator) == 0, np.nan, denominator)


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Statistic:
    """The ratio of two sums over the answers."""
    above, below = np.asarray(numerators, float), np.asarray(denominators, float)
    return lambda weights: divide(weights @ above, weights @ below)


def mean(values: ArrayLike, among: ArrayLike = True) -> Statistic:
    """The mean over the answers that `among` marks."""
    counted = np.broadcast_to(among, np.shape(values))
    return ratio(np.where(counted, values, 0), counted)


def average(statistics: Sequence[Statistic]) -> Statistic:
    """The plain mean of those statistics that are defined."""

    def statistic(weights: Weights) -> np.ndarray:
        values = np.array([each(weights) for each in statistics]).reshape(-1, len(weights))
        return divide(np.nansum(values, 0), np.isfinite(values).sum(0))

    return statistic


def within(statistic: Statistic, among: ArrayLike) -> Statistic:
    return lambda weights: statistic(weights * np.asarray(among))


def estimate(metrics: Mapping[str, Statistic | float], scenes: Sequence[str]) -> dict[str, float]:
    """Each defined metric and its 95% percentile interval, as `NAME`, `NAME_low` and `NAME_high`.

    Whole scenes are resampled, because the answers about one scene are not independent.
    """
    names, scene_of = np.unique(np.array(scenes), return_inverse=True)
    rng = np.random.default_rng(0)
    draws: dict[str, list[np.ndarray]] = {name: [] for name in metrics}
    at_once = max(1, _WEIGHTS_AT_ONCE // len(scenes))
    for done in range(0, DRAWS if len(names) > 1 else 0, at_once):
        counts = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), min(at_once, DRAWS - done))
        weights = counts[:, scene_of].astype(float)
        for name, metric in metrics.items():
            if callable(metric):
                draws[name].append(metric(weights))

    estimates = {}
    for name, metric in metrics.items():
        value = metric(np.ones((1, len(scenes))))[0] if callable(metric) else metric
        if np.isnan(value):
            continue
        estimates[name] = value if isinstance(value, int) else float(value)
        if draws[name]:
            values = np.concatenate(draws[name])
            low, high = np.percentile(values[np.isfinite(values)], [2.5, 97.5])
            estimates |= {f"{name}_low": float(low), f"{name}_high": float(high)}
    return estimates
