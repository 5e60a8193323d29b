"""The shape of gates.json, and the wording that the terminal, JUnit, the report and the model card share."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import pydantic

from retort.io.files import is_complete, read_json
from retort.runs.stored import RENAMED_METRICS, StoredRun

Verdict = Literal["pass", "fail", "inconclusive"]
WORST_FIRST = ("fail", "inconclusive", "pass")
# How any metric's reasons may begin.
CUT_OFF, NO_ANSWER, UNFIT = "cut off at the token limit", "no answer: ", "the row "
NO_REFERENCE = "the teacher gave no reference: "
DEFAULT_NOTE = "No gates were named, so these were chosen from the data. Set eval.gates to what the model must do."
SANITY_NOTE = "No gates were named, so this is only a sanity check. Set eval.gates to what the model must do."


@dataclass(frozen=True)
class Figure:
    """With `vs`, value, low and high are of the paired difference: `model` less `other`."""

    n: int
    verdict: Verdict | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    model: float | None = None
    other: float | None = None

    @property
    def value_text(self) -> str:
        return number(self.value, signed=self.other is not None)

    @property
    def change_text(self) -> str:
        return "" if self.other is None else f"{number(self.other)} → {number(self.model)}"

    @property
    def interval_text(self) -> str:
        if self.low == self.high:
            return "too few rows" if self.low is None and self.value is not None else "none"
        low, high = (number(end, signed=self.other is not None) for end in (self.low, self.high))
        return f"over {low}" if self.high is None else f"under {high}" if self.low is None else f"{low} to {high}"


@dataclass(frozen=True)
class Agreement:
    """Of the judges' majority with the user's labels."""

    n: int
    share: float
    kappa: float | None


@dataclass(frozen=True, kw_only=True)
class GateResult(Figure):
    """With `by`, the figure is the gap, or else that of the slice that came off worst."""

    verdict: Verdict
    metric: str
    requirement: str
    data: str
    score_key: str
    higher_is_better: bool
    least: float | None  # the range that passes
    most: float | None
    vs: str | None = None
    twin_groups: int = 0
    unscored: int = 0
    cut_off: int = 0
    rows_needed: int | None = None
    notes: tuple[str, ...] = ()
    reasons: dict[str, int] = field(default_factory=dict)  # how many rows gave each
    slices: dict[str, Figure] = field(default_factory=dict)
    agreement: Agreement | None = None
    against_teacher: bool = False  # the references are its answers, not true ones

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", RENAMED_METRICS.get(self.metric, self.metric))

    @property
    def measure(self) -> str:
        return f"agreement with the teacher ({self.metric})" if self.against_teacher else self.metric

    def remarks(self, most_reasons: int = 3) -> list[str]:
        """What a person should know beyond the figure."""
        remarks = list(self.notes)
        if self.fails_within_limit and remarks:
            remarks[0] = f"It fails although its value is within the limit. {remarks[0]}"
        if self.agreement:
            kappa = "" if self.agreement.kappa is None else f" (kappa {self.agreement.kappa:.2f})"
            remarks.append(
                f"The judges agree with {self.agreement.share:.0%} of your {self.agreement.n} labels{kappa}."
            )
        shown = list(self.reasons.items())[:most_reasons] if self.verdict != "pass" else []
        return remarks + [self._described(reason, count) for reason, count in shown]

    @property
    def fails_within_limit(self) -> bool:
        """Says whether the gate failed for something other than its value, which its first note then gives."""
        return self.verdict == "fail" and self.is_within_limit

    @property
    def is_within_limit(self) -> bool:
        least, most = (-math.inf if self.least is None else self.least), (math.inf if self.most is None else self.most)
        is_tie = self.requirement.startswith("better than") and self.value == 0
        return self.value is not None and least <= self.value <= most and not is_tie

    def _described(self, reason: str, count: int) -> str:
        if self.metric == "rules" and not reason.startswith((CUT_OFF, NO_ANSWER, UNFIT, NO_REFERENCE)):
            return f"{count:,} answer{'s break' if count > 1 else ' breaks'} the rule: {reason}"
        return f"{rows(count)}: {reason}"


@dataclass(frozen=True)
class Cost:
    answers: int
    cut_off: int
    p50: float | None  # tokens an answer; a function has none
    p95: float | None
    p99: float | None
    tokens_per_second: float | None  # over all answers together; a batch file doesn't tell
    answers_per_second: float | None = None


@dataclass(frozen=True)
class Breakdown:
    """One gate's score for each label or stratum. It is shown, and not judged."""

    metric: str
    by: str
    slices: dict[str, Figure]
    weak: dict[str, Figure] = field(
        default_factory=dict
    )  # clearly worse than the rest, worst first; `other` is the rest


@dataclass(frozen=True)
class Results:
    verdict: Verdict
    model: str
    gates: dict[str, GateResult]
    sanity_check_only: bool  # the first release's verdict on a run with no gates
    fingerprint: str  # of the gates, the models and the rows
    cost: dict[str, Cost]
    breakdown: Breakdown | None
    shown: dict[str, GateResult] = field(default_factory=dict)  # measured for the report, and not judged
    default_gates: bool = False
    date: str | None = None  # of the verdict, in UTC

    @property
    def worst_first(self) -> dict[str, GateResult]:
        return dict(sorted(self.gates.items(), key=lambda item: WORST_FIRST.index(item[1].verdict)))

    @property
    def note(self) -> str:
        return SANITY_NOTE if self.sanity_check_only else DEFAULT_NOTE if self.default_gates else ""

    @property
    def is_complete(self) -> bool:
        """False where a gate went unpassed for want of answers, which a second try might get."""
        return not any(gate.unscored and gate.verdict != "pass" for gate in self.gates.values())

    @staticmethod
    def stored(folder: Path) -> "Results | None":
        with suppress(OSError, ValueError):
            return Results.read(folder)
        return None

    @staticmethod
    def read(folder: Path) -> "Results":
        return pydantic.TypeAdapter(Results).validate_python(read_json(folder / "gates.json"))


def results_of(folder: Path) -> Results | None:
    """Returns a run's gate results, or None if it has none yet. Damage to them is an error."""
    run = StoredRun(folder)
    return Results.read(run.checked(run.eval)) if is_complete(run.eval) else None


def verdict_of(folder: Path) -> Verdict | None:
    """Returns a run's verdict. An export that was gated again counts too."""
    if not (results := results_of(folder)):
        return None
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (state := read_json(StoredRun(folder).status)["state"]) in get_args(Verdict):
            return overall([results.verdict, state])
    return results.verdict


def overall(verdicts: Iterable[Verdict | None]) -> Verdict:
    found = set(verdicts)
    return "pass" if found == {"pass"} else "fail" if "fail" in found else "inconclusive"


def number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "none"
    digits = 3 if abs(value) < 10 else 1 if abs(value) < 1000 and value != round(value) else 0
    return f"{value:{'+' * signed},.{digits}f}"


def rows(count: int) -> str:
    return f"{count:,} row" + "s" * (count != 1)
