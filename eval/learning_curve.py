"""A learning curve: a metric on the validation rows against the number of training rows, and what more would bring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eval.results import Figure, number

RESAMPLES = 1000
CAUTION = 0.8  # the share of resamples in which the estimate is enough
SMALL_GAIN = 0.25  # of the error with the fewest rows
STEEPEST = 0.5  # error seldom falls faster than the square root of the rows for long
FURTHEST = 10  # times the rows; a curve says nothing beyond that


@dataclass(frozen=True)
class LearningCurve:
    metric: str
    points: dict[int, Figure]  # by the number of training rows, rising
    target: float | None  # the gate's min
    is_rising: bool  # from the fewest rows to the most, beyond chance
    is_flat: bool  # no more than a small gain fits the rows
    rows_needed: int | None

    @staticmethod
    def of(
        metric: str, points: dict[int, Figure], errors: NDArray[np.float64], target: float | None, best: float
    ) -> "LearningCurve":
        """`errors` has a row for each point: how far each validation row's score is from the `best` possible."""
        draws = np.random.default_rng(0).integers(errors.shape[1], size=(RESAMPLES, errors.shape[1]))
        means = np.array([row[draws].mean(1) for row in errors])
        least, most = np.quantile(means[0] - means[-1], [0.05, 0.95])
        is_rising, is_flat = bool(least > 0), bool(least <= 0 and most <= SMALL_GAIN * errors[0].mean())
        is_short = target is not None and 0 < best - target < errors[-1].mean()
        needed = (
            _rows_for(list(points), means, best - target) if target is not None and is_short and is_rising else None
        )
        return LearningCurve(metric, points, target, is_rising, is_flat, needed)

    @property
    def summary(self) -> str:
        (fewest, first), *_, (most, last) = self.points.items()
        change = (
            f"On validation rows, {self.metric} goes from {number(first.value)} with {fewest:,} training rows "
            f"to {number(last.value)} with {most:,}."
        )
        if self.is_flat:
            return f"{change} So more rows have brought little."
        if not self.is_rising:
            return f"{change} {last.n:,} validation rows are too few to tell whether more training rows help."
        if self.rows_needed:
            return f"{change} If that goes on, {self.target:g} takes about {self.rows_needed:,} training rows."
        if self.target is not None and (last.value or 0) < self.target:
            return f"{change} At that pace, {self.target:g} may take over {FURTHEST} times the rows."
        return change


def _rows_for(sizes: Sequence[int], errors: NDArray[np.float64], wanted: float) -> int | None:
    """Fits a power law to each resample's errors, and goes on from the last point at that slope."""
    slopes = -np.polyfit(np.log(sizes), np.log(errors.clip(1e-4)), 1)[0]
    growth = np.log(errors[-1].clip(wanted) / wanted) / slopes.clip(1e-9, STEEPEST)
    if (cautious := float(np.quantile(growth, CAUTION))) > math.log(FURTHEST):
        return None
    needed = math.ceil(sizes[-1] * math.exp(cautious))
    unit = 10 ** max(0, len(str(needed)) - 2)
    return int(math.ceil(needed / unit) * unit)
