"""Giving each gate its rows and its models, and refusing before any training what could never be judged."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from data_prep.as_is import read_as_is
from eval.gates import BASE, NamedGate, about_gate
from eval.judges import Labelled, labelled_cases
from eval.measure import blank_outcome
from eval.metrics import Unfit
from eval.metrics.registry import source_file
from eval.results import rows as count_of
from eval.rows import RECALL_CHARACTERS, TEST, Rows, recall_rows
from eval.verdicts import TOLERATED_SHARE
from retort.config import Config, ModelSource
from retort.device import Device
from retort.encoding import TemplateMismatch
from retort.errors import InputError
from retort.example import Example
from retort.models import LocalModel, Model
from retort.replies import Prediction, ReplyReader
from retort.resolve import resolve_model

SEEN_SHARE = 0.01  # in logged prompts, a greeting or two will recur by chance
TRIAL_CHARACTERS = 100


@dataclass(frozen=True)
class Candidate:
    """The model under test, which may not be trained yet."""

    model: Model
    test: Rows | None
    known: Callable[[str], Model | None]  # the models that `vs` can name by their role, such as base
    trained_on: Callable[[], Iterable[Example]] | None
    test_is_unseen: bool = False  # the split has seen to it


@dataclass(frozen=True)
class PlannedGate:
    named: NamedGate
    rows: Rows
    slices: list[str] | None
    other: Model | None
    judges: list[Model]
    labelled: list[Labelled]


class Planner:
    def __init__(self, config: Config, device: Device, candidate: Candidate) -> None:
        self.config, self.device, self.candidate = config, device, candidate
        # Gates that name the same file or model get the same object, and so share its answers.
        self._own_rows, self._recall_rows = cache(self._read_own_rows), cache(self._sample_trained_rows)
        self._model = cache(self._find_model)

    def plan(self, gates: Sequence[NamedGate]) -> list[PlannedGate]:
        planned = []
        for named in gates:
            with about_gate(named.name):
                planned.append(self._plan(named))
        return planned

    def _plan(self, named: NamedGate) -> PlannedGate:
        gate, ours, rows = named.gate, self.candidate.model, self._rows(named)
        other = self._model("vs", gate.vs) if gate.vs else None
        for model in filter(None, [ours, other]):
            _refuse_unfit_model(named, model, rows)
        if other and named.metric.needs == "loss" and _vocabulary(ours) != _vocabulary(other):
            raise InputError(
                f"{other.name} has another tokenizer, so its loss per token can't be compared. "
                "Compare answers instead, as with exact_match, chrf or preference."
            )
        self._refuse_seen_rows(named, rows, other)
        _refuse_unfit_rows(named, rows, ours)
        slices = rows.slices(gate.by) if gate.by else None
        if gate.max_gap is not None and len(set(slices or ())) < 2:
            raise InputError(f"all its rows have the same {' / '.join(gate.by)}, so there is no gap to measure.")
        names = dict.fromkeys(gate.judges or self.config.eval.judges) if named.judging else {}
        labelled = []
        if named.judging and gate.labels:
            labelled = labelled_cases(named.judging, self._own_rows("labels", gate.labels, gate.system).examples)
        return PlannedGate(named, rows, slices, other, [self._model("judges", name) for name in names], labelled)

    def _rows(self, named: NamedGate) -> Rows:
        if named.gate.data:
            return self._own_rows("data", named.gate.data, named.gate.system)
        if named.metric.needs == "recall":
            return self._recall_rows()
        if not self.candidate.test:
            raise InputError("it has no rows. Set data.test=FILE, or give the gate its own data.")
        return self.candidate.test

    def _read_own_rows(self, key: str, name: str, with_system: bool) -> Rows:
        found = read_as_is(key, [name], self.config.data, with_system=with_system)
        label = name + " (no system prompt)" * (not with_system and bool(self.config.data.system_file))
        return Rows(label, found.examples, found.answer_columns, self.config.data.keep_together)

    def _sample_trained_rows(self) -> Rows:
        if not self.candidate.trained_on:
            raise InputError("recall needs the training text. Name it as the gate's data.")
        if not (rows := recall_rows(self.candidate.trained_on())):
            raise InputError(
                f"recall needs training answers of {RECALL_CHARACTERS} characters or more, and there are none."
            )
        return rows

    def _find_model(self, key: str, name: str) -> Model:
        named = self.config.eval.models
        if name not in named and (known := self.candidate.known(name)):
            return known
        if name not in named and name in (BASE, "teacher"):
            remedy = "Set model.name to it" if name == BASE else "Set eval.models.teacher to it"
            raise InputError(f"{key}: this model's {name} is not known. {remedy}.")
        try:
            source = named.get(name) or ModelSource(model=name)
        except ValueError as error:
            raise InputError(f"{key}: a URL is stored and shown, so it takes no password or query.") from error
        model = resolve_model(f"eval.models.{name}" if name in named else key, source, self.config, self.device)
        return replace(model, name=name)

    def _refuse_seen_rows(self, named: NamedGate, rows: Rows, other: Model | None) -> None:
        if named.metric.needs == "recall":
            return
        candidate, is_held_out = self.candidate, rows is self.candidate.test and self.candidate.test_is_unseen
        # Rows that are the requirement itself may well be trained on.
        trained = (
            {"the model": candidate.trained_on()}
            if candidate.trained_on and not is_held_out and (named.gate.interval or other)
            else {}
        )
        if other and other.run:
            trained[other.name] = other.run.examples("train")
        for who, examples in trained.items():
            if len(seen := rows.seen_among(examples)) > SEEN_SHARE * len(rows):
                raise InputError(
                    f"{who} trained on {len(seen):,} of its {count_of(len(rows))}, such as {seen[0]}, which would "
                    "flatter it. Give the gate rows that no model in it has seen, with data."
                    + " If these rows are the requirement itself, add interval: false."
                    * (not other)
                )


def _vocabulary(model: Model) -> dict[str, int] | None:
    return model.encoder.tokenizer.get_vocab() if model.encoder else None


def _refuse_unfit_model(named: NamedGate, model: Model, rows: Rows) -> None:
    needs, encoder = named.metric.needs, model.encoder
    if needs in ("loss", "recall") and not encoder:
        raise InputError(f"{named.gate.metric} needs the model's own tokens, and {model.name} gives only answers.")
    if not isinstance(model, LocalModel):
        return
    if needs == "turns" and not ReplyReader(model.encoder).reads_tool_calls:
        raise InputError(f"the tool calls of {model.name}'s chat template can't be read. Try model.template=chatml.")
    for example in rows.examples:
        try:
            thread = model.encoder.encode_last_turn(example if example.has_answer else example.answered("Yes"))
        except TemplateMismatch as error:
            raise InputError(f"{example.id}: for {model.name}, {error}") from error
        if len(thread) > (model.base.context_length or len(thread)):
            raise InputError(f"{example.id} has {len(thread):,} tokens, more than {model.name} reads.")


def _refuse_unfit_rows(named: NamedGate, rows: Rows, model: Model) -> None:
    """A trial of the metric, with each row's own answer standing in for the model's."""
    reader, is_users = ReplyReader(model.encoder) if model.encoder else None, source_file(named.metric) is not None
    problems = []
    for example in rows.examples[: 1 if is_users else None]:
        blank = blank_outcome(example, reader)
        text = blank.reference[: None if is_users else TRIAL_CHARACTERS]
        trial = replace(
            blank, prediction=Prediction("", text, True, 1, blank.expected_calls, seconds=1), loss=1.0, recalled=False
        )
        try:
            named.judging.material(trial) if named.judging else named.score(trial)
        except Unfit as problem:
            problems.append(f"{example.id} {problem}.")
    # The user can mend a file of their own, but not the test rows of a split.
    if len(problems) > (TOLERATED_SHARE * len(rows) if rows.name == TEST and named.gate.interval else 0):
        raise InputError(problems[0] + f" In all, {count_of(len(problems))} can't be scored." * (len(problems) > 1))
