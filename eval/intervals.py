"""95% intervals that stay sound for few rows and for ties."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

CONFIDENCE = 0.95
_Z = float(stats.norm.ppf((1 + CONFIDENCE) / 2))


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def mean(scores: Sequence[float]) -> Estimate:
    """Student's t."""
    value = float(np.mean(scores))
    if len(scores) < 2:
        return Estimate(value, -math.inf, math.inf)
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(scores) - 1) * stats.sem(scores))
    return Estimate(value, value - half, value + half)


def mean_difference(scores: Sequence[float], others: Sequence[float]) -> Estimate:
    return mean([score - other for score, other in zip(scores, others, strict=True)])


def share(scores: Sequence[float]) -> Estimate:
    """Wilson's score interval, for scores of 0 or 1."""
    low, high = stats.binomtest(round(sum(scores)), len(scores)).proportion_ci(CONFIDENCE, method="wilson")
    return Estimate(sum(scores) / len(scores), float(low), float(high))


def share_difference(scores: Sequence[float], others: Sequence[float]) -> Estimate:
    """Tango's score interval for paired scores of 0 or 1. Unlike a bootstrap's, it has width when every row ties."""
    n = len(scores)
    wins = sum(score > other for score, other in zip(scores, others, strict=True))
    losses = sum(score < other for score, other in zip(scores, others, strict=True))

    def statistic(difference: float) -> float:
        # The likeliest share of losses, given the difference, is the root of a quadratic.
        b = (2 * n - wins + losses) * difference - wins - losses
        c = -losses * difference * (1 - difference)
        loss_share = (math.sqrt(max(b * b - 8 * n * c, 0)) - b) / (4 * n)
        variance = n * (2 * loss_share + difference * (1 - difference))
        return (wins - losses - n * difference) / math.sqrt(max(variance, 1e-30))

    value = (wins - losses) / n
    low = -1.0 if losses == n else optimize.brentq(lambda d: statistic(d) - _Z, -1, value)
    high = 1.0 if wins == n else optimize.brentq(lambda d: statistic(d) + _Z, value, 1)
    return Estimate(value, float(low), float(high))
