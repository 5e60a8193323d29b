"""What an answer costs."""

import math

from eval.metrics.definition import Outcome, metric
from retort.inference.cascade import STUDENT, CascadePrediction


@metric(higher_is_better=False, either_way=True, bounds=(0, math.inf), surprise=2)
def tokens(outcome: Outcome) -> float | None:
    return outcome.prediction.tokens if outcome.prediction else None


@metric(bounds=(0, math.inf))
def tokens_per_second(outcome: Outcome) -> float | None:
    """As one caller sees it: the wait includes the prompt, and the answers being written beside this one."""
    answer = outcome.prediction
    return answer.tokens / answer.seconds if answer and answer.tokens and answer.seconds else None


@metric(binary=True)
def student_share(outcome: Outcome) -> bool:
    """Any model but a cascade answers every prompt itself."""
    return not isinstance(outcome.prediction, CascadePrediction) or outcome.prediction.answered_by == STUDENT
