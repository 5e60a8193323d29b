"""Judging planned gates: the models answer, then the judges, then each gate gets its verdict."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from eval import judges
from eval.gates import BASE, Mark, about_gate, is_sanity_check
from eval.judges import Case, Panel
from eval.measure import Measurement, measure, token_limit
from eval.metrics import Outcome, Unfit
from eval.metrics.definition import Need
from eval.metrics.registry import source_file
from eval.plan import PlannedGate
from eval.records import Marked, store
from eval.results import Breakdown, GateResult, Results, overall
from eval.rows import ANSWER, TEST, Rows
from eval.verdicts import Evidence, Marks, decide, slices_of
from retort import __version__
from retort.config import Config, as_plain
from retort.errors import InputError
from retort.example import Example
from retort.files import digest, file_digest
from retort.models import LocalModel, Model

BREAKDOWN_SLICES = 100
BREAKDOWN_LABEL_CHARACTERS = 60


class Evaluation:
    """It can judge a model and then its exports. The models that they are compared with answer once."""

    def __init__(self, config: Config, gates: Sequence[PlannedGate]) -> None:
        self.config, self.gates = config, gates
        self.others = {gate.other.name: gate.other for gate in gates if gate.other}
        self.judges = {judge.name: judge for gate in gates for judge in gate.judges}
        self._measured: dict[str, Measurement] = {}

    def check_models(self) -> None:
        """Fail now on a server that is down, or a key that is wrong, and not after hours of training."""
        for model in [*self.others.values(), *self.judges.values()]:
            model.check()

    def fingerprint(self, model: Model) -> str:
        gates = [
            [
                gate.named.name,
                as_plain(gate.named.gate),
                repr(gate.named.setting) if gate.named.metric.options else as_plain(self.config.data.privacy),
                getattr(gate.named.setting, "schema", None),
                (code := source_file(gate.named.metric)) and code.is_file() and file_digest(code),
                gate.rows.fingerprint,
                [[question.id for question in row.case.questions] + [row.label] for row in gate.labelled],
            ]
            for gate in self.gates
        ]
        models = [each.identity() for each in (model, *self.others.values(), *self.judges.values())]
        return digest([__version__, as_plain(self.config.eval), gates, models])

    def run(self, model: Model, folder: Path, label: str = "gates", fingerprint: str = "") -> Results:
        """Writes gates.json, junit.xml and predictions.jsonl into `folder`."""
        ours = self._measure(label, model, self.gates, is_ours=True)
        for name, other in self.others.items():
            if name not in self._measured:
                asking = [gate for gate in self.gates if gate.other is other]
                self._measured[name] = self._measure(BASE if name == BASE else "vs", other, asking, is_ours=False)
        outcomes = [self._outcomes(gate, ours) for gate in self.gates]
        replies = self._ask_judges(outcomes)

        results: dict[str, GateResult] = {}
        marked = []
        for gate, sides in zip(self.gates, outcomes, strict=True):
            with about_gate(gate.named.name):
                evidence, panel = self._evidence(gate, sides, replies)
            agreement = panel.agreement(gate.labelled) if panel else None
            results[gate.named.name] = replace(decide(gate.named, evidence), agreement=agreement)
            marked.append(Marked(gate, sides, evidence))
        cost = {name: each.cost for name, each in ({"model": ours} | self._measured).items() if each.cost}
        verdict, breakdown = overall(result.verdict for result in results.values()), self._breakdown(marked)
        judged = Results(verdict, model.name, results, is_sanity_check(self.config), fingerprint, cost, breakdown)
        store(judged, marked, folder)
        return judged

    def _measure(self, label: str, model: Model, gates: Sequence[PlannedGate], is_ours: bool) -> Measurement:
        asks: dict[Rows, set[Need]] = {}
        for gate in gates:
            asks.setdefault(gate.rows, set()).add(gate.named.metric.needs)
        answering = [gate for gate in gates if gate.named.metric.needs in ("answer", "turns")]
        examples = [example for rows in {gate.rows for gate in answering} for example in rows.examples]
        # A stranger may think aloud first, and cutting it off would make it look worse than it is.
        tuned = model.name == BASE or (
            is_ours and (bool(model.run) or (isinstance(model, LocalModel) and bool(model.tuned)))
        )
        tight = tuned and all(g.named.gate.metric == "exact_match" and g.rows.name == TEST for g in answering)
        limit = self.config.eval.max_new_tokens or token_limit(model.encoder, examples, tight=tight, tuned=tuned)
        return measure(label, model, asks, limit, self.config)

    def _outcomes(self, gate: PlannedGate, ours: Measurement) -> list[list[Outcome]]:
        measured = [ours, self._measured[gate.other.name]] if gate.other else [ours]
        return [measurement.outcomes[gate.rows] for measurement in measured]

    def _ask_judges(self, outcomes: Sequence[list[list[Outcome]]]) -> dict[str, dict[str, str]]:
        questions: dict[str, list[Example]] = {}
        for gate, sides in zip(self.gates, outcomes, strict=True):
            if judging := gate.named.judging:
                cases = [case for side in _cases(gate, sides) for case in side if isinstance(case, Case)]
                asked = [
                    question for case in [*cases, *(row.case for row in gate.labelled)] for question in case.questions
                ]
                for judge in gate.judges:
                    questions.setdefault(judge.name, []).extend(
                        judges.controls(judging) * self.config.eval.judge_controls + asked
                    )
        return {name: judges.ask(self.judges[name], asked, self.config) for name, asked in questions.items()}

    def _evidence(
        self, gate: PlannedGate, sides: list[list[Outcome]], replies: Mapping[str, dict[str, str]]
    ) -> tuple[Evidence, Panel | None]:
        named, panel = gate.named, None
        objections: list[str] = []
        if judging := named.judging:
            panel = Panel(named, judging, [replies[judge.name] for judge in gate.judges])
            cases = _cases(gate, sides)
            marks = [[panel.mark(case) if isinstance(case, Case) else case for case in side] for side in cases]
            if judging.question.pairwise:
                marks = [[_won(mark, side) for mark in marks[0]] for side in (1, -1)]
            objections += panel.objections([case for case in cases[0] if isinstance(case, Case)])
            for judge in gate.judges if self.config.eval.judge_controls else ():
                if fault := judges.misread_control(judging, replies[judge.name]):
                    objections.append(f"The judge {judge.name} {fault}, so its verdicts don't count.")
        else:
            marks = [[named.forced_mark(row) or _unless_unfit(named.score, row) for row in side] for side in sides]
        ours, *theirs = (Marks(m, list(map(named.is_cut_off, side))) for m, side in zip(marks, sides, strict=True))
        return Evidence(
            gate.rows.name, gate.rows.groups, ours, next(iter(theirs), None), gate.slices, objections
        ), panel

    def _breakdown(self, marked: Iterable[Marked]) -> Breakdown | None:
        """By the stratified column, or by the answer where answers are labels."""
        plain = [
            m for m in marked if m.gate.rows.name == TEST and not m.gate.slices and not m.gate.named.gate.percentile
        ]
        if not plain:
            return None
        first, column = min(plain, key=lambda m: bool(m.gate.other)), self.config.data.stratify or ANSWER
        try:
            names = first.gate.rows.slices([column])
        except InputError:
            return None
        if (
            not 1 < len(set(names)) <= min(BREAKDOWN_SLICES, len(names) / 3)
            or max(map(len, names)) > BREAKDOWN_LABEL_CHARACTERS
        ):
            return None
        parts = slices_of(first.gate.named, first.evidence, names)
        return Breakdown(first.gate.named.gate.metric, column, {name: part.figure() for name, part in parts.items()})


def _cases(gate: PlannedGate, sides: list[list[Outcome]]) -> list[list[Case | Mark]]:
    """What the judges are asked of each row, or its mark where they needn't be. A preference has one side."""
    named, judging = gate.named, gate.named.judging
    assert judging

    def case(outcome: Outcome, other: Outcome | None = None) -> Case | Mark:
        ours, theirs = named.forced_mark(outcome), named.forced_mark(other) if other else None
        if other and (ours or theirs):  # an answer that stopped beats one that didn't
            missing = next((mark for mark in (ours, theirs) if mark and mark.value is None), None)
            return missing or Mark(bool(theirs) - bool(ours), ours.reasons if ours else ())
        try:
            return ours or Case.of(judging, outcome, other)
        except Unfit as problem:
            return Mark(None, (f"the row {problem}",))

    if judging.question.pairwise:
        return [[case(*pair) for pair in zip(*sides, strict=True)]]
    return [list(map(case, side)) for side in sides]


def _won(mark: Mark, side: int) -> Mark:
    """A preference as two scores of 0 or 1, so that the paired difference is the net share of wins."""
    return mark if mark.value is None else Mark(float(mark.value == side), mark.reasons if side == 1 else ())


def _unless_unfit(score: Callable[[Outcome], Mark], outcome: Outcome) -> Mark:
    try:
        return score(outcome)
    except Unfit as problem:
        return Mark(None, (f"the row {problem}",))
