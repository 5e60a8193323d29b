"""The teacher stage: from the prepared prompts to the rows that the student learns and is tested on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from data_prep.prepared import PARTS, Prepared, Rejection
from distill.filters import Filters, choose
from distill.generate import Question, ask, show_estimate, uncached
from distill.rejections import causes, main_reason, may_pass, servers_reason, too_many_faults
from distill.vetting import AnswerFilter, Completion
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
from retort.io.files import read_jsonl, write_json, write_jsonl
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

    rows: list[Example] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    answers: list[list[Prediction]] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    refusals: int = 0  # among the rows

    def reject(self, example: Example, reason: str) -> None:
        self.rejected.append(Rejection.of(example, reason))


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
        folder.store(folder.teacher, lambda destination: _write(*self._first_answers(data, folder), destination))
        self._ask_again(data, folder)
        (folder.path / REJECTED).unlink(missing_ok=True)
        taught = Prepared.load(folder.teacher, self.student.encoder)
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
        refuse_losses(train.rejected, len(train.questions), "training prompts")
        if not train.rows or not test.rows:
            rejected = train.rejected + test.rejected
            stop(rejected, f"The teacher left no answer to train or to test on: {counted(causes(rejected))}.")
        return parts, self._report(parts, are_true)

    def _ask_again(self, data: Prepared, folder: RunFolder) -> None:
        """A server that failed on some prompts may have recovered. If it can't be reached, the run goes on as it is."""
        if not (lost := self._worth_asking_again(folder)):
            return
        parts, stored = self._questions(data), Prepared.load(folder.teacher, self.student.encoder)
        for part in parts.values():
            part.rows, part.questions = [], [question for question in part.questions if question.example.id in lost]
        say("teacher", f"Asking again for {len(lost):,} prompts that the server had failed on")
        try:
            self._answer(data, parts, lambda *_: None)
        except (InputError, RunError) as error:
            say("teacher", f"They stay without an answer. {error}", "yellow")
            return
        added = self._report(parts, stored.report["test_answers"] == "true")
        for name, part in parts.items():
            order = {example.id: at for at, example in enumerate(data.parts[name].examples)}
            part.rows = sorted([*stored.parts[name].examples, *part.rows], key=lambda row: order.get(row.id, 0))
        parts["train"].rejected += [rejection for rejection in stored.rejected if rejection.id not in lost]
        report = self._report(parts, stored.report["test_answers"] == "true")
        report |= {key: stored.report[key] for key in ("prompts", "answers")}
        report |= {
            key: stored.report[key] + (added[key] or 0) for key in ("refusals", "cost") if stored.report.get(key)
        }
        report["tokens"] = {key: count + stored.report["tokens"][key] for key, count in added["tokens"].items()}
        folder.rewrite(folder.teacher, partial(_write, parts, report))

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
            for example in data.parts[name].examples:
                if wanted.keep_answers and example.has_answer:
                    parts[name].rows.append(example)
                else:
                    parts[name].questions.append(Question.sampled(example, wanted))
        parts["test"].questions = list(map(Question, _true_test_rows(data) or data.test.examples))
        return parts

    def _answer(self, data: Prepared, parts: dict[str, Answered], refuse_losses: LossCheck) -> None:
        teacher = self.teacher
        for part in parts.values():
            self._refuse_unaskable(part)
        self._refuse_untrainable_reasoning(data.train.examples[0])
        train, validation, test = parts["train"], parts["validation"], parts["test"]
        self.filters.check([question.example for question in train.questions + validation.questions])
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
                remedy = str(error).replace("model.template", "teacher.template")
                raise InputError(f"teacher.model: for {question.example.id}, {remedy}") from error
        forged = [question for question in part.questions if encoder.holds_control_token(question.example)]
        for question in forged:
            part.reject(question.example, "control_token")
        part.questions = [question for question in part.questions if not any(question is other for other in forged)]

    def _refuse_untrainable_reasoning(self, example: Example) -> None:
        """Finds out before any answer is paid for."""
        if self.config.teacher.reasoning == "keep":
            try:
                self.student.encoder.encode_last_turn(example.answered(f"{THINK.opening}Hm.{THINK.closing}Yes"))
            except TemplateMismatch as error:
                remedy = str(error).replace("data.reasoning", "teacher.reasoning")
                raise InputError(f"teacher.reasoning=keep: for the student, {remedy}") from error

    def _take_references(
        self, test: Answered, answer_filter: AnswerFilter, are_true: bool, refuse_losses: LossCheck
    ) -> None:
        answered = Answered()
        answer_filter.expect(chain(*test.answers))
        for question, (answer,) in zip(test.questions, test.answers, strict=True):
            if isinstance(vetted := answer_filter.vet(question.example, answer, is_reference=True), str):
                answered.reject(question.example, vetted)
            else:
                answered.rows.append(vetted.row)
        if len(test.questions) >= ENOUGH_TO_TELL:
            refuse_losses(answered.rejected, len(test.questions), "test prompts")
        if not are_true:
            test.rows, test.rejected = answered.rows, test.rejected + answered.rejected
            if len(test.rejected) > TOLERATED_SHARE * len(test.questions) and len(test.questions) >= ENOUGH_TO_TELL:
                note = f"{len(test.rejected):,} test prompts have no reference ({counted(causes(test.rejected))})."
                say("teacher", f"{note} They count as unscored, and over 5% rules out a pass.", "yellow")
            return
        test.rows = [question.example for question in test.questions]
        if reasons := causes(answered.rejected):
            note = f"On the test rows: {counted(reasons)}. A gate vs the teacher fails if over 5% lack a whole answer."
            say("teacher", note, "yellow")

    def _take_completions(self, part: Answered, answer_filter: AnswerFilter) -> None:
        answer_filter.expect(chain(*part.answers))
        completions: list[tuple[int, Completion]] = []
        reasons: list[list[str]] = [[] for _ in part.questions]
        for at, (question, answers) in enumerate(zip(part.questions, part.answers, strict=True)):
            for answer in answers:
                if isinstance(vetted := answer_filter.vet(question.example, answer, is_reference=False), str):
                    reasons[at].append(vetted)
                else:
                    completions.append((at, vetted))
        passed: list[list[tuple[Completion, float]]] = [[] for _ in part.questions]
        for (at, completion), rank in zip(
            completions, self.filters.apply([completion for _, completion in completions]), strict=True
        ):
            if isinstance(rank, str):
                reasons[at].append(rank)
            else:
                passed[at].append((completion, rank))
        for question, ranked, why in zip(part.questions, passed, reasons, strict=True):
            chosen = choose(ranked, self.config.teacher) if ranked else []
            part.rows += [completion.row for completion in chosen]
            part.refusals += sum(completion.answer.refuses for completion in chosen)
            if not chosen:
                part.reject(question.example, "no_majority" if ranked else main_reason(why))

    def _report(self, parts: dict[str, Answered], are_true: bool) -> dict[str, Any]:
        answers = [answer for part in parts.values() for samples in part.answers for answer in samples]
        budget, model = self.teacher.budget, self.teacher.model
        return {
            "teacher": model.name,
            "parameters": model.base.meta_model().num_parameters() if isinstance(model, LocalModel) else None,
            "prompts": sum(len(part.questions) for part in parts.values()),
            "answers": len(answers),
            "rows": {name: len(part.rows) for name, part in parts.items()},
            "rejected": causes([rejection for part in parts.values() for rejection in part.rejected]),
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


def _write(parts: dict[str, Answered], report: dict[str, Any], folder: Path) -> None:
    for name, part in parts.items():
        write_jsonl(folder / f"{name}.jsonl", (row.as_row() for row in part.rows))
    rejected = sorted((r for part in parts.values() for r in part.rejected), key=lambda r: (r.file, r.line))
    write_jsonl(folder / "rejected.jsonl", map(Rejection.as_row, rejected))
    write_json(folder / "report.json", report)


def _true_test_rows(data: Prepared) -> list[Example]:
    """Empty if too few have an answer to score on. Mixing them with the teacher's would measure neither thing."""
    answered = [example for example in data.test.examples if example.has_answer]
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
