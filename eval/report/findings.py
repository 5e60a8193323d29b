"""What a report says beyond the gates: where the model fails, and what to do next."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from eval.learning_curve import LearningCurve
from eval.mistakes import Mistakes
from eval.results import Results, number, rows

WEAK_SHOWN = 5


@dataclass(frozen=True)
class NextStep:
    action: str
    evidence: str
    command: str


@dataclass(frozen=True)
class Findings:
    """Only the mistakes are scrubbed."""

    steps: Sequence[NextStep] = ()
    mistakes: Mistakes | None = None
    suspects: Sequence[dict[str, Any]] = ()  # the rows of suspects.jsonl
    trend: str = ""  # of the validation curve
    curve: LearningCurve | None = None
    labels: Collection[str] = ()


def weak_slices(results: Results) -> str:
    """Returns a sentence on the slices that are clearly worse than the rest, if there are any."""
    if not (breakdown := results.breakdown) or not breakdown.weak:
        return ""
    weak = list(breakdown.weak.items())
    shown = ", ".join(f"{name} {number(figure.model)} ({rows(figure.n)})" for name, figure in weak[:WEAK_SHOWN])
    more = f", and {len(weak) - WEAK_SHOWN} more" * (len(weak) > WEAK_SHOWN)
    return f"Clearly worse in {breakdown.metric} than the other rows' {number(weak[0][1].other)}: {shown}{more}."
