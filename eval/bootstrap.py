"""Intervals for a metric of the whole set: a Bayesian bootstrap over groups of related rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from eval.intervals import MISS, Bounds, Estimate
from eval.metrics.definition import Aggregate, Counts, Values

DRAWS = 2000
BIAS_FACTOR = 3  # 2 undoes both biases; the third allows for draws that vary too little within a rare label
MOST_BLOCKS = 1000  # further groups are pooled at random, which keeps the variance and bounds the work


@dataclass(frozen=True)
class SetSample:
    """Each row's counts, for the model and then for any other. Rows with the same group number are related."""

    sides: Sequence[Sequence[Counts]]
    groups: NDArray[np.int64]
    aggregate: Aggregate
    bounds: Bounds = (-math.inf, math.inf)  # of the score, or of the difference between two

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def scores(self) -> list[float]:
        """Returns each model's score. Where the metric itself is a difference, returns its two sides."""
        if self.aggregate.sides:
            return [float(side[0]) for side in _quietly(self.aggregate.sides, self._totals[0], 1)]
        return [float(self._value(totals, 1)[0]) for totals in self._totals]

    def estimate(self, miss: float = MISS, scale: float = 1) -> Estimate:
        """With `scale`, as if there were that many times the rows, scoring the same."""
        value = self.scores[0] - sum(self.scores[1:])
        pessimistic, plain, optimistic = self._draws
        # With few rows a label, F1 and entropy come out low, and their draws as much again. That end is moved out.
        correction = BIAS_FACTOR * (value - plain.mean())
        low = max(self.bounds[0], min(value, np.quantile(pessimistic, miss) + min(0, correction)))
        high = min(self.bounds[1], max(value, np.quantile(optimistic, 1 - miss) + max(0, correction)))
        return Estimate(value, *(float(value + (end - value) / math.sqrt(scale)) for end in (low, high)))

    @cached_property
    def _totals(self) -> list[Counter[Any]]:
        totals: list[Counter[Any]] = [Counter() for _ in self.sides]
        for total, rows in zip(totals, self.sides, strict=True):
            for counts in rows:
                total.update(counts)
        return totals

    @cached_property
    def _draws(self) -> tuple[Values, Values, Values]:
        """Returns the draws with one more group at the worst score, as in Gaffke's interval; with none; at the best."""
        rng, groups = np.random.default_rng(0), np.unique(self.groups, return_inverse=True)[1]
        sizes = np.bincount(groups)
        blocks = (rng.permutation(len(sizes)) % MOST_BLOCKS)[groups]
        weights = rng.standard_exponential((blocks.max() + 1, DRAWS))
        extra = rng.standard_exponential(DRAWS) * np.sum(sizes**2) / len(self)
        ends = []
        for rows, totals in zip(self.sides, self._totals, strict=True):
            column = {key: at for at, key in enumerate(totals)}
            cells = [
                (count, column[key], block)
                for row, block in zip(rows, blocks, strict=True)
                for key, count in row.items()
            ]
            counts, columns, places = np.array(cells, dtype=float).T
            matrix = sparse.csr_array((counts, (columns.astype(int), places.astype(int))), (len(column), len(weights)))
            drawn = dict(zip(column, matrix @ weights, strict=True))
            extremes = sorted(
                self.aggregate.extremes(totals, len(self)), key=lambda row: self._value(_plus(totals, row, 1), 1)[0]
            )
            ends.append([self._value(_plus(drawn, row, extra), DRAWS) for row in (extremes[0], {}, extremes[-1])])
        (worst, plain, best), *other = ends
        return (worst - other[0][2], plain - other[0][1], best - other[0][0]) if other else (worst, plain, best)

    def _value(self, totals: Any, draws: int) -> Values:
        return np.asarray(_quietly(self.aggregate.value, totals, draws))


def _plus(totals: Any, row: Counts, weight: Any) -> dict[Any, Any]:
    return {**totals, **{key: totals.get(key, 0) + weight * count for key, count in row.items()}}


def _quietly(function: Any, totals: Any, draws: int) -> Any:
    """Calls it with an array for each count, and zeros for a count that no row has."""
    arrays = defaultdict(
        lambda: np.zeros(draws), {key: np.atleast_1d(np.asarray(t, float)) for key, t in totals.items()}
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return function(arrays)
