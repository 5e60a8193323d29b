"""Giving each gate its rows and its models, and refusing before any training what could never be judged."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, compress, islice
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from data_prep import seen
from data_prep.intake import max_length_of
from data_prep.readers.as_is import read_as_is
from eval.baselines import BASELINES, Baseline
from eval.gates import BASE, PROMPTED, UNTUNED, NamedGate, about
from eval.judges import Labelled, labelled_cases
from eval.labels_only import as_its_run_has_it
from eval.leakage import LeakageCheck
from eval.metrics import Unfit
from eval.metrics.definition import NEED_NO_PROMPT, NEED_TOKENS
from eval.metrics.registry import source_file
from eval.predict import blank_outcome
from eval.prompted import prompted
from eval.results import rows as count_of
from eval.rows import EMPTY, PROBED_CHARACTERS, REPLAY, TEST, Rows, memorization_rows
from eval.verdicts import TOLERATED_SHARE
from fairness.counterfactuals import Swapper
from retort.config.schema import Config, DataConfig, ModelSource
from retort.errors import InputError
from retort.example import Example, usual_system_prompt
from retort.inference.cached_model import CachedModel
from retort.inference.cascade import STUDENT
from retort.inference.models import LocalModel, Model
from retort.inference.resolve import resolve_model
from retort.inference.teacher import TEACHER
from retort.io.files import read_users_text
from retort.model.device import Device
from retort.tokenization.encoder import Encoder
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.replies import Prediction, ReplyReader
from retort.tokenization.windows import windows_of

TRIAL_CHARACTERS = 100
SYSTEM_ROWS_READ = 1000


@dataclass(frozen=True, eq=False)
class Candidate:
    """The model under test, which may not be trained yet."""

    model: Model
    test: Rows | None
    trained_on: Callable[[], Iterable[Example]] | None
    ancestry: Callable[[], seen.Hashes]  # of what its weights had been trained on before
    replay: Rows | None = None
    test_is_unseen: bool = False  # the split has seen to it
    awaits_answers: bool = False  # so what depends on the rows' answers is checked later
    system: str | None = None  # in place of the rows' usual system prompt
    examples: Callable[[], Iterable[Example]] | None = None  # the task's training rows, to prompt the base with


@dataclass(frozen=True)
class PlannedGate:
    named: NamedGate
    rows: Rows
    slices: list[str] | None
    other: Model | None
    judges: list[Model]
    labelled: list[Labelled]
    strata: dict[str, str]  # of the slices
    others_rows: Rows  # the same, with the other model's system prompt


class Planner:
    def __init__(self, config: Config, device: Device, known: Callable[[str], Model | None] = lambda _: None) -> None:
        """`known` gives the models that `vs` can name by their role, such as base."""
        self.config, self.device, self.known = config, device, known
        # Gates that name the same file or model get the same object, and so share its answers.
        self._own_rows, self._memorization_rows = cache(self._read_own_rows), cache(_trained_rows)
        self._read: dict[tuple[str, str], Rows] = {}
        self._model, self._in_windows = cache(self._find_model), cache(_in_windows)
        self._prompted = cache(self._prompt_base)
        self._pooled, self._with_system = cache(Rows.pooled), cache(Rows.with_system)
        self._own_system, self._under_every_name = cache(self._find_own_system), cache(self._swap_names)

    def plan(self, gates: Sequence[NamedGate], candidate: Candidate) -> list[PlannedGate]:
        planned, check = [], LeakageCheck(self.config)
        for named in gates:
            with about(named.key):
                planned.append(self._plan(named, candidate, check))
        return planned

    def judges(self, named: NamedGate) -> list[Model]:
        names = dict.fromkeys(named.gate.judges or self.config.eval.judges) if named.judging else {}
        if prompted := next(
            (n for n in names if (given := self.config.eval.models.get(n)) and given.system_file), None
        ):
            raise InputError(f"the judge {prompted} has a system_file. A judge's instructions go in the gate's rubric.")
        return [self._model("judges", name) for name in names]

    def model(self, key: str, name: str) -> Model:
        """Returns the model that a gate's `vs` would mean by this name."""
        return self._model(key, name)

    def _plan(self, named: NamedGate, candidate: Candidate, check: LeakageCheck) -> PlannedGate:
        gate, ours, rows = named.gate, candidate.model, self._rows(named, candidate)
        other = self._other(named, candidate)
        others_rows = self._as_asked_of(other, rows, named, candidate) if other else rows
        for model, asked in [(ours, rows), *([(other, others_rows)] if other else [])]:
            _refuse_unfit_model(named, model, asked)
        if other and named.metric.needs in ("loss", "pair") and _vocabulary(ours) != _vocabulary(other):
            raise InputError(
                f"{other.name} has another tokenizer, so its loss per token can't be compared. "
                "Compare answers instead, as with exact_match, chrf or preference."
            )
        self._refuse_seen_rows(named, rows, candidate, other, check)
        slices = rows.slices(gate.by) if gate.by else None
        strata: dict[str, str] = {}
        if (gate.data and gate.data != REPLAY) or not candidate.awaits_answers:
            refuse_unfit_rows(named, rows, ours.encoder)
            if gate.max_gap is not None and len(set(slices or ())) < 2:
                raise InputError(f"all its rows have the same {' / '.join(gate.by)}, so there is no gap to measure.")
            if slices and named.metric.stratum:
                slices, strata = _within_strata(named, rows, slices)
        labelled = []
        if named.judging and gate.labels:
            judged = self._own_rows("labels", gate.labels, gate.system, "sft")
            labelled = labelled_cases(named.judging, (judged if gate.scrub else _sent_as_written(judged)).examples)
        return PlannedGate(named, rows, slices, other, self.judges(named), labelled, strata, others_rows)

    def _other(self, named: NamedGate, candidate: Candidate) -> Model | None:
        if named.gate.vs == PROMPTED and PROMPTED not in self.config.eval.models:
            return self._prompted(candidate)
        if named.metric.needs == "pair":
            return self._model(named.gate.metric, BASE)
        if (name := named.gate.vs) not in BASELINES or name in self.config.eval.models:
            return self._model("vs", name) if name else None
        if named.metric.needs != "answer":
            raise InputError(f"vs: {name} has only answers to the last turn, which {named.gate.metric} can't score.")
        return Baseline(name)

    def _prompt_base(self, candidate: Candidate) -> Model:
        if not candidate.examples:
            raise InputError("vs: prompted needs training rows for its prompt. Set eval.model to a run's folder.")
        return prompted(self._model("vs", BASE), self.config, candidate.examples())

    def _as_asked_of(self, other: Model, rows: Rows, named: NamedGate, candidate: Candidate) -> Rows:
        """A rival gets its own system prompt where it has one, and else that of the rows. The base gets the model's."""
        own = self._own_system(other.name)
        if own is None and candidate.system is not None and other.name not in UNTUNED:
            own = self._usual_system(self._all_rows(named, candidate))
        if own is None or not named.gate.system:
            return rows
        return self._with_system(rows, own, self._usual_system(rows))

    def _usual_system(self, rows: Rows) -> str:
        file = self.config.data.system_file
        return usual_system_prompt(rows.examples) or (read_users_text("data.system_file", file) if file else "")

    def _find_own_system(self, name: str) -> str | None:
        """Returns None for a model that takes the rows as they are. The teacher adds its own prompt itself."""
        if (source := self.config.eval.models.get(name)) and source.system_file:
            return read_users_text(f"eval.models.{name}.system_file", source.system_file).strip()
        if (not source and name in (*UNTUNED, TEACHER, *BASELINES)) or not (run := self._model("vs", name).run):
            return None
        rows = list(islice(run.examples("train"), SYSTEM_ROWS_READ))
        if (usual := usual_system_prompt(rows)) or all(row.messages[0]["role"] != "system" for row in rows):
            return usual
        return read_users_text("vs", str(file)).strip() if (file := run.system_file()) else None

    def _refuse_seen_rows(
        self, named: NamedGate, rows: Rows, candidate: Candidate, other: Model | None, check: LeakageCheck
    ) -> None:
        gate = named.gate
        if named.metric.needs == "memorized" or not (gate.interval or other):  # a requirement may well be trained on
            return
        if (trained_on := candidate.trained_on) and not (candidate.test_is_unseen and gate.data in (None, REPLAY)):
            check.refuse(gate, rows, "the model", lambda: seen.hashes_of_rows(trained_on()))
        # A gate on forgetting asks about just what the base had learned.
        if other and gate.data and gate.vs == BASE and gate.margin is not None and gate.data != REPLAY:
            check.refuse(
                gate, rows, "the tuned model", lambda: np.setdiff1d(candidate.ancestry(), seen.of_model(other))
            )
        elif gate.data != REPLAY:
            check.refuse(gate, rows, "the model, or one that it was tuned from,", candidate.ancestry)
        if other and gate.vs and (gate.vs not in UNTUNED or gate.vs in self.config.eval.models):
            rival = other.model if isinstance(other, CachedModel) else other
            check.refuse(
                gate, self._as_asked_of(other, rows, named, candidate), other.name, lambda: seen.of_model(rival)
            )

    def _rows(self, named: NamedGate, candidate: Candidate) -> Rows:
        rows = self._all_rows(named, candidate)
        if any(example.is_text for example in rows.examples):
            if named.metric.needs not in NEED_NO_PROMPT:
                raise InputError(f"its rows are raw text, and {named.gate.metric} needs prompts. Give it its own data.")
            rows = self._in_windows(rows, candidate, self.config.data.max_length)
        if candidate.system is not None and named.gate.system:
            rows = self._with_system(rows, candidate.system, self._usual_system(rows))
        rows = self._under_every_name(rows) if named.gate.swap_names else rows
        rows = rows if named.gate.scrub else _sent_as_written(rows)
        if named.gate.max_gap is not None:  # a row with a blank is in no group
            grouped = [EMPTY not in name.split(" / ") for name in rows.slices(named.gate.by)]
            rows = _only(rows, grouped, f"with a {' and '.join(named.gate.by)}")
        if named.metric.needs == "counterfactual":
            rows = _only(
                rows, [bool(named.setting.counterfactual(row)) for row in rows.examples], "with a counterfactual"
            )
        if not rows and named.metric.needs == "counterfactual":
            raise InputError("none of its prompts has a name, pronoun or title to swap. List names in fairness.words.")
        if not rows:
            raise InputError(f"none of its rows has a {' and '.join(named.gate.by)}.")
        return self._pooled(rows, named.gate.by) if named.metric.pools_references else rows

    def _all_rows(self, named: NamedGate, candidate: Candidate) -> Rows:
        if named.gate.data == REPLAY:
            if not candidate.replay:
                raise InputError("data: replay means the held-out replay rows, and this run has no replay.")
            return candidate.replay
        if named.gate.data:
            return self._own_rows("data", named.gate.data, named.gate.system, self._objective_for(named))
        if named.metric.needs == "memorized" and not candidate.awaits_answers:
            return self._memorization_rows(candidate)
        if not candidate.test:
            raise InputError("it has no rows. Set data.test=FILE, or give the gate its own data.")
        return candidate.test

    def _swap_names(self, rows: Rows) -> Rows:
        swapper = Swapper.of(self.config.fairness, audit=True)
        if not (examples := [row for example in rows.examples for row in swapper.under_every_name(example)]):
            raise InputError("swap_names: none of its prompts has a listed name. List yours in fairness.words.")
        return replace(rows, name=f"{rows.name} under every name", examples=examples, source=None)

    def _objective_for(self, named: NamedGate) -> str:
        """Says how a gate's own rows are read. A `text` column is a prompt, unless the metric needs none."""
        if named.metric.needs in NEED_NO_PROMPT:
            return "text" if self.config.objective == "text" else "auto"
        return "dpo" if named.metric.needs == "pair" or self.config.objective == "dpo" else "sft"

    def _read_own_rows(self, key: str, name: str, with_system: bool, objective: str) -> Rows:
        found = read_as_is(key, [name], self.config.data, with_system=with_system, objective=objective)
        label = name + " (no system prompt)" * (not with_system and bool(self.config.data.system_file))
        rows = Rows(label, found.examples, found.answer_columns, self.config.data.keep_together)
        return self._read.setdefault((label, rows.fingerprint), rows)

    def _find_model(self, key: str, name: str) -> Model:
        named = self.config.eval.models
        if name not in named and (known := self.known(name)):
            return known
        if name not in named and name in (BASE, TEACHER):
            remedy = "Set model.name to it" if name == BASE else "Set teacher.model to it"
            raise InputError(f"{key}: this model's {name} is not known. {remedy}.")
        needs = {STUDENT: "cascade.margin", "labels_alone": "teacher.compare_labels_alone=true"}.get(name)
        if needs and name not in named and not Path(name).exists():
            raise InputError(f"{key}: {name} needs {needs}.")
        try:
            source = named.get(name) or ModelSource(model=name)
        except ValidationError as error:
            raise InputError(f"{key}: {error.errors()[0]['ctx']['error']}.") from error
        model = resolve_model(f"eval.models.{name}" if name in named else key, source, self.config, self.device)
        return as_its_run_has_it(replace(model, name=name))


def _in_windows(rows: Rows, candidate: Candidate, max_length: int | None) -> Rows:
    """Cuts the documents of a gate's own file. A run's are cut already, and stay as they are."""
    if not isinstance(model := candidate.model, LocalModel):
        return rows
    length = max_length_of(DataConfig(max_length=max_length), model.base)
    cut = [windows_of(row, model.encoder, length) if row.is_text else [row] for row in rows.examples]
    return replace(rows, examples=list(chain(*cut))) if any(len(windows) > 1 for windows in cut) else rows


def _sent_as_written(rows: Rows) -> Rows:
    return replace(rows, examples=[replace(example, is_sent_as_written=True) for example in rows.examples])


def _only(rows: Rows, kept: Sequence[bool], which: str) -> Rows:
    return (
        rows
        if all(kept)
        else replace(rows, name=f"{rows.name} rows {which}", examples=list(compress(rows.examples, kept)))
    )


def _within_strata(named: NamedGate, rows: Rows, slices: list[str]) -> tuple[list[str], dict[str, str]]:
    assert named.metric.stratum
    try:
        strata = [named.metric.stratum(blank_outcome(example, None), named.setting) for example in rows.examples]
    except Unfit as problem:
        raise InputError(f"a row {problem}.") from problem
    names = [f"{name}, {stratum}" for name, stratum in zip(slices, strata, strict=True)]
    if missing := {f"{name}, {stratum}" for name in set(slices) for stratum in set(strata)} - set(names):
        raise InputError(
            f"none of its rows is {min(missing)}, so that rate can't be compared. Add rows, or merge groups."
        )
    return names, dict(zip(names, strata, strict=True))


def _trained_rows(candidate: Candidate) -> Rows:
    if not candidate.trained_on:
        raise InputError("memorization needs the training text. Name it as the gate's data.")
    if not (rows := memorization_rows(candidate.trained_on())):
        raise InputError(
            f"memorization needs training answers of {PROBED_CHARACTERS} characters or more, and there are none."
        )
    return rows


def _vocabulary(model: Model) -> dict[str, int] | None:
    return model.encoder.tokenizer.get_vocab() if model.encoder else None


def _refuse_unfit_model(named: NamedGate, model: Model, rows: Rows) -> None:
    needs, encoder = named.metric.needs, model.encoder
    if needs in NEED_TOKENS and not encoder:
        raise InputError(f"{named.gate.metric} needs the model's own tokens, and {model.name} gives only answers.")
    if not isinstance(model, LocalModel):
        return
    if needs == "turns" and not ReplyReader(model.encoder).reads_tool_calls:
        raise InputError(f"the tool calls of {model.name}'s chat template can't be read. Try model.template=chatml.")
    for example in rows.examples:
        try:
            model.encoder.check_prompt(example)
            if needs in NEED_TOKENS and example.has_answer:
                model.encoder.encode(example)
            sequence = model.encoder.approximate(example)
        except TemplateMismatch as error:
            raise InputError(f"{example.id}: for {model.name}, {error}") from error
        if len(sequence) > (model.base.context_length or len(sequence)):
            raise InputError(f"{example.id} has {len(sequence):,} tokens, more than {model.name} reads.")


def refuse_unfit_rows(named: NamedGate, rows: Rows, encoder: Encoder | None) -> None:
    """A trial of the metric, with each row's own answer standing in for the model's."""
    reader, is_users = ReplyReader(encoder) if encoder else None, source_file(named.metric) is not None
    if named.metric.check:
        named.metric.check([blank_outcome(example, reader) for example in rows.examples], named.setting)
    problems = []
    for example in rows.examples[: 1 if is_users else None]:
        blank = blank_outcome(example, reader)
        text = blank.reference[: None if is_users else TRIAL_CHARACTERS]
        trial = replace(
            blank,
            prediction=Prediction("", text, True, 1, blank.expected_calls, seconds=1),
            loss=1.0 if example.has_answer else None,
            memorized=False,
        )
        try:
            named.judging.material(trial) if named.judging else named.score(trial)
        except Unfit as problem:
            problems.append(f"{example.id} {problem}.")
    # The user can mend a file of their own, but not the test rows of a split.
    if len(problems) > (TOLERATED_SHARE * len(rows) if rows.name == TEST and named.gate.interval else 0):
        raise InputError(problems[0] + f" In all, {count_of(len(problems))} can't be scored." * (len(problems) > 1))
