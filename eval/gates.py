"""A gate with its metric: what the config alone says of it, and the refusal of any that could never be judged."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from eval.metrics import Metric, Outcome, Score, Unfit
from eval.metrics.definition import NEED_TOKENS
from eval.metrics.judged import Judging
from eval.metrics.registry import METRICS, find_metric, source_file
from eval.results import CUT_OFF, NO_ANSWER
from fairness.counterfactuals import Swapper
from retort.config.schema import Config, Gate, as_plain
from retort.errors import InputError, RetortError, first_line
from retort.io.files import digest, file_digest
from retort.privacy.scrub import Scrubber
from retort.runs.stored import RENAMED_METRICS

BASE, PROMPTED = UNTUNED = "base", "prompted"
# Stored fingerprints are of the first release's keys, so a later key counts only once it is set.
LATER_KEYS: dict[str, Any] = {
    "template_args": {},
    "system_file": None,
    "scrub": True,
    "pattern": None,
    "swap_names": False,
    "labels_only": False,
}
OPTIONS = ("schema", "fields", "rules", "rubric", "context", "judges", "labels", "positive", "pattern")


@dataclass(frozen=True)
class NamedGate:
    name: str
    gate: Gate
    metric: Metric
    setting: Any  # what the metric's setup returned
    key: str = ""  # in the config

    @property
    def fingerprint(self) -> str:
        """Changes with the gate, with any file of rules, schema or rubric, and with the code in a metric's folder."""
        setting, code = self.setting, source_file(self.metric)
        neighbours = [file_digest(path) for path in sorted(code.parent.glob("*.py"))] if code else []
        if isinstance(setting, Swapper):
            origins = [setting.mode, setting.words.origins] * (setting.mode != "gender")
            setting = setting.pattern.pattern, setting.others, setting.opt_out, *origins
        described = (
            (setting.rubric, setting.question.task)
            if self.judging
            else getattr(setting, "schema", None) or getattr(setting, "config", setting)
        )
        gate = fingerprinted(as_plain(self.gate))
        if gate.pop("scrub", True) is False or (isinstance(setting, Scrubber) and setting.is_strict):
            described = described, self.gate.scrub  # only then, since stored runs' identities hold this
        return digest([gate, repr(described), neighbours])

    @property
    def judging(self) -> Judging | None:
        return self.setting if isinstance(self.setting, Judging) else None

    @property
    def higher_is_better(self) -> bool:
        gate = self.gate
        if gate.better:
            return gate.better == "higher"
        if self.metric.either_way and (gate.min is None) != (gate.max is None):
            return gate.max is None
        return self.metric.higher_is_better

    @property
    def reads_reference(self) -> bool:
        """A user's metric is taken to, since most don't declare it."""
        return self.metric.uses_reference or self.gate.metric not in METRICS

    @property
    def measures_quality(self) -> bool:
        """Says whether it scores how well the task is done, and not an answer's form, cost, safety or evenness."""
        is_right = self.reads_reference or self.judging or self.metric.needs == "pair"
        return bool(is_right) and self.gate.max_gap is None

    @property
    def punishes_cut_off(self) -> bool:
        return self.higher_is_better and math.isfinite(self.metric.bounds[0])

    @property
    def score_key(self) -> str:
        """Its name in predictions.jsonl, which gates that score alike share."""
        is_plain = (
            not self.judging and not _options(self.gate) and self.higher_is_better == self.metric.higher_is_better
        )
        return self.gate.metric if is_plain else f"{self.gate.metric}/{self.name}"

    @property
    def acceptable(self) -> tuple[float, float]:
        """The closed range that passes."""
        gate = self.gate
        if gate.max_gap is not None:
            return -math.inf, gate.max_gap
        if gate.vs is None:
            return -math.inf if gate.min is None else gate.min, math.inf if gate.max is None else gate.max
        least_gain = math.ulp(0) if gate.margin is None else -gate.margin  # a tie is not better
        return (least_gain, math.inf) if self.higher_is_better else (-math.inf, -least_gain)

    @property
    def requirement(self) -> str:
        gate, by = self.gate, " / ".join(self.gate.by)
        if gate.max_gap is not None:
            return f"a gap by {by} of at most {gate.max_gap:g}"
        limits = (("at least", gate.min), ("at most", gate.max))
        words = ", ".join(f"{words} {limit:g}" for words, limit in limits if limit is not None)
        if gate.vs:
            words = f"better than {gate.vs}" if gate.margin is None else f"within {gate.margin:g} of {gate.vs}"
        return (f"p{gate.percentile:g} " if gate.percentile else "") + words + (f" for every {by}" if by else "")

    def forced_score(self, outcome: Outcome, is_rival: bool = False) -> Score | None:
        """The score of a missing answer, or of the model's if it was cut off. A rival gets credit for what it wrote."""
        answers = [turn.prediction for turn in self.turns(outcome) if turn.prediction]
        if error := next((answer.error for answer in answers if answer.error), None):
            return Score(None, (NO_ANSWER + error,))
        if self.is_cut_off(outcome) and self.punishes_cut_off and not is_rival:
            unanswered = self.score(replace(outcome, prediction=None)).counts if self.metric.aggregate else None
            return Score(self.metric.bounds[0], (CUT_OFF,), unanswered)
        return None

    def is_cut_off(self, outcome: Outcome) -> bool:
        return any(t.prediction and not t.prediction.stopped and not t.prediction.error for t in self.turns(outcome))

    def turns(self, outcome: Outcome) -> list[Outcome]:
        """Those whose answers the metric reads."""
        return {
            "answer": [outcome],
            "turns": [*outcome.earlier_turns, outcome],
            "counterfactual": [outcome, outcome.counterfactual or outcome],
        }.get(self.metric.needs, [])

    def score(self, outcome: Outcome) -> Score:
        """Raises Unfit. Not for judged metrics."""
        try:
            given = self.metric.score(outcome, self.setting) if self.metric.setup else self.metric.score(outcome)
        except (Unfit, RetortError):
            raise
        except Exception as error:
            if not source_file(self.metric):
                raise
            raise InputError(
                f"{self.gate.metric} failed on {outcome.example.id}: {type(error).__name__}: {first_line(error)}"
            ) from error
        value, reasons = (given.value, given.reasons) if isinstance(given, Score) else (given, ())
        if value is None:
            return Score(None, reasons or ("the metric gave no score",))
        self._refuse_impossible(value, outcome)
        counts = given.counts if isinstance(given, Score) else None
        return Score(float(value), (reasons,) if isinstance(reasons, str) else tuple(reasons), counts)

    def _refuse_impossible(self, value: Any, outcome: Outcome) -> None:
        (least, most), what = self.metric.bounds, f"{self.gate.metric} gave {outcome.example.id}"
        if not isinstance(value, Real | np.bool_):
            raise InputError(f"{what} a {type(value).__name__}. A score is a number, a bool or None.")
        number = float(value)
        if math.isfinite(number) and (not least <= number <= most or (self.metric.binary and number not in (0, 1))):
            allowed = "0 or 1" if self.metric.binary else f"from {least:g} to {most:g}"
            raise InputError(
                f"{what} the score {number:g}, not {allowed}. Declare its range: @metric(bounds=(LOW, HIGH))."
            )


def named_gates(config: Config) -> list[NamedGate]:
    """Returns the gates that the config names, which may be none."""
    return [name_gate(f"eval.gates.{name}", name, gate, config) for name, gate in config.eval.gates.items() if gate]


def name_gate(key: str, name: str, gate: Gate, config: Config) -> NamedGate:
    metric = find_metric(f"{key}.metric", gate.metric)
    with about(key):
        if stray := [option for option in _options(gate) if option not in metric.options]:
            raise InputError(f"{gate.metric} takes no {stray[0]}.")
        named = NamedGate(name, gate, metric, metric.setup(gate, config) if metric.setup else None, key)
        _refuse_hopeless(named, config)
    return named


def fingerprinted(settings: dict[str, Any] | None) -> Any:
    """Returns a gate's or a model's settings as the first release would have stored them."""
    if settings is None:
        return None
    kept = {key: value for key, value in settings.items() if key not in LATER_KEYS or value != LATER_KEYS[key]}
    first_names = {new: old for old, new in RENAMED_METRICS.items()}
    return kept | ({"metric": first_names[kept["metric"]]} if kept.get("metric") in first_names else {})


@contextmanager
def about(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error


def _options(gate: Gate) -> list[str]:
    return [
        field.name for field in fields(gate) if field.name in OPTIONS and getattr(gate, field.name) != field.default
    ]


def _refuse_hopeless(named: NamedGate, config: Config) -> None:
    gate, metric, (least, most) = named.gate, named.metric, named.metric.bounds
    outside = [limit for limit in (gate.min, gate.max) if limit is not None and not least <= limit <= most]
    if outside or max(gate.margin or 0, gate.max_gap or 0) > most - least:
        hint = ", so write 0.85 for 85%" * (metric.bounds == (0, 1))
        hint += ". If it doesn't, declare its range with @metric(bounds=(LOW, HIGH))" * (gate.metric not in METRICS)
        raise InputError(f"{gate.metric} runs from {least:g} to {most:g}{hint}.")
    if gate.interval and not gate.percentile and (gate.min == most or gate.max == least or gate.max_gap == 0):
        raise InputError(
            "no sample can show that a model is always right. "
            "If these rows are the requirement itself, add interval: false."
        )
    if not named.higher_is_better and gate.min is not None and gate.max is None:
        raise InputError(f"a lower {gate.metric} is better, so give max, not min.")
    if gate.percentile and metric.binary:
        raise InputError(f"{gate.metric} is 0 or 1 on each row, so it has no useful percentile.")
    if gate.percentile and metric.aggregate:
        raise InputError(f"{gate.metric} is one figure for the whole set, so it has no percentile.")
    if gate.vs and metric.aggregate and metric.aggregate.sides:
        raise InputError(f"{gate.metric} is already a difference from the references, so give min and max, not vs.")
    if gate.vs == PROMPTED and metric.needs in NEED_TOKENS and PROMPTED not in config.eval.models:
        raise InputError(f"vs: prompted compares answers, and {gate.metric} scores none. Use vs: base.")
    if gate.vs and metric.needs == "pair":
        raise InputError(f"{gate.metric} is already measured from the base, so give min, not vs.")
    if (judging := named.judging) and not (gate.judges or config.eval.judges):
        raise InputError(f"{gate.metric} needs a judge model. Name one with eval.judges=[MODEL].")
    if judging and judging.question.pairwise and not gate.vs:
        raise InputError("preference compares two models' answers, so it takes vs, as in vs: base.")
