"""The student beside its teacher and its base: quality kept, size and speed."""

from dataclasses import dataclass
from typing import Any

from eval.gates import BASE
from eval.results import Results, number
from eval.shown import LABELS_ALONE
from retort.inference.cascade import STUDENT
from retort.inference.teacher import TEACHER


@dataclass(frozen=True)
class Comparison:
    """With a cascade, the quality kept and the speed are the cascade's."""

    measure: str
    student: float | None
    teacher: float | None
    base: float | None
    quality_kept: float | None
    size_ratio: float | None  # the teacher's parameters over the student's
    speed_ratio: float | None  # the student's answers a second over the teacher's
    cascade: float | None = None
    labels_alone: float | None = None  # the score of the student that was tuned with no teacher
    gain: str | None = None  # over that one, with its paired interval

    @staticmethod
    def of(results: Results, teacher_report: dict[str, Any], student_parameters: int) -> "Comparison":
        versus, cost = results.shown[TEACHER], results.cost
        student, alone = results.shown.get(STUDENT), results.shown.get(LABELS_ALONE)
        speeds = [cost[name].answers_per_second if name in cost else None for name in ("model", TEACHER)]
        return Comparison(
            measure=versus.measure,
            student=student.other if student else versus.model,
            teacher=versus.other,
            base=results.shown[BASE].other,
            quality_kept=_ratio(versus.model, versus.other),
            size_ratio=_ratio(teacher_report["parameters"], student_parameters),
            speed_ratio=_ratio(*speeds),
            cascade=student.model if student else None,
            labels_alone=alone.other if alone else None,
            gain=f"{alone.value_text} ({alone.interval_text})" if alone else None,
        )

    def facts(self) -> dict[str, str]:
        scores = f"student {number(self.student)}, teacher {number(self.teacher)}, base {number(self.base)}"
        size, speed = self.size_ratio, self.speed_ratio
        gain = f"{self.gain} over the student tuned on the labels alone, which scores {number(self.labels_alone)}"
        return {
            self.measure: scores if self.cascade is None else f"cascade {number(self.cascade)}, {scores}",
            **({"The teacher added": gain} if self.gain else {}),
            "Quality kept": "unknown" if self.quality_kept is None else f"{self.quality_kept:.1%}",
            "Size": "unknown" if size is None else f"the teacher has {size:.1f}× the parameters",
            "Speed": "unknown"
            if speed is None
            else f"{speed:.{1 if speed >= 0.1 else 3}f}× the teacher's answers a second",
        }


def _ratio(first: float | None, second: float | None) -> float | None:
    return first / second if first is not None and second else None
