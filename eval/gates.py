"""Gates: from per-example scores to pass, fail or inconclusive."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from eval import intervals
from eval.intervals import Estimate
from eval.metrics import METRICS, Outcome
from retort.config import EvalConfig, Gate
from retort.errors import InputError, suggest

Verdict = Literal["pass", "fail", "inconclusive"]
SANITY_CHECK = {"improved": Gate(metric="loss", vs="base")}


@dataclass(frozen=True)
class GateResult:
    """With `vs`, value, low and high are of the paired difference, model minus base."""

    verdict: Verdict
    metric: str
    requirement: str
    n: int
    value: float | None = None
    low: float | None = None
    high: float | None = None
    model: float | None = None
    base: float | None = None


def named_gates(config: EvalConfig) -> dict[str, Gate]:
    """The gates that the config names, refusing any that could never be judged."""
    gates = {name: gate for name, gate in config.gates.items() if gate is not None}
    for name, gate in gates.items():
        if gate.metric not in METRICS:
            raise InputError(f"eval.gates.{name}.metric: {gate.metric} is unknown. {suggest(gate.metric, METRICS)}")
        metric = METRICS[gate.metric]
        limits = [limit for limit in (gate.min, gate.max, gate.margin) if limit is not None]
        if metric.binary and not all(0 <= limit <= 1 for limit in limits):
            raise InputError(f"eval.gates.{name}: {gate.metric} is a share from 0 to 1, so write 0.85 for 85%.")
        if metric.binary and gate.interval and (gate.min == 1 or gate.max == 0):
            raise InputError(
                f"eval.gates.{name}: no sample can show that a model is always right. "
                "If these rows are the requirement itself, add interval: false."
            )
        if not metric.higher_is_better and gate.min is not None and gate.max is None:
            raise InputError(f"eval.gates.{name}: a lower {gate.metric} is better, so give max, not min.")
    return gates


def judge(gate: Gate, outcomes: Sequence[Outcome], base_outcomes: Sequence[Outcome]) -> GateResult:
    metric = METRICS[gate.metric]
    scores = _finite(map(metric.score, outcomes))
    base_scores = _finite(map(metric.score, base_outcomes)) if gate.vs else scores
    if not scores or len(scores) < len(outcomes) or len(base_scores) < len(outcomes):
        return GateResult("fail", gate.metric, "a finite score on every row", min(len(scores), len(base_scores)))
    if gate.vs:
        estimate = (intervals.share_difference if metric.binary else intervals.mean_difference)(scores, base_scores)
    else:
        estimate = (intervals.share if metric.binary else intervals.mean)(scores)
    if not gate.interval:
        estimate = Estimate(estimate.value, estimate.value, estimate.value)
    return GateResult(
        verdict=_verdict(estimate, *_acceptable(gate)),
        metric=gate.metric,
        requirement=_requirement(gate),
        n=len(scores),
        value=estimate.value,
        low=estimate.low if math.isfinite(estimate.low) else None,
        high=estimate.high if math.isfinite(estimate.high) else None,
        model=sum(scores) / len(scores),
        base=sum(base_scores) / len(scores) if gate.vs else None,
    )


def overall(results: Iterable[GateResult]) -> Verdict:
    verdicts = {result.verdict for result in results}
    return "pass" if verdicts == {"pass"} else "fail" if "fail" in verdicts else "inconclusive"


def _finite(scores: Iterable[float | None]) -> list[float]:
    return [score for score in scores if score is not None and math.isfinite(score)]


def _acceptable(gate: Gate) -> tuple[float, float]:
    """The closed range that passes."""
    if gate.vs is None:
        return -math.inf if gate.min is None else gate.min, math.inf if gate.max is None else gate.max
    least_gain = math.ulp(0) if gate.margin is None else -gate.margin  # a tie is not better
    return (least_gain, math.inf) if METRICS[gate.metric].higher_is_better else (-math.inf, -least_gain)


def _verdict(estimate: Estimate, least: float, most: float) -> Verdict:
    if least <= estimate.low and estimate.high <= most:
        return "pass"
    return "fail" if estimate.high < least or estimate.low > most else "inconclusive"


def _requirement(gate: Gate) -> str:
    if gate.vs:
        return f"better than {gate.vs}" if gate.margin is None else f"within {gate.margin:g} of {gate.vs}"
    limits = (("at least", gate.min), ("at most", gate.max))
    return ", ".join(f"{words} {limit:g}" for words, limit in limits if limit is not None)
