"""The teacher stage: from the prepared prompts to the rows that the student learns and is tested on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NoReturn

from data_prep.prepared import PARTS, EncodedRow, Part, Prepared, Rejection
from distill.filters import Filters
from distill.generate import Question, ask, show_estimate, uncached
from distill.rejections import causes, may_pass, servers_reason, too_many_faults
from distill.vetting import AnswerFilter, Completion, Kept
from eval.gates import BASE
from eval.results import Results
from eval.verdicts import TOLERATED_SHARE
from retort.config.schema import Config
from retort.errors import InputError, RunError
from retort.example import Example
from retort.inference.cached_model import CachedModel
from retort.inference.models import LocalModel, ServedModel
from retort.inference.openai_batch import BatchModel
from retort.inference.teacher import find_teacher, teacher_identity
from retort.io.console import counted, say
from retort.io.files import read_jsonl, write_jsonl
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.reasoning import THINK
from retort.runs.folder import RunFolder
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.replies import Prediction

ENOUGH_TRUE_ANSWERS = 30  # among the test rows, to score on those alone
ENOUGH_TO_TELL = 30  # answers, to stop before paying for the rest
REJECTED = "teacher-rejected.jsonl"  # of a stage that stopped, and so has no folder
LossCheck = Callable[[Sequence[Rejection], int, str], None]  # of those rejected among so many prompts of some kind


@dataclass
class Answered:
    """One part's rows, as far as they have come."""

    kept: Kept = field(default_factory=Kept)
    questions: list[Question] = field(default_factory=list)
    answers: list[list[Prediction]] = field(default_factory=list)
    refusals: int = 0  # among the rows

    @property
    def prompts(self) -> list[Example]:
        return [question.example for question in self.questions]


@dataclass(frozen=True)
class Distillation:
    config: Config
    student: BaseModel
    teacher: CachedModel
    filters: Filters

    @staticmethod
    def of(config: Config, student: BaseModel, device: Device) -> "Distillation | None":
        if not (teacher := find_teacher(config, device)):
            return None
        return Distillation(
            config,
            student,
            teacher,
            Filters(config, LocalModel(BASE, student, device, nf4=config.method.name == "qlora")),
        )

    @property
    def identity(self) -> dict[str, Any]:
        filters = [
            [named.fingerprint, [judge.name for judge in judges]]
            for named, judges in zip(self.filters.gates, self.filters.judges, strict=True)
        ]
        return teacher_identity(self.teacher, self.config) | {"teacher.filters": filters}

    def show_plan(self, data: Prepared) -> None:
        show_estimate(self.teacher, _all_questions(self._questions(data)), self.student.encoder)

    def has_work(self, folder: RunFolder) -> bool:
        return not folder.is_sound(folder.teacher) or bool(self._worth_asking_again(folder))

    def taught(self, data: Prepared, folder: RunFolder) -> Prepared:
        """Asks the teacher what the folder has no answer to. Its report is that of the teacher stage."""
        is_lost = folder.has_begun_training and not folder.is_sound(folder.teacher)
        if is_lost and uncached(self.teacher, _all_questions(self._questions(data))):
            raise folder.unrepairable(folder.teacher)  # new answers would cost money, and not be those that it learned
        if folder.is_sound(folder.teacher):
            taught = Prepared.load(folder.teacher, self.student.encoder)
        else:
            taught = _prepared(*self._first_answers(data, folder))
        folder.store(folder.teacher, taught.write)
        taught = self._ask_again(data, taught, folder)
        (folder.path / REJECTED).unlink(missing_ok=True)
        _show(taught)
        return taught

    def _first_answers(self, data: Prepared, folder: RunFolder) -> tuple[dict[str, Answered], dict[str, Any]]:
        parts, are_true = self._questions(data), bool(_true_test_rows(data))
        train, test = parts["train"], parts["test"]

        def refuse_losses(rejected: Sequence[Rejection], asked: int, what: str) -> None:
            if problem := too_many_faults(rejected, asked, what, self.config.teacher.max_lost):
                stop(rejected, problem)

        def stop(rejected: Sequence[Rejection], problem: str) -> NoReturn:
            write_jsonl(folder.path / REJECTED, map(Rejection.as_row, rejected))
            raise RunError(f"{problem} {folder.path / REJECTED} has each reason. The answers that it gave are cached.")

        self._answer(data, parts, refuse_losses)
        refuse_losses(train.kept.rejected, len(train.questions), "training prompts")
        if not train.kept.rows or not test.kept.rows:
            rejected = train.kept.rejected + test.kept.rejected
            stop(rejected, f"The teacher left no answer to train or to test on: {counted(causes(rejected))}.")
        return parts, self._report(parts, are_true)

    def _ask_again(self, data: Prepared, stored: Prepared, folder: RunFolder) -> Prepared:
        """A server that failed on some prompts may have recovered. If it can't be reached, the run goes on as it is."""
        if not (lost := self._worth_asking_again(folder)):
            return stored
        parts = self._questions(data)
        for part in parts.values():
            part.kept, part.questions = Kept(), [each for each in part.questions if each.example.id in lost]
        say("teacher", f"Asking again for {len(lost):,} prompts that the server had failed on")
        try:
            self._answer(data, parts, lambda *_: None)
        except (InputError, RunError) as error:
            say("teacher", f"They stay without an answer. {error}", "yellow")
            return stored
        added = self._report(parts, stored.report["test_answers"] == "true")
        for name, part in parts.items():
            order = {example.id: at for at, example in enumerate(data.parts[name].examples)}
            part.kept.rows = sorted([*stored.parts[name], *part.kept.rows], key=lambda row: order.get(row[0].id, 0))
        parts["train"].kept.rejected += [rejection for rejection in stored.rejected if rejection.id not in lost]
        report = self._report(parts, stored.report["test_answers"] == "true")
        report |= {key: stored.report[key] for key in ("prompts", "answers")}
        report |= {
            key: stored.report[key] + (added[key] or 0) for key in ("refusals", "cost") if stored.report.get(key)
        }
        report["tokens"] = {key: count + stored.report["tokens"][key] for key, count in added["tokens"].items()}
        folder.rewrite(folder.teacher, (taught := _prepared(parts, report)).write)
        return taught

    def _worth_asking_again(self, folder: RunFolder) -> set[str]:
        """Once training has begun its rows must stay, and once it has passed so must the test rows."""
        if not isinstance(self.teacher.model, ServedModel) or isinstance(self.teacher.model, BatchModel):
            return set()
        rejected = (Rejection(**row) for row in read_jsonl(folder.teacher / "rejected.jsonl"))
        lost = {rejection.id for rejection in rejected if may_pass(rejection.reason)}
        if not lost or not folder.has_begun_training:
            return lost
        if (judged := Results.stored(folder.eval)) and judged.verdict == "pass":
            return set()
        return lost & {row["id"] for row in read_jsonl(folder.data / "test.jsonl")}

    def _questions(self, data: Prepared) -> dict[str, Answered]:
        wanted, parts = self.config.teacher, {name: Answered() for name in PARTS}
        for name in ("train", "validation"):
            for example, encoded in data.parts[name]:
                if wanted.keep_answers and example.has_answer:
                    parts[name].kept.rows.append((example, encoded))
                else:
                    parts[name].questions.append(Question.sampled(example, wanted))
        parts["test"].kept.rows = true_rows = _true_test_rows(data)
        parts["test"].questions = [Question(example) for example, _ in true_rows or data.test]
        return parts

    def _answer(self, data: Prepared, parts: dict[str, Answered], refuse_losses: LossCheck) -> None:
        teacher = self.teacher
        for part in parts.values():
            self._refuse_unaskable(part)
        self._refuse_untrainable_reasoning(data.train.examples[0])
        train, validation, test = parts["train"], parts["validation"], parts["test"]
        self.filters.check(train.prompts + validation.prompts)
        answer_filter = AnswerFilter(self.config, self.student, data.report["max_length"], teacher.system)

        # The test rows go first and alone: they time the teacher, and show a wrong setting before much is spent.
        rounds = [[test, validation, train]] if isinstance(teacher.model, BatchModel) else [[test], [validation, train]]
        everything = [question.example for question in _all_questions(parts)]
        with teacher.load(everything, 0, self.config) as generator:
            for asked in rounds:
                answers = iter(ask(generator, teacher, [question for part in asked for question in part.questions]))
                for part in asked:
                    part.answers = [next(answers) for _ in part.questions]
                if asked[0] is test:
                    self._take_references(test, answer_filter, bool(_true_test_rows(data)), refuse_losses)
        self._take_completions(train, answer_filter)
        self._take_completions(validation, answer_filter)
        answer_filter.contacts.refuse_doubtful(sum(map(len, data.parts.values())))

    def _refuse_unaskable(self, part: Answered) -> None:
        """The prompts were screened for the student's template, and the teacher's may differ."""
        if not (encoder := self.teacher.model.encoder):
            return
        for question in part.questions:
            try:
                encoder.check_prompt(self.teacher.as_asked(question.example))
            except TemplateMismatch as error:
                remedy = error.message(model="teacher.")
                raise InputError(f"teacher.model: for {question.example.id}, {remedy}") from error
        forged = {example.id for example in part.prompts if encoder.holds_control_token(example)}
        part.kept.rows = [row for row in part.kept.rows if row[0].id not in forged]
        part.kept.rejected += [
            Rejection.of(example, "control_token") for example in part.prompts if example.id in forged
        ]
        part.questions = [question for question in part.questions if question.example.id not in forged]

    def _refuse_untrainable_reasoning(self, example: Example) -> None:
        """Finds out before any answer is paid for."""
        if self.config.teacher.reasoning == "keep":
            try:
                self.student.encoder.encode_last_turn(example.answered(f"{THINK.opening}Hm.{THINK.closing}Yes"))
            except TemplateMismatch as error:
                remedy = error.message(data="teacher.")
                raise InputError(f"teacher.reasoning=keep: for the student, {remedy}") from error

    def _take_references(
        self, test: Answered, answer_filter: AnswerFilter, are_true: bool, refuse_losses: LossCheck
    ) -> None:
        answered = Kept.of(test.prompts, answer_filter.vet(test.prompts, test.answers, is_reference=True))
        if len(test.questions) >= ENOUGH_TO_TELL:
            refuse_losses(answered.rejected, len(test.questions), "test prompts")
        if not are_true:
            test.kept += answered
            lost, asked = test.kept.rejected, len(test.questions)
            if len(lost) > TOLERATED_SHARE * asked and asked >= ENOUGH_TO_TELL:
                note = f"{len(lost):,} test prompts have no reference ({counted(causes(lost))})."
                say("teacher", f"{note} They count as unscored, and over 5% rules out a pass.", "yellow")
            return
        if reasons := causes(answered.rejected):
            note = f"On the test rows: {counted(reasons)}. A gate vs the teacher fails if over 5% lack a whole answer."
            say("teacher", note, "yellow")

    def _take_completions(self, part: Answered, answer_filter: AnswerFilter) -> None:
        chosen = self.filters.select(answer_filter.vet(part.prompts, part.answers))
        part.kept += Kept.of(part.prompts, chosen)
        part.refusals += sum(each.answer.refuses for each in chain(*chosen) if isinstance(each, Completion))

    def _report(self, parts: dict[str, Answered], are_true: bool) -> dict[str, Any]:
        answers = [answer for part in parts.values() for samples in part.answers for answer in samples]
        budget, model = self.teacher.budget, self.teacher.model
        return {
            "teacher": model.name,
            "parameters": model.base.meta_model().num_parameters() if isinstance(model, LocalModel) else None,
            "prompts": sum(len(part.questions) for part in parts.values()),
            "answers": len(answers),
            "rows": {name: len(part.kept.rows) for name, part in parts.items()},
            "rejected": causes([rejection for part in parts.values() for rejection in part.kept.rejected]),
            "refusals": parts["train"].refusals,
            "test_answers": "true" if are_true else "teacher",
            "tokens": {
                "read": sum(a.prompt_tokens or 0 for a in answers),
                "written": sum(a.tokens or 0 for a in answers),
            },
            "cost": budget.spent if budget.input_price or budget.output_price else None,
        }


def _all_questions(parts: dict[str, Answered]) -> list[Question]:
    return [question for part in parts.values() for question in part.questions]


def _prepared(parts: dict[str, Answered], report: dict[str, Any]) -> Prepared:
    train, validation, test = (Part.of_encoded(parts[name].kept.rows) for name in PARTS)
    rejected = sorted((r for part in parts.values() for r in part.kept.rejected), key=lambda r: (r.file, r.line))
    return Prepared(train, validation, test, rejected, report)


def _true_test_rows(data: Prepared) -> list[EncodedRow]:
    """Empty if too few have an answer to score on. Mixing them with the teacher's would measure neither thing."""
    answered = [row for row in data.test if row[0].has_answer]
    return answered if len(answered) >= min(ENOUGH_TRUE_ANSWERS, len(data.test)) else []


def _show(taught: Prepared) -> None:
    report = taught.report
    rows, cost = report["rows"], "" if report["cost"] is None else f", at a cost of {report['cost']:,.2f}"
    say("teacher", f"{report['answers']:,} answers{cost}; the student learns {rows['train']:,} rows")
    if report["rejected"]:
        say("", f"prompts set aside: {counted(report['rejected'])}")
    if said := servers_reason(taught.rejected):
        say("", said)
    if lost := sum(may_pass(rejection.reason) for rejection in taught.rejected):
        note = "Until training begins, the same command asks for them again. After that, one with a new out does."
        say("", f"The teacher failed on {lost:,} prompts. {note}", "yellow")
    if report.get("refusals"):
        say(
            "",
            f"{report['refusals']:,} of those rows are refusals; teacher.drop_refusals=true leaves them out",
            "yellow",
        )
    if report["test_answers"] == "true":
        say("", f"{rows['test']:,} test rows have true answers, and both models are scored on those")
    else:
        say("", "The teacher's answers are the test rows' references, so scores are agreement with it, not accuracy.")
