"""Estimates, each with its standard error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_TRIM_FRACTION = 0.2
# A slow model has few rounds, and the middle one of three has three times the error of their mean.
_MIN_UNTRIMMED_COUNT = 3
_BATCH_COUNT = 8
# A handful of rounds can agree by chance, so their variance is blended with a prior that is worth two rounds.
_PRIOR_ROUND_COUNT = 2
DEFAULT_PRIOR_SPREAD = 0.03


class Estimate(NamedTuple):
    value: float
    error: float


def _estimate_variance(values: np.ndarray, prior_spread: float = DEFAULT_PRIOR_SPREAD) -> float:
    sum_of_squares = float(np.sum((values - values.mean()) ** 2))
    return (sum_of_squares + _PRIOR_ROUND_COUNT * prior_spread**2) / (len(values) - 1 + _PRIOR_ROUND_COUNT)


def estimate_typical_ratio(
    numerators: Sequence[float], denominators: Sequence[float], prior_spread: float = DEFAULT_PRIOR_SPREAD
) -> Estimate:
    """Return the trimmed mean of the pairs' log ratios, with the Tukey-McLaughlin standard error."""
    ratios = np.sort(np.log(numerators) - np.log(denominators))
    trim_count = max(0, min(int(len(ratios) * _TRIM_FRACTION + 0.4), (len(ratios) - _MIN_UNTRIMMED_COUNT) // 2))
    untrimmed = ratios[trim_count : len(ratios) - trim_count]
    winsorised = np.clip(ratios, untrimmed[0], untrimmed[-1])
    return Estimate(
        float(untrimmed.mean()), math.sqrt(_estimate_variance(winsorised, prior_spread) * len(ratios)) / len(untrimmed)
    )


def estimate_mean_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Return the log ratio of the sums. With batch means for the error, a recurring stall counts and one does not."""
    batches = np.array_split(np.array([numerators, denominators]).T, min(_BATCH_COUNT, len(numerators)))
    sums = np.array([batch.sum(axis=0) for batch in batches])
    ratio = sum(numerators) / sum(denominators)
    residuals = (sums[:, 0] - ratio * sums[:, 1]) / sums[:, 0].mean()
    return Estimate(math.log(ratio), math.sqrt(_estimate_variance(residuals) / len(residuals)))


def combine_estimates(estimates: Sequence[Estimate], between: float = 0.0) -> Estimate:
    """Return the inverse-variance mean of estimates whose true values spread by `between`.

    The error is scaled by the Birge ratio if they scatter more than that.
    """
    values = np.array([estimate.value for estimate in estimates])
    weights = np.array([1 / (estimate.error**2 + between**2 + 1e-18) for estimate in estimates])
    value = float(np.average(values, weights=weights))
    scatter = float(np.sum(weights * (values - value) ** 2)) / max(1, len(values) - 1)
    return Estimate(value, math.sqrt(max(1.0, scatter) / weights.sum()))
