"""Metrics: each turns what a model did with one example into one score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from retort.generation import Prediction

Need = Literal["loss", "answer"]


@dataclass
class Outcome:
    """What a model did with one example. Only what some metric needs is filled in."""

    reference: str
    loss: float | None = None
    prediction: Prediction | None = None


@dataclass(frozen=True)
class Metric:
    score: Callable[[Outcome], float | None]  # None leaves the example unscored
    needs: Need
    higher_is_better: bool
    binary: bool


def _exact_match(outcome: Outcome) -> float | None:
    answer = outcome.prediction
    return None if answer is None else float(answer.stopped and answer.text == outcome.reference)


METRICS = {
    "loss": Metric(lambda outcome: outcome.loss, needs="loss", higher_is_better=False, binary=False),
    "exact_match": Metric(_exact_match, needs="answer", higher_is_better=True, binary=True),
}
