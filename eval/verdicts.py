"""From each row's score to pass, fail or inconclusive."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from eval import intervals
from eval.baselines import SHUFFLED
from eval.bootstrap import SetSample
from eval.gates import UNTUNED, NamedGate
from eval.intervals import MISS, Estimate, Sample
from eval.metrics import Score
from eval.metrics.cost import tokens
from eval.results import WORST_FIRST, Figure, GateResult, Verdict, overall, rows
from retort.engine.packing import Indices

TOLERATED_SHARE = 0.05  # of rows unscored, or of answers cut off
MOST_ROWS = 10_000_000
REASONS_KEPT = 50
WEAK_GAP = 0.2


@dataclass(frozen=True)
class ModelScores:
    """One model's, on all of a gate's rows."""

    rows: Sequence[Score]
    cut_off: Sequence[bool]

    def values(self) -> NDArray[np.float64]:
        return np.array([math.nan if score.value is None else score.value for score in self.rows])


@dataclass(frozen=True)
class GateScores:
    data: str
    groups: Indices
    ours: ModelScores
    theirs: ModelScores | None = None
    slices: Sequence[str] | None = None
    objections: Sequence[str] = ()  # each one rules out a pass
    strata: Mapping[str, str] = field(default_factory=dict)  # of the slices, where gaps are taken within strata

    @property
    def sides(self) -> list[ModelScores]:
        return [self.ours, self.theirs] if self.theirs else [self.ours]

    def with_lost(self, reasons: Sequence[str], slices: Sequence[str]) -> "GateScores":
        """Adds rows that no model could be scored on."""

        def padded(row_scores: ModelScores) -> ModelScores:
            return ModelScores(
                [*row_scores.rows, *(Score(None, (why,)) for why in reasons)],
                [*row_scores.cut_off, *[False] * len(reasons)],
            )

        return replace(
            self,
            groups=np.concatenate([self.groups, np.full(len(reasons), -1)]),
            ours=padded(self.ours),
            theirs=self.theirs and padded(self.theirs),
            slices=self.slices and [*self.slices, *slices],
        )

    @property
    def scored(self) -> NDArray[np.bool_]:
        return np.isfinite(np.sum([side.values() for side in self.sides], axis=0))


def decide(named: NamedGate, gate_scores: GateScores) -> GateResult:
    scored = gate_scores.scored
    parts = slices_of(named, gate_scores, gate_scores.slices or [""] * len(scored))
    objections = [*gate_scores.objections, *_objections(named, gate_scores)]
    figure, slices, notes, needed = Figure(0), {}, [], None
    if parts:
        verdict_at = _judging(named, parts)
        slices = {name: part.figure(_part_verdict(named, part, 1, len(parts))) for name, part in parts.items()}
        if named.gate.max_gap is not None:
            slices = {name: replace(part, verdict=None) for name, part in slices.items()}
            figure = _figure(_gap(named, parts, 1), 0) if len(parts) > 1 else Figure(0)
        else:
            worst = min(slices, key=lambda name: _standing(named, slices[name]))
            figure = slices[worst]
            notes += [f"The weakest of its {len(slices)} slices is {worst}."] * bool(gate_scores.slices)
        verdict = verdict_at(1)
        if verdict == "inconclusive" and not objections:
            needed = _rows_needed(verdict_at, int(scored.sum()))
            would_fail = needed and verdict_at(needed / scored.sum()) == "fail"
            settling = needed and f"About {needed:,} test rows would settle it{', as a fail' * bool(would_fail)}."
            notes.append(settling or "It is too close to its limit to settle.")
    if (
        gate_scores.theirs
        and named.gate.vs in UNTUNED
        and (cut := sum(gate_scores.theirs.cut_off))
        and named.gate.metric != "exact_match"
    ):
        notes.append(f"The base didn't stop on {rows(cut)}, and was scored on what it had written.")
    # "Better than" starts a hair from zero, which is shown as zero.
    least, most = (round(limit, 12) if math.isfinite(limit) else None for limit in named.acceptable)
    reasons = Counter(reason for score in gate_scores.ours.rows for reason in score.reasons)
    return GateResult(
        **vars(replace(figure, n=int(scored.sum()), verdict="fail" if objections or not parts else verdict)),
        metric=named.gate.metric,
        requirement=named.requirement,
        data=gate_scores.data,
        score_key=named.score_key,
        higher_is_better=named.higher_is_better,
        least=least,
        most=most,
        vs=named.gate.vs,
        twin_groups=len(np.unique(gate_scores.groups[scored])),
        unscored=int((~scored).sum()),
        cut_off=sum(gate_scores.ours.cut_off),
        rows_needed=needed,
        notes=(*objections, *notes),
        reasons=dict(reasons.most_common(REASONS_KEPT)),
        slices=slices if gate_scores.slices else {},
    )


@dataclass(frozen=True)
class Part:
    """The scored rows of one slice."""

    sample: Sample | SetSample
    model: float
    other: float | None
    interval: bool
    stratum: str = ""

    def estimate(self, miss: float = MISS, scale: float = 1) -> Estimate:
        estimate = self.sample.estimate(miss, scale)
        return estimate if self.interval else _point(estimate.value)

    def figure(self, verdict: Verdict | None = None) -> Figure:
        figure = _figure(self.estimate(), len(self.sample))
        return replace(figure, verdict=verdict, model=self.model, other=self.other)


def slices_of(named: NamedGate, gate_scores: GateScores, names: Sequence[str]) -> dict[str, Part]:
    gate, metric, scored = named.gate, named.metric, gate_scores.scored
    ours, theirs = gate_scores.ours.values(), gate_scores.theirs.values() if gate_scores.theirs else None
    scores, bounds = ours, metric.bounds
    if theirs is not None:
        scores, bounds = ours - theirs, (bounds[0] - bounds[1], bounds[1] - bounds[0])
    elif gate.percentile and metric is tokens:  # a cut-off answer would have gone on for who knows how long
        scores = np.where(gate_scores.ours.cut_off, math.inf, ours)
    parts, labels = {}, np.array(names, dtype=object)
    for name in sorted(set(labels[scored])):
        chosen = scored & (labels == name)
        stratum = gate_scores.strata.get(name, "")
        if metric.aggregate:
            counts = [[score.counts or {} for score in compress(side.rows, chosen)] for side in gate_scores.sides]
            whole = SetSample(counts, gate_scores.groups[chosen], metric.aggregate, bounds)
            parts[name] = Part(whole, whole.scores[0], next(iter(whole.scores[1:]), None), gate.interval, stratum)
            continue
        surprise = 0 if theirs is not None else metric.surprise
        sample = Sample(
            scores[chosen],
            gate_scores.groups[chosen],
            bounds,
            metric.binary,
            theirs is not None,
            gate.percentile,
            surprise,
        )
        other = None if theirs is None else float(theirs[chosen].mean())
        parts[name] = Part(sample, float(ours[chosen].mean()), other, gate.interval, stratum)
    return parts


def weak_slices(parts: Mapping[str, Part], higher_is_better: bool) -> dict[str, Figure]:
    """Returns the slices that are far worse than the other rows, and too much so for the worst of so many by chance."""
    sign, found = 1 if higher_is_better else -1, {}
    count = sum(len(part.sample) for part in parts.values())
    total = sum(len(part.sample) * part.model for part in parts.values())
    for name, part in parts.items() if len(parts) > 1 else ():
        rest = (total - len(part.sample) * part.model) / (count - len(part.sample))
        estimate = part.sample.estimate(min(MISS, 2 * MISS / len(parts)), 1)
        at_best = estimate.high if higher_is_better else estimate.low
        if sign * (rest - part.model) >= WEAK_GAP * max(1, abs(rest)) and sign * (rest - at_best) > 0:
            found[name] = replace(part.figure(), other=rest)
    return dict(sorted(found.items(), key=lambda item: sign * (item[1].model or 0)))


def _objections(named: NamedGate, gate_scores: GateScores) -> Iterator[str]:
    gate, row_scores = named.gate, [score for side in gate_scores.sides for score in side.rows]
    if broken := sum(score.value is not None and not math.isfinite(score.value) for score in row_scores):
        yield f"The score is not a finite number on {rows(broken)}."
    elif not row_scores:
        yield "It has no rows."
    elif too_many := _too_many(~gate_scores.scored, named, gate_scores):
        causes = Counter(reason for score in row_scores if score.value is None for reason in score.reasons)
        cause = f" ({causes.most_common(1)[0][0]})" if causes else ""
        yield f"{too_many} went unscored{cause}, which rules out a pass."

    if gate.positive and not any(score.value for score in gate_scores.ours.rows):
        yield f"No answer was {gate.positive[0]}, so an even share of them shows nothing."

    # Where a cut-off answer already counts against the model, there is nothing more to hold against it.
    demands_more = gate.min is not None or (gate.vs and gate.margin is None)
    sides = {} if named.punishes_cut_off and demands_more else {"the model": gate_scores.ours}
    if (
        gate_scores.theirs and gate.vs not in (*UNTUNED, SHUFFLED) and gate.metric != "stops"
    ):  # beating cut-off answers proves nothing
        sides[str(gate.vs)] = gate_scores.theirs
    for who, side in sides.items():
        if too_many := _too_many(np.array(side.cut_off, dtype=bool), named, gate_scores):
            yield f"On {too_many}, {who} didn't stop. For more room, raise eval.max_new_tokens."


def _too_many(flagged: NDArray[np.bool_], named: NamedGate, gate_scores: GateScores) -> str | None:
    """Words for the flagged rows, if they are over the tolerated share of all rows or of a slice."""
    tolerated = TOLERATED_SHARE if named.gate.interval else 0
    if flagged.sum() > tolerated * len(flagged):
        return f"{flagged.sum():,} of {rows(len(flagged))}"
    sizes = Counter(gate_scores.slices or ())
    for name, count in Counter(filter(None, compress(gate_scores.slices or (), flagged))).items():
        if count == sizes[name] or count > max(1, tolerated * sizes[name]):
            return f"{count:,} of {rows(sizes[name])} in the slice {name}"
    return None


def _judging(named: NamedGate, parts: dict[str, Part]) -> Callable[[float], Verdict]:
    """The verdict, were there this many times the rows."""
    if named.gate.max_gap is None:
        return lambda scale: overall(_part_verdict(named, part, scale, len(parts)) for part in parts.values())
    return lambda scale: _verdict(_gap(named, parts, scale), named) if len(parts) > 1 else "fail"


def _part_verdict(named: NamedGate, part: Part, scale: float, among: int) -> Verdict:
    """Among many slices, one would fail by chance, so failing takes a wider interval."""
    verdict = _verdict(part.estimate(MISS, scale), named)
    return _verdict(part.estimate(MISS / among, scale), named) if verdict == "fail" and among > 1 else verdict


def _gap(named: NamedGate, parts: dict[str, Part], scale: float) -> Estimate:
    estimate = intervals.gap([part.sample for part in parts.values()], scale, [part.stratum for part in parts.values()])
    return estimate if named.gate.interval else _point(estimate.value)


def _point(value: float) -> Estimate:
    value = round(value, 12)  # 0.55 - 0.5 is no more than 0.05
    return Estimate(value, value, value)


def _verdict(estimate: Estimate, named: NamedGate) -> Verdict:
    least, most = named.acceptable
    if least <= estimate.low and estimate.high <= most:
        return "pass"
    return "fail" if estimate.high < least or estimate.low > most else "inconclusive"


def _figure(estimate: Estimate, n: int) -> Figure:
    value, low, high = (end if math.isfinite(end) else None for end in (estimate.value, estimate.low, estimate.high))
    return Figure(n, None, value, low, high)


def _standing(named: NamedGate, figure: Figure) -> tuple[int, float]:
    least, most = named.acceptable
    slack = -math.inf if figure.value is None else min(figure.value - least, most - figure.value)
    return WORST_FIRST.index(figure.verdict or "pass"), slack


def _rows_needed(verdict_at: Callable[[float], Verdict], n: int) -> int | None:
    """If further rows score as these did. Rounded up to two digits."""
    too_few, enough = 1.0, 2.0
    while verdict_at(enough) == "inconclusive":
        too_few, enough = enough, 2 * enough
        if enough * n > MOST_ROWS:
            return None
    for _ in range(7):
        middle = (too_few + enough) / 2
        too_few, enough = (middle, enough) if verdict_at(middle) == "inconclusive" else (too_few, middle)
    unit = 10 ** max(0, len(str(math.ceil(enough * n))) - 2)
    return int(math.ceil(enough * n / unit) * unit)
