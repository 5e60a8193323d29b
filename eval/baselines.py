"""Rivals that are never asked: two that ignore the prompt, and a cascade's own student.

A model that can't beat the first two has learned only what answers look like.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from data_prep.labels import answer_of
from eval.metrics import Outcome
from retort.config.schema import Config
from retort.example import Example
from retort.inference.cascade import STUDENT, CascadePrediction
from retort.tokenization.replies import Prediction

COMMONEST, SHUFFLED = BASELINES = "commonest", "shuffled"


@dataclass(frozen=True)
class Baseline:
    """It takes a model's place in a gate, and its answers follow from the model's own outcomes."""

    name: str
    encoder: None = None
    run: None = None

    def outcomes(self, ours: Sequence[Outcome]) -> list[Outcome]:
        if self.name == STUDENT:
            return list(map(_students, ours))
        answers = [_commonest(ours)] * len(ours) if self.name == COMMONEST else _shuffled(ours)
        return [replace(outcome, prediction=answer) for outcome, answer in zip(ours, answers, strict=True)]

    def identity(self) -> Any:
        return self.name

    def check(self) -> None:
        pass

    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> NoReturn:
        raise NotImplementedError("A baseline is never asked.")


def _students(outcome: Outcome) -> Outcome:
    answer, counterfactual = outcome.prediction, outcome.counterfactual
    return replace(
        outcome,
        prediction=answer.students if isinstance(answer, CascadePrediction) else answer,
        earlier_turns=tuple(map(_students, outcome.earlier_turns)),
        counterfactual=counterfactual and _students(counterfactual),
    )


def _commonest(outcomes: Sequence[Outcome]) -> Prediction:
    counts = Counter(answer_of(outcome.example) for outcome in outcomes if outcome.example.has_answer)
    chosen = max(outcomes, key=lambda outcome: counts[answer_of(outcome.example)])
    return Prediction("", chosen.reference, True, None, chosen.expected_calls)


def _shuffled(outcomes: Sequence[Outcome]) -> list[Prediction | None]:
    """Gives each row the model's answer to another row. A row that got no answer keeps that."""
    answers = [outcome.prediction for outcome in outcomes]
    order = np.random.default_rng(0).permutation([at for at, each in enumerate(answers) if each and not each.error])
    giver = dict(zip(order.tolist(), np.roll(order, 1).tolist(), strict=True))
    return [answers[giver.get(at, at)] for at in range(len(answers))]
