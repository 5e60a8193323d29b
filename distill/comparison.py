"""The student beside its teacher and its base: quality kept, size and speed."""

from dataclasses import dataclass
from typing import Any

from eval.gates import BASE
from eval.results import Results, number
from retort.inference.teacher import TEACHER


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
