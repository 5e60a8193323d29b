"""cascade.json: the threshold, and what the calibration rows showed. It holds no row's text."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydantic

from retort.io.files import read_json

DRIFT_LEVEL = 1.63  # of the Kolmogorov-Smirnov statistic, which chance exceeds once in a hundred
LEAST_DRIFT = 0.05  # with many rows, any difference at all would be significant


@dataclass(frozen=True)
class Point:
    """What one threshold does on the calibration rows."""

    threshold: float | None
    teacher_share: float
    quality: float
    loss: float  # the share of all rows that the student keeps and gets wrong
    seconds: float  # for 1,000 prompts
    cost: float | None  # of the teacher's answers to those, if it has prices


@dataclass(frozen=True)
class Bin:
    """The rows whose confidence lies in one tenth of the range."""

    confidence: float
    accuracy: float
    rows: int


@dataclass(frozen=True, kw_only=True)
class Calibration:
    format_version: int = 1
    threshold: float | None
    margin: float
    max_new_tokens: int
    teacher: str | None
    fallback: str | None
    metric: str
    min_score: float
    against_teacher: bool  # some rows had no true answer, so quality there is agreement
    rows: int
    chosen: Point
    both_wrong: float  # the share that the student keeps and gets wrong where the teacher does too, which is no loss
    loss_with_repeats: float  # with each row counted as often as it or a related one was given
    curve: list[Point]
    reliability: list[Bin]
    confidence_quantiles: list[float]
    teacher_digest: str
    fingerprint: str  # of both models, the rows and the settings

    @staticmethod
    def stored(path: Path) -> "Calibration | None":
        with suppress(OSError, ValueError):
            return pydantic.TypeAdapter(Calibration).validate_python(read_json(path))
        return None

    @property
    def calibration_error(self) -> float:
        """The mean distance between confidence and accuracy."""
        total = sum(each.rows for each in self.reliability)
        return sum(each.rows * abs(each.accuracy - each.confidence) for each in self.reliability) / max(total, 1)

    @property
    def summary(self) -> list[str]:
        if self.threshold is None:
            found = f"On {self.rows:,} calibration rows, no threshold was safe enough to let the student answer."
            return [f"{found} It answers nothing, so the verdict says nothing of the student."]
        lines = [
            f"The student answers where its confidence is at least {self.threshold:.6g}, as on "
            f"{1 - self.chosen.teacher_share:.1%} of {self.rows:,} calibration rows. With 95% confidence, it keeps and "
            f"gets wrong at most {self.margin * 100:g}% of distinct prompts like those."
        ]
        if self.both_wrong:
            lines.append(f"That leaves out the {self.both_wrong:.1%} that it keeps and the teacher gets wrong too.")
        if self.loss_with_repeats > self.margin:
            lines.append(
                f"Some of its mistakes are on prompts that recur. With every repeat counted, it keeps and gets wrong "
                f"{self.loss_with_repeats:.1%} of the calibration rows, which is over the margin. Train on those."
            )
        return lines

    def drift(self, confidences: Iterable[float | None]) -> str | None:
        """Returns a warning if these confidences are spread unlike the calibration rows'. It keeps only counts."""
        quantiles = np.array(self.confidence_quantiles)
        edges, kept = np.unique(quantiles), 0
        counts = np.zeros(len(edges) + 1)
        for confidence in confidences:
            counts[np.searchsorted(edges, _rounded(confidence))] += 1
            kept += confidence is not None and self.threshold is not None and confidence >= self.threshold
        if not (total := counts.sum()):
            return None
        expected = np.searchsorted(quantiles, edges, side="right") / len(quantiles)
        distance = np.abs(counts.cumsum()[:-1] / total - expected).max()
        if distance <= max(LEAST_DRIFT, DRIFT_LEVEL * np.sqrt(1 / total + 1 / self.rows)):
            return None
        return (
            f"The student's confidences have drifted from the calibration rows': it was sure enough of "
            f"{kept / total:.0%} of these rows, and of {1 - self.chosen.teacher_share:.0%} of those. The guarantee "
            "doesn't hold for such prompts. To ask the teacher anew, run the training command with "
            "cascade.recalibrate=A_SAMPLE_OF_THEM."
        )


def quantiles_of(confidences: Iterable[float | None], count: int = 200) -> list[float]:
    levels = (np.arange(count) + 0.5) / count
    return list(np.quantile(list(map(_rounded, confidences)), levels, method="inverted_cdf").tolist())


def _rounded(confidence: float | None) -> float:
    """Another batch gives slightly other digits, which must not count as drift where all are near 1."""
    return float(f"{confidence or 0:.4g}")
