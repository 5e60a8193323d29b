"""The geometry of the report's charts. The template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eval.learning_curve import LearningCurve
from eval.results import Figure
from retort.runs.history import History

WIDTH, HEIGHT = 880, 240
CURVE_POINTS = 400


@dataclass(frozen=True)
class Axis:
    least: float
    most: float

    @staticmethod
    def around(figures: Sequence[Figure], *limits: float | None) -> "Axis":
        ends = [end for f in figures for end in (f.value, f.low, f.high)] + list(limits)
        known = [end for end in ends if end is not None] or [0.0]
        padding = (max(known) - min(known)) * 0.15 or 0.1
        return Axis(min(known) - padding, max(known) + padding)

    def share(self, value: float) -> float:
        return (value - self.least) / (self.most - self.least)

    def percent(self, value: float | None, missing: float) -> float:
        return missing if value is None else round(100 * self.share(value), 2)

    def ticks(self, count: int) -> list[float]:
        rough = (self.most - self.least) / count
        power = 10.0 ** math.floor(math.log10(rough))
        step = min(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        return [round(step * k, 10) for k in range(math.ceil(self.least / step), math.floor(self.most / step) + 1)]


@dataclass(frozen=True)
class LossChart:
    """In pixels, from the top left of the plot."""

    train: list[tuple[float, float]]
    validation: list[tuple[float, float]]
    kept: tuple[float, float] | None
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]

    @staticmethod
    def of(run: History) -> "LossChart":
        return LossChart.overlaid([run])[0]

    @staticmethod
    def overlaid(runs: Sequence[History]) -> list["LossChart"]:
        """Returns a chart for each run, all on the same axes."""
        curves = [(_training_curve(run), _validation_curve(run)) for run in runs]
        highest = max(loss for pair in curves for curve in pair for _, loss in curve)
        x, y = Axis(0, max(run.rows[-1]["step"] for run in runs)), Axis(0, 1.05 * highest or 1)

        def place(point: Sequence[float]) -> tuple[float, float]:
            return round(WIDTH * x.share(point[0]), 1), round(HEIGHT * (1 - y.share(point[1])), 1)

        return [
            LossChart(
                list(map(place, train)),
                list(map(place, validation)),
                place((run.best["step"], run.best["validation_loss"])) if run.best else None,
                [(place((tick, 0))[0], f"{tick:,.0f}") for tick in x.ticks(8) if tick == round(tick)],
                [(place((0, tick))[1], f"{tick:g}") for tick in y.ticks(5)],
            )
            for run, (train, validation) in zip(runs, curves, strict=True)
        ]


@dataclass(frozen=True)
class ShareChart:
    """Half as wide as the others, with a share on each axis."""

    y: Axis
    width: int = WIDTH // 2 - 60

    @staticmethod
    def around(values: Sequence[float]) -> "ShareChart":
        return ShareChart(Axis(max(0, min(values) - 0.02), min(1, max(values) + 0.02)))

    def place(self, x: float, y: float) -> tuple[float, float]:
        return round(self.width * x, 1), round(HEIGHT * (1 - self.y.share(y)), 1)


@dataclass(frozen=True)
class CurveChart:
    """A learning curve, with the training rows on a log scale."""

    x: Axis
    y: Axis

    @staticmethod
    def of(curve: LearningCurve) -> "CurveChart":
        return CurveChart(
            Axis.around([], *map(math.log, curve.points)), Axis.around([*curve.points.values()], curve.target)
        )

    def across(self, rows: int) -> float:
        return round(WIDTH * self.x.share(math.log(rows)), 1)

    def height(self, value: float) -> float:
        return round(HEIGHT * (1 - self.y.share(value)), 1)


def _training_curve(run: History) -> list[tuple[float, float]]:
    steps = np.array([(row["step"], row["loss"]) for row in run.rows if row["loss"] is not None])
    return [tuple(part.mean(0)) for part in np.array_split(steps, min(CURVE_POINTS, len(steps)))]


def _validation_curve(run: History) -> list[tuple[float, float]]:
    start = run.rows[0].get("base_validation_loss")
    return ([(0, start)] if start is not None else []) + [
        (row["step"], row["validation_loss"]) for row in run.validated
    ]
