"""Intervals that stay sound for few rows, for ties, and for related rows. docs/gates.md gives the methods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

MISS = 0.025  # on each side, so 95% in all
# With no known worst score, one is imagined this many times as far from the mean as the worst that was seen.
UNSEEN_TAIL = 2
FEW_ROWS = 30  # fewer show little of a tail, and are far from the normal law, so their intervals are widened
FEWEST_UNBOUNDED = 10  # rows, to bound an unbounded mean at all
EXACT_MISSES = 1.8  # times MISS, the most that a share's interval may miss on one side

Scores = NDArray[np.float64]
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


class Estimator(Protocol):
    def estimate(self, miss: float = MISS, scale: float = 1) -> Estimate: ...


@dataclass(frozen=True)
class Sample:
    """One score a row, or with `paired` the difference of two. Rows with the same group number are near-duplicates."""

    scores: Scores
    groups: NDArray[np.int64]
    bounds: Bounds  # of what `scores` could hold
    binary: bool = False  # each model scores 0 or 1
    paired: bool = False
    percentile: float | None = None
    surprise: float = 0  # with no known worst score, the imagined one is at least this far from the mean

    def __len__(self) -> int:
        return len(self.scores)

    def estimate(self, miss: float = MISS, scale: float = 1) -> Estimate:
        """With `scale`, as if there were that many times the rows, scoring the same."""
        n, scores = scale * self.effective_rows, self.scores
        if self.percentile:
            return _percentile(scores, self.percentile / 100, n, miss)
        value = float(scores.mean())
        if self.binary and self.paired:
            return Estimate(value, *_tango(n * np.mean(scores > 0), n * np.mean(scores < 0), n, miss))
        if self.binary:
            return Estimate(value, *_wilson(value, n, miss))
        least, most = self.bounds
        low = _lower_bound(scores, (least, most), self.surprise, n, miss)
        return Estimate(value, low, -_lower_bound(-scores, (-most, -least), self.surprise, n, miss))

    @cached_property
    def effective_rows(self) -> float:
        """Between the number of rows, if related ones score independently, and that of groups, if they score alike."""
        scores, span = self.scores, self.bounds[1] - self.bounds[0]
        if self.percentile:
            scores, span = (scores <= _quantile(scores, self.percentile / 100)).astype(float), 1
        labels = np.unique(self.groups, return_inverse=True)[1]
        sizes, n = np.bincount(labels), len(scores)
        usual_size = float(np.sum(sizes**2) / n)
        if len(sizes) == 1 or usual_size == 1:
            return n / usual_size
        residuals = scores - scores.mean()
        between = np.sum(np.bincount(labels, residuals) ** 2) * len(sizes) / (len(sizes) - 1)
        within = np.sum(residuals**2) * n / (n - 1)
        # Imagine one more large group, all far off: until the scores show otherwise, near-duplicates count as one row.
        imagined = span**2 if math.isfinite(span) else 4 * scores.var() or 1
        large = float(np.sum(sizes**3.0) / np.sum(sizes**2))
        effect = (between + imagined * large**2) / (within + imagined * large)
        effect *= (special.stdtrit(max(1, n / usual_size - 1), MISS) / special.stdtrit(n - 1, MISS)) ** 2
        return float(n / np.clip(effect, 1, usual_size))


def gap(samples: Sequence[Estimator], scale: float = 1, strata: Sequence[str] | None = None) -> Estimate:
    """The largest difference between two groups of one stratum, from Newcombe's interval for each pair.

    To be under a limit every pair must be, so the upper end needs no correction. Any one pair could be over it by
    chance, so the lower end has Bonferroni's.
    """
    pairs = [(i, j) for i, j in permutations(range(len(samples)), 2) if not strata or strata[i] == strata[j]]
    if not pairs:
        return Estimate(math.nan, 0, math.inf)
    plain, strict = ([sample.estimate(miss, scale) for sample in samples] for miss in (MISS, MISS / len(pairs)))
    usual, wide = ([(estimates[i], estimates[j]) for i, j in pairs] for estimates in (plain, strict))
    high = max(a.value - b.value + math.hypot(a.high - a.value, b.value - b.low) for a, b in usual)
    low = max(a.value - b.value - math.hypot(a.value - a.low, b.high - b.value) for a, b in wide)
    return Estimate(max(a.value - b.value for a, b in usual), max(low, 0), high)


def _wilson(share: float, n: float, miss: float) -> Bounds:
    """Wilson's interval. Near 0 and 1 it can miss six times as often as it should, so the exact one bounds it."""
    z, right, loose = -float(special.ndtri(miss)), share * n, EXACT_MISSES * miss
    centre, half = share + z * z / (2 * n), z * math.sqrt(share * (1 - share) / n + z * z / (4 * n * n))
    low, high = ((centre + side * half) / (1 + z * z / n) for side in (-1, 1))
    low = 0.0 if share == 0 else min(low, float(special.betaincinv(right, n - right + 1, loose)))
    high = 1.0 if share == 1 else max(high, float(special.betaincinv(right + 1, n - right, 1 - loose)))
    return low, high


def _tango(wins: float, losses: float, n: float, miss: float) -> Bounds:
    """The score interval for paired scores of 0 or 1. Unlike a bootstrap's, it has width when every row ties."""

    def statistic(difference: float) -> float:
        # The likeliest share of losses, given the difference, is the root of a quadratic.
        b = (2 * n - wins + losses) * difference - wins - losses
        c = -losses * difference * (1 - difference)
        loss_share = (math.sqrt(max(b * b - 8 * n * c, 0)) - b) / (4 * n)
        variance = n * (2 * loss_share + difference * (1 - difference))
        return (wins - losses - n * difference) / math.sqrt(max(variance, 1e-20))

    z, value = -float(special.ndtri(miss) if n >= FEW_ROWS else special.stdtrit(max(n, 2), miss)), (wins - losses) / n
    low = -1.0 if losses == n else optimize.brentq(lambda d: statistic(d) - z, -1, value)
    high = 1.0 if wins == n else optimize.brentq(lambda d: statistic(d) + z, value, 1)
    return float(low), float(high)


def _lower_bound(scores: Scores, bounds: Bounds, surprise: float, n: float, miss: float) -> float:
    (least, most), mean = bounds, float(scores.mean())
    if math.isfinite(least) and math.isfinite(most):
        return _gaffke(scores, least, n, miss)
    if n < (2 if math.isfinite(least) else FEWEST_UNBOUNDED):
        return least
    student = mean + float(special.stdtrit(n - 1, miss) * scores.std(ddof=1)) / math.sqrt(n)
    tail = max(surprise, UNSEEN_TAIL * (mean - float(scores.min()))) * max(1, FEW_ROWS / n) ** 2
    imagined = max(least, mean - tail)
    return max(least, min(student, _gaffke(scores, imagined, n, miss)))


def _gaffke(scores: Scores, worst: float, n: float, miss: float) -> float:
    """A Bayesian bootstrap with one more row at the worst score, by the beta law of the same mean and variance."""
    span = float(scores.max()) - worst
    if span <= 0:
        return worst
    unit = (scores - worst) / span
    mean, square = (n * float(np.mean(unit**power)) / (n + 1) for power in (1, 2))
    size = mean * (1 - mean) * (n + 2) / (square - mean * mean) - 1
    return worst + span * float(special.betaincinv(mean * size, (1 - mean) * size, miss))


def _percentile(scores: Scores, level: float, n: float, miss: float) -> Estimate:
    """Order statistics, which hold for any distribution. Too few rows leave an end open."""
    rows = max(1, round(n))
    lowest, highest = (math.ceil(special.bdtrik(probability, rows, level)) for probability in (miss, 1 - miss))
    low = _quantile(scores, lowest / rows) if (1 - level) ** rows <= miss else -math.inf
    high = _quantile(scores, (highest + 1) / rows) if level**rows <= miss else math.inf
    return Estimate(_quantile(scores, level), low, high)


def _quantile(scores: Scores, level: float) -> float:
    return float(np.quantile(scores, np.clip(level - 1e-12, 0, 1), method="inverted_cdf"))
