"""Judging planned gates: the models answer, then the judges, then each gate gets its verdict."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from eval.baselines import Baseline
from eval.gates import BASE, fingerprinted
from eval.metrics import Outcome
from eval.metrics.definition import Need
from eval.plan import PlannedGate
from eval.predict import ANSWERED, Measurement, measure, token_limit
from eval.records import ScoredGate, store, with_stand_ins
from eval.results import NO_REFERENCE, Breakdown, GateResult, Results, overall
from eval.rows import ANSWER, EMPTY, TEST, TRAINED, Rows
from eval.score import Task, TaskScores, score_tasks
from eval.verdicts import GateScores, ModelScores, decide, slices_of, weak_slices
from retort.config.schema import Config, as_plain
from retort.errors import InputError
from retort.example import Example
from retort.inference.cached_model import CachedModel
from retort.inference.models import LocalModel, Model
from retort.inference.teacher import TEACHER
from retort.io.files import digest, read_users_text
from retort.privacy.scrub import Scrubber

WHOLE_ANSWER = ("exact_match", "demographic_parity", "equalized_odds")  # a longer answer than any reference is wrong
FINGERPRINT_VERSION = "0.1.0"  # it stays through releases, so that a stored verdict stands
BREAKDOWN_SLICES = 100
BREAKDOWN_LABEL_CHARACTERS = 60


class Evaluation:
    """It can judge a model and then its exports. The models that they are compared with answer once."""

    def __init__(
        self,
        config: Config,
        gates: Sequence[PlannedGate],
        shown: Sequence[PlannedGate] = (),
        is_sanity_check: bool = False,
    ) -> None:
        """`shown` are measured as gates are, but decide nothing."""
        self.is_sanity_check = is_sanity_check
        self.config, self.gates, self.shown, self.all = config, gates, shown, [*gates, *shown]
        self.others = {gate.other.name: gate.other for gate in self.all if gate.other}
        self.judges = {judge.name: judge for gate in self.all for judge in gate.judges}
        self._measured: dict[str, Measurement] = {}

    def check_models(self) -> None:
        """Fail now on a server that is down, or a key that is wrong, and not after hours of training."""
        for model in [*self.others.values(), *self.judges.values()]:
            model.check()

    def rows(self) -> list[Example]:
        """Returns every row that a gate reads, apart from the training rows that memorization is probed on."""
        sources = dict.fromkeys(gate.rows.source or gate.rows for gate in self.all if gate.rows.name != TRAINED)
        return [example for rows in sources for example in rows.examples]

    def fingerprint(self, model: Model) -> str:
        gates = [
            [gate.named.name, gate.named.fingerprint, gate.rows.fingerprint, repr(gate.labelled)] for gate in self.all
        ]
        models = [each.identity() for each in (model, *self.others.values(), *self.judges.values())]
        settings = fingerprinted(as_plain(self.config.eval))
        settings |= {
            key: {name: fingerprinted(each) for name, each in settings[key].items()} for key in ("gates", "models")
        }
        for key in ("trust_run", "examples", "learning_curve"):  # the second counts in the prompted model's identity
            del settings[key]
        files = [source.system_file for source in self.config.eval.models.values() if source.system_file]
        systems = [read_users_text("eval.models", file) for file in files]
        return digest([FINGERPRINT_VERSION, settings, gates, models, *systems])

    def run(self, model: Model, folder: Path, label: str = "gates", fingerprint: str = "") -> Results:
        """Writes gates.json, junit.xml and predictions.jsonl into `folder`."""
        ours = self._measure(label, model, self.all, is_ours=True)
        for name, other in self.others.items():
            if name not in self._measured and not isinstance(other, Baseline):
                asking = [gate for gate in self.all if gate.other is other]
                self._measured[name] = self._measure(name if len(name) < 9 else "vs", other, asking, is_ours=False)
        tasks = [
            Task(
                gate.named, self._outcomes(gate, ours), gate.judges, gate.labelled, is_only_shown=at >= len(self.gates)
            )
            for at, gate in enumerate(self.all)
        ]
        scored_gates = list(map(_scored_gate, self.all, tasks, score_tasks(tasks, self.config)))
        gates, shown = _decided(scored_gates[: len(self.gates)]), _decided(scored_gates[len(self.gates) :])
        results = Results(
            verdict=overall(result.verdict for result in gates.values()),
            model=model.name,
            gates=gates,
            sanity_check_only=self.is_sanity_check,
            default_gates=not self.is_sanity_check and not any(self.config.eval.gates.values()),
            fingerprint=fingerprint,
            cost={name: each.cost for name, each in ({"model": ours} | self._measured).items() if each.cost},
            breakdown=self._breakdown(scored_gates),
            shown=shown,
            date=datetime.now(UTC).date().isoformat(),
        )
        scrubber = Scrubber(self.config.data.privacy, self.config.device)
        results = with_stand_ins(results, scored_gates, scrubber)
        store(results, scored_gates, folder, scrubber)
        return results

    def _measure(self, label: str, model: Model, gates: Sequence[PlannedGate], is_ours: bool) -> Measurement:
        asks: dict[Rows, set[Need]] = {}
        for gate in gates:
            asks.setdefault(gate.rows if is_ours else gate.others_rows, set()).add(gate.named.metric.needs)
        # A model that Retort didn't tune may reason first, and cutting it off would make it look worse than it is.
        is_tuned = bool(model.run) or (isinstance(model, LocalModel) and bool(model.tuned))
        asked = model.model if isinstance(model, CachedModel) else model
        limit = self._token_limit(model, gates, familiar=asked.name == BASE or (is_ours and is_tuned))
        return measure(label, model, asks, limit, self.config)

    def _token_limit(self, model: Model, gates: Sequence[PlannedGate], familiar: bool) -> int:
        config, answering = self.config, [gate for gate in gates if gate.named.metric.needs in ANSWERED]
        if config.eval.max_new_tokens:
            return config.eval.max_new_tokens
        if config.teacher.is_set and config.teacher.reasoning == "keep":  # no reference shows how long it thinks
            return config.teacher.max_new_tokens
        examples = [
            example for rows in {gate.rows.source or gate.rows for gate in answering} for example in rows.examples
        ]
        tight = familiar and all(g.named.gate.metric in WHOLE_ANSWER and g.rows.name == TEST for g in answering)
        return token_limit(model.encoder, examples, tight=tight, tuned=familiar)

    def _outcomes(self, gate: PlannedGate, ours: Measurement) -> list[list[Outcome]]:
        sides = [ours.outcomes[gate.rows]]
        if isinstance(gate.other, Baseline):
            sides.append(gate.other.outcomes(sides[0]))
        elif gate.other:
            sides.append(self._measured[gate.other.name].outcomes[gate.others_rows])
        if gate.named.metric.needs == "pair":
            return [[replace(ours, bases_pair=theirs.pair) for ours, theirs in zip(*sides, strict=True)]]
        if gate.rows.answered_by_teacher and gate.named.gate.vs == TEACHER and gate.named.reads_reference:
            sides[1] = list(map(_as_its_reference, sides[1]))
        return sides

    def _breakdown(self, scored_gates: Iterable[ScoredGate]) -> Breakdown | None:
        """By the stratified column, or by the answer where answers are labels."""
        plain = [
            m for m in scored_gates if m.gate.rows.name == TEST and not (m.gate.slices or m.gate.named.gate.percentile)
        ]
        plain = [m for m in plain if not m.gate.named.metric.aggregate]
        if not plain or (self.config.objective in ("dpo", "text") and not self.config.data.stratify):
            return None
        first, column = (
            min(
                plain,
                key=lambda m: (
                    m.gate.named.gate.metric == "stops",
                    not m.gate.named.measures_quality,
                    _has_rival(m.gate),
                ),
            ),
            self.config.data.stratify or ANSWER,
        )
        try:
            names = first.gate.rows.slices([column])
        except InputError:
            return None
        are_few = 1 < len(set(names)) <= min(BREAKDOWN_SLICES, len(names) / 3)
        if not are_few or max(map(len, names)) > BREAKDOWN_LABEL_CHARACTERS:
            return None
        named, own = first.gate.named, slices_of(first.gate.named, replace(first.gate_scores, theirs=None), names)
        parts = slices_of(named, first.gate_scores, names) if _has_rival(first.gate) else own
        figures = {name: part.figure() for name, part in parts.items()}
        is_bounded = math.isfinite(named.metric.bounds[1])  # a loss or a length differs with a label's tokens
        weak = weak_slices(own, named.higher_is_better) if is_bounded else {}
        return Breakdown(named.gate.metric, column, figures, weak)


def _has_rival(gate: PlannedGate) -> bool:
    return bool(gate.other) and not isinstance(gate.other, Baseline)


def _as_its_reference(outcome: Outcome) -> Outcome:
    """The reference is the teacher's own answer, scrubbed. It must not lose points for the stand-ins."""
    if not (answer := outcome.prediction):
        return outcome
    return replace(outcome, prediction=replace(answer, text=outcome.reference, tool_calls=outcome.expected_calls))


def _scored_gate(gate: PlannedGate, task: Task, task_scores: TaskScores) -> ScoredGate:
    cut_off = [list(map(gate.named.is_cut_off, side)) for side in task.sides]
    ours, *theirs = map(ModelScores, task_scores.sides, cut_off)
    gate_scores = GateScores(
        gate.rows.name,
        gate.rows.groups,
        ours,
        next(iter(theirs), None),
        gate.slices,
        task_scores.objections,
        gate.strata,
    )
    return ScoredGate(gate, task.sides, gate_scores, task_scores.agreement)


def _with_lost_rows(scored_gates: ScoredGate) -> GateScores:
    """A test prompt that the teacher couldn't answer counts as unscored, in its slice too if it has one."""
    rows, by = scored_gates.gate.rows, scored_gates.gate.named.gate.by
    if not rows.lost:
        return scored_gates.gate_scores
    examples, reasons = zip(*rows.lost, strict=True)
    slices = [""] * len(examples)
    with suppress(InputError):
        named = replace(rows, examples=[*rows.examples, *examples]).slices(by)[len(rows) :] if by else slices
        slices = ["" if EMPTY in name.split(" / ") else name for name in named]
    return scored_gates.gate_scores.with_lost([NO_REFERENCE + why for why in reasons], slices)


def _decided(scored_gates: Iterable[ScoredGate]) -> dict[str, GateResult]:
    return {
        each.gate.named.name: replace(
            decide(each.gate.named, _with_lost_rows(each)),
            agreement=each.agreement,
            against_teacher=each.gate.rows.answered_by_teacher and each.gate.named.metric.uses_reference,
        )
        for each in scored_gates
    }
