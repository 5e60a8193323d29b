"""The teacher stage: from the prepared prompts to the rows that the student learns and is tested on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from data_prep.prepared import PREFERENCES, Prepared, Rejection
from data_prep.readers.as_is import read_as_is
from distill import synthesize
from distill.answering import Answering
from distill.filters import Filters
from distill.generate import uncached
from distill.rejections import causes, may_pass, servers_reason, too_many_faults
from distill.revise import read_principles
from eval.gates import BASE
from eval.plan import Planner
from eval.results import Results
from eval.rows import REPLAY
from eval.teacher import briefed
from retort.config.schema import Config
from retort.errors import InputError, RunError
from retort.example import Example
from retort.inference.cached_model import Budget, CachedModel
from retort.inference.function import FunctionModel
from retort.inference.models import LocalModel, Model, ServedModel
from retort.inference.openai_batch import BatchModel
from retort.inference.teacher import TEACHER, find_teacher, teacher_identity
from retort.io.console import counted, say
from retort.io.files import read_jsonl, write_jsonl
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.runs.folder import RunFolder

REJECTED = "teacher-rejected.jsonl"  # of a stage that stopped, and so has no folder
BREACHES_SHOWN = 6
SUMMED = ("refusals", "cost", "tokens", "revision")  # in the report, when prompts are asked again


@dataclass(frozen=True)
class Distillation:
    config: Config
    student: BaseModel
    teacher: CachedModel
    writer: CachedModel | None  # of new prompts, critiques and rewrites
    filters: Filters

    @staticmethod
    def of(config: Config, student: BaseModel, device: Device) -> "Distillation | None":
        if not (teacher := find_teacher(config, device)):
            return None
        if config.teacher.principles:
            read_principles(config.teacher.principles)  # a mistake in the file shows before the data is read
        base = LocalModel(BASE, student, device, nf4=config.method.name == "qlora")
        return Distillation(config, student, teacher, _writer(config, teacher, base), Filters(config, base))

    @property
    def identity(self) -> dict[str, Any]:
        filters = [
            [named.fingerprint, [judge.name for judge in judges]]
            for named, judges in zip(self.filters.gates, self.filters.judges, strict=True)
        ]
        writer = self.writer and self.config.teacher.writer and self.writer.portable_identity()
        return teacher_identity(self.teacher, self.config) | {"teacher.filters": filters, "teacher.writer": writer}

    def briefed_on(self, data: Prepared) -> "Distillation":
        return replace(self, teacher=briefed(self.teacher, self.config, data.train.examples))

    def show_plan(self, data: Prepared, later: Sequence[Example] = ()) -> None:
        self._answering(data).show_plan(later)

    def has_work(self, folder: RunFolder) -> bool:
        return not folder.is_sound(folder.teacher) or bool(self._worth_asking_again(folder))

    def taught(self, data: Prepared, folder: RunFolder) -> Prepared:
        """Asks the teacher what the folder has no answer to. Its report is that of the teacher stage."""
        if folder.is_sound(folder.teacher):
            taught = Prepared.load(folder.teacher, self.student.encoder)
        else:
            taught = self._first_answers(data, folder)
        folder.store(folder.teacher, taught.write)
        taught = self._ask_again(data, taught, folder)
        (folder.path / REJECTED).unlink(missing_ok=True)
        for label, line, style in _summary(taught):
            say(label, line, style)
        return taught

    def _answering(self, data: Prepared) -> Answering:
        return Answering(self.config, self.student, self.teacher, self.writer, self.filters, data)

    def _first_answers(self, data: Prepared, folder: RunFolder) -> Prepared:
        answering = self._answering(data)
        if folder.has_begun_training:  # new answers would cost money, and not be those that the student learned
            answering.trial, new = [], answering.synthesizer
            if uncached(self.teacher, answering.questions) or (new and uncached(new.writer, new.first_requests())):
                raise folder.unrepairable(folder.teacher)

        def refuse_losses(rejected: Sequence[Rejection], asked: int, what: str) -> None:
            if problem := too_many_faults(rejected, asked, what, self.config.teacher.max_lost):
                stop(rejected, problem)

        def stop(rejected: Sequence[Rejection], problem: str) -> NoReturn:
            write_jsonl(folder.path / REJECTED, map(Rejection.as_row, rejected))
            raise RunError(f"{problem} {folder.path / REJECTED} has each reason. The answers that it gave are cached.")

        answering.run(refuse_losses, self._rows_of_files() if answering.synthesizer else ())
        train, taught = answering.parts["train"], answering.result()
        refuse_losses(train.kept.rejected, len(train.questions), "training prompts")
        if not taught.train or not taught.test:
            problem = f"The teacher left no answer to train or to test on: {counted(causes(taught.rejected))}."
            stop(taught.rejected, problem)
        return taught

    def _rows_of_files(self) -> list[Example]:
        """Returns the rows of the gates' own files, and of the cascade's."""
        config = self.config
        files = {f"eval.gates.{name}.data": gate.data for name, gate in config.eval.gates.items() if gate}
        files["cascade.data"] = config.cascade.file
        named = ((key, file) for key, file in files.items() if file and file != REPLAY)
        return [row for key, file in named for row in read_as_is(key, [file], config.data).examples]

    def _ask_again(self, data: Prepared, stored: Prepared, folder: RunFolder) -> Prepared:
        """A server that failed on some prompts may have recovered. If it can't be reached, the run goes on as it is."""
        if not (lost := self._worth_asking_again(folder)):
            return stored
        (answering := self._answering(data)).only(lost)
        say("teacher", f"Asking again for {len(lost):,} prompts that the server had failed on")
        try:
            answering.run(lambda *_: None)
        except (InputError, RunError) as error:
            say("teacher", f"They stay without an answer. {error}", "yellow")
            return stored
        for name, part in answering.parts.items():
            order = {example.id: at for at, example in enumerate(data.parts[name].examples)}
            rows = [*stored.parts[name], *part.kept.rows]
            part.kept.rows = sorted(rows, key=lambda row: order.get(row[0].id, len(order)))
        answering.parts["train"].kept.rejected += [each for each in stored.rejected if each.id not in lost]
        answering.pairs[:0] = stored.listings.get(PREFERENCES, ())
        taught = answering.result()
        report = stored.report | {key: taught.report[key] for key in ("rows", "rejected")}
        report |= {key: _added(stored.report[key], taught.report[key]) for key in SUMMED if stored.report.get(key)}
        folder.rewrite(folder.teacher, (taught := replace(taught, report=report)).write)
        return taught

    def _worth_asking_again(self, folder: RunFolder) -> set[str]:
        """Once training has begun its rows must stay, and once it has passed so must the test rows."""
        if not isinstance(self.teacher.model, ServedModel) or isinstance(self.teacher.model, BatchModel):
            return set()
        rejected = (Rejection(**row) for row in read_jsonl(folder.teacher / "rejected.jsonl"))
        lost = {each.id for each in rejected if may_pass(each.reason) and each.file != synthesize.FILE}
        if not lost or not folder.has_begun_training:
            return lost
        if (judged := Results.stored(folder.eval)) and judged.verdict == "pass":
            return set()
        return lost & {row["id"] for row in read_jsonl(folder.data / "test.jsonl")}


def _writer(config: Config, teacher: CachedModel, base: LocalModel) -> CachedModel | None:
    wanted = config.teacher
    if not (wanted.synthesize or wanted.principles):
        return None
    roles: dict[str, Model] = {BASE: base, TEACHER: teacher.model}
    model = (
        Planner(config, base.device, roles.get).model("teacher.writer", wanted.writer)
        if wanted.writer
        else teacher.model
    )
    if model is teacher.model and isinstance(model, FunctionModel | BatchModel):
        key = "teacher.synthesize" if wanted.synthesize else "teacher.principles"
        raise InputError(f"{key} needs a language model that answers at once. Name one with teacher.writer.")
    budget = teacher.budget if not wanted.writer or isinstance(model, ServedModel) else Budget()
    return CachedModel("writer", model, config.cache_dir, limit=wanted.max_new_tokens, budget=budget)


def _added(first: Any, second: Any) -> Any:
    """Adds two counts, or two dicts of them."""
    if isinstance(first, dict):
        return second | {key: _added(count, second[key]) if key in second else count for key, count in first.items()}
    return first + (second or 0)


def _summary(taught: Prepared) -> Iterator[tuple[str, str, str]]:
    """Yields each line's label, text and style."""
    report = taught.report
    rows, cost = report["rows"], "" if report["cost"] is None else f", at a cost of {report['cost']:,.2f}"
    yield "teacher", f"{report['answers']:,} answers{cost}; the student learns {rows['train']:,} rows", ""
    if synthetic := report.get("synthetic"):
        yield "", f"{synthetic['taught']:,} of those have model-written prompts", ""
    if revision := report.get("revision"):
        outcome = f"{revision['revised']:,} were revised, and {revision['still_breaching']:,} still broke a rule"
        yield "", f"of {revision['checked']:,} answers checked, {outcome}", ""
        if revision["breaches"]:
            yield "", f"breaches in the drafts: {counted(revision['breaches'], BREACHES_SHOWN)}", ""
    if report["rejected"]:
        yield "", f"prompts set aside: {counted(report['rejected'])}", ""
    if said := servers_reason(taught.rejected):
        yield "", said, ""
    if lost := sum(may_pass(rejection.reason) for rejection in taught.rejected):
        note = "Until training begins, the same command asks a server for them again. One with a new out always does."
        yield "", f"The teacher failed on {lost:,} prompts. {note}", "yellow"
    if refusals := report.get("refusals"):
        yield "", f"{refusals:,} of those rows are refusals; teacher.drop_refusals=true leaves them out", "yellow"
    if report["test_answers"] == "true":
        yield "", f"{rows['test']:,} test rows have true answers, and both models are scored on those", ""
    else:
        note = "The teacher's answers are the test rows' references, so scores are agreement with it, not accuracy."
        yield "", note, ""
