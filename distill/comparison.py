"""The student beside its teacher and its base: quality kept, size and speed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from eval.gates import BASE, NamedGate, name_gate
from eval.results import Results, number
from eval.rows import Rows
from retort.config import Config, Gate
from retort.teacher import TEACHER

LABEL_WORDS = 4  # answers no longer than this are right or wrong, not near or far


def comparisons(config: Config, gates: Sequence[NamedGate], test: Rows) -> list[NamedGate]:
    """By the metric that the gates hold against the test rows' answers, or else by one that suits those."""
    fitting = [g for g in gates if g.metric.uses_reference and g.higher_is_better and not (g.gate.data or g.judging)]
    if fitting:
        gate = min(fitting, key=lambda named: named.gate.vs != TEACHER).gate
    else:
        are_labels = all(
            len(row.answer["content"].split()) <= LABEL_WORDS and len(row.answer["content"]) < 60
            for row in test.examples
        )
        gate = Gate(metric="exact_match" if are_labels else "chrf", vs=BASE)
    plain = replace(gate, min=None, max=None, margin=None, by=(), max_gap=None, percentile=None, interval=True, vs=BASE)
    return [name_gate("teacher", other, replace(plain, vs=other), config) for other in (TEACHER, BASE)]


@dataclass(frozen=True)
class Comparison:
    measure: str
    student: float | None
    teacher: float | None
    base: float | None
    quality_kept: float | None
    size_ratio: float | None  # the teacher's parameters over the student's
    speed_ratio: float | None  # the student's answers a second over the teacher's

    @staticmethod
    def of(results: Results, teacher_report: dict[str, Any], student_parameters: int) -> "Comparison":
        versus, cost = results.shown[TEACHER], results.cost
        speeds = [cost[name].answers_per_second if name in cost else None for name in ("model", TEACHER)]
        return Comparison(
            measure=versus.measure,
            student=versus.model,
            teacher=versus.other,
            base=results.shown[BASE].other,
            quality_kept=_ratio(versus.model, versus.other),
            size_ratio=_ratio(teacher_report["parameters"], student_parameters),
            speed_ratio=_ratio(*speeds),
        )

    def facts(self) -> dict[str, str]:
        scores = f"student {number(self.student)}, teacher {number(self.teacher)}, base {number(self.base)}"
        return {
            self.measure: scores,
            "Quality kept": "unknown" if self.quality_kept is None else f"{self.quality_kept:.1%}",
            "Size": "unknown" if self.size_ratio is None else f"the teacher has {self.size_ratio:.1f}× the parameters",
            "Speed": "unknown"
            if self.speed_ratio is None
            else f"{self.speed_ratio:.1f}× the teacher's answers a second",
        }


def _ratio(first: float | None, second: float | None) -> float | None:
    return first / second if first is not None and second else None
