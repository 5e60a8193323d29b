"""The teacher stage: from the prepared prompts to the rows that the student learns and is tested on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from data_prep.prepared import PARTS, Prepared, Rejection
from distill.asking import Question, ask, show_estimate
from distill.selection import Filters, choose
from distill.vetting import Lesson, Vetter
from eval.gates import BASE
from retort.base_model import BaseModel
from retort.batch_files import BatchModel
from retort.cached_model import CachedModel
from retort.config import Config
from retort.console import say
from retort.device import Device
from retort.encoding import TemplateMismatch
from retort.errors import InputError, RunError
from retort.example import Example
from retort.files import whole, write_json, write_jsonl
from retort.models import LocalModel
from retort.replies import Prediction
from retort.run_folder import RunFolder
from retort.teacher import find_teacher, teacher_identity

ENOUGH_TRUE_ANSWERS = 30  # among the test rows, to score on those alone
ENOUGH_TO_TELL = 30  # answers, to stop before paying for the rest


@dataclass
class Answered:
    """One part's rows, as far as they have come."""

    rows: list[Example] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    answers: list[list[Prediction]] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)

    def reject(self, example: Example, reason: str) -> None:
        file, _, line = example.id.rpartition(":")
        self.rejected.append(Rejection(file, int(line), reason))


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
        return Distillation(config, student, teacher, Filters(config, LocalModel(BASE, student, device)))

    @property
    def identity(self) -> dict[str, Any]:
        filters = [
            [named.fingerprint, [judge.name for judge in judges]]
            for named, judges in zip(self.filters.gates, self.filters.judges, strict=True)
        ]
        return teacher_identity(self.teacher, self.config) | {"teacher.filters": filters}

    def show_plan(self, data: Prepared) -> None:
        questions = [question for part in self._questions(data).values() for question in part.questions]
        show_estimate(self.teacher, questions, self.student.encoder)

    def taught(self, data: Prepared, folder: RunFolder) -> Prepared:
        """Asks the teacher unless its answers are already in the folder. Its report is that of the teacher stage."""
        if not folder.teacher.exists():
            parts, report = self._answer(data)
            with whole(folder.teacher) as partial:
                for name, part in parts.items():
                    write_jsonl(partial / f"{name}.jsonl", (row.as_row() for row in part.rows))
                rejected = sorted((r for part in parts.values() for r in part.rejected), key=lambda r: (r.file, r.line))
                write_jsonl(partial / "rejected.jsonl", map(asdict, rejected))
                write_json(partial / "report.json", report)
        taught = Prepared.load(folder.teacher, self.student.encoder)
        _show(taught.report)
        return taught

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

    def _answer(self, data: Prepared) -> tuple[dict[str, Answered], dict[str, Any]]:
        parts, teacher = self._questions(data), self.teacher
        for part in parts.values():
            self._refuse_unaskable(part)
        train, validation, test = parts.values()
        self.filters.check([question.example for question in train.questions + validation.questions])
        vetter = Vetter(self.config, self.student, data.report["max_length"], teacher.system)

        # The test rows go first and alone: they time the teacher, and show a wrong setting before much is spent.
        rounds = [[test, validation, train]] if isinstance(teacher.model, BatchModel) else [[test], [validation, train]]
        everything = [question.example for part in parts.values() for question in part.questions]
        with teacher.load(everything, 0, self.config) as generator:
            for asked in rounds:
                answers = iter(ask(generator, teacher, [question for part in asked for question in part.questions]))
                for part in asked:
                    part.answers = [next(answers) for _ in part.questions]
                if asked[0] is test:
                    self._take_references(test, vetter, are_true=bool(_true_test_rows(data)))
        self._take_lessons([train, validation], vetter)
        vetter.contacts.refuse_doubtful(len(everything))
        self._refuse_losses(train.rejected, len(train.questions), "training prompts")
        if not train.rows or not test.rows:
            raise RunError("The teacher left no usable answer to train or to test on.")
        return parts, self._report(parts, are_true=bool(_true_test_rows(data)))

    def _refuse_unaskable(self, part: Answered) -> None:
        """The prompts were screened for the student's template, and the teacher's may differ."""
        if not (encoder := self.teacher.model.encoder):
            return
        for question in part.questions:
            try:
                encoder.encode_last_turn(self.teacher.as_asked(question.example.answered("Yes")))
            except TemplateMismatch as error:
                remedy = str(error).replace("model.template", "teacher.template")
                raise InputError(f"teacher.model: for {question.example.id}, {remedy}") from error
        forged = [question for question in part.questions if encoder.holds_control_token(question.example)]
        for question in forged:
            part.reject(question.example, "control_token")
        part.questions = [question for question in part.questions if not any(question is other for other in forged)]

    def _take_references(self, test: Answered, vetter: Vetter, are_true: bool) -> None:
        unusable = Answered()
        for question, (answer,) in zip(test.questions, test.answers, strict=True):
            if isinstance(vetted := vetter.vet(question.example, answer, is_reference=True), str):
                unusable.reject(question.example, vetted)
            if are_true or isinstance(vetted, Lesson):
                test.rows.append(vetted.row if isinstance(vetted, Lesson) and not are_true else question.example)
        test.rejected += [] if are_true else unusable.rejected
        if len(test.questions) >= ENOUGH_TO_TELL:
            self._refuse_losses(unusable.rejected, len(test.questions), "test prompts")

    def _take_lessons(self, parts: Sequence[Answered], vetter: Vetter) -> None:
        vetted = [
            (part, question.example, [vetter.vet(question.example, answer, is_reference=False) for answer in answers])
            for part in parts
            for question, answers in zip(part.questions, part.answers, strict=True)
        ]
        verdicts = iter(
            self.filters.apply([each for *_, samples in vetted for each in samples if isinstance(each, Lesson)])
        )
        for part, example, samples in vetted:
            judged = [(each, next(verdicts) if isinstance(each, Lesson) else each) for each in samples]
            passed = [(each, rank) for each, rank in judged if isinstance(each, Lesson) and not isinstance(rank, str)]
            if chosen := choose(passed, self.config.teacher) if passed else []:
                part.rows += [lesson.row for lesson in chosen]
            else:
                part.reject(
                    example, "no_majority" if passed else str(Counter(why for _, why in judged).most_common(1)[0][0])
                )

    def _refuse_losses(self, rejected: Sequence[Rejection], asked: int, what: str) -> None:
        if len(rejected) <= self.config.teacher.max_lost * asked:
            return
        reasons = Counter(rejection.reason for rejection in rejected)
        remedies = {"cut_off": "raise teacher.max_new_tokens", "too_long": "raise data.max_length"}
        remedy = "".join(f"{fix}, or " for reason, fix in remedies.items() if reason in reasons)
        raise RunError(
            f"The teacher gave no usable answer to {len(rejected):,} of {asked:,} {what}: {_listed(reasons)}. "
            f"The first is {rejected[0].file}:{rejected[0].line}. Its answers are cached. "
            f"To go on, {remedy}raise teacher.max_lost."
        )

    def _report(self, parts: dict[str, Answered], are_true: bool) -> dict[str, Any]:
        answers = [answer for part in parts.values() for samples in part.answers for answer in samples]
        budget, model = self.teacher.budget, self.teacher.model
        return {
            "teacher": model.name,
            "parameters": model.base.skeleton().num_parameters() if isinstance(model, LocalModel) else None,
            "prompts": sum(len(part.questions) for part in parts.values()),
            "answers": len(answers),
            "rows": {name: len(part.rows) for name, part in parts.items()},
            "rejected": dict(Counter(r.reason for part in parts.values() for r in part.rejected).most_common()),
            "test_answers": "true" if are_true else "teacher",
            "tokens": {
                "read": sum(a.prompt_tokens or 0 for a in answers),
                "written": sum(a.tokens or 0 for a in answers),
            },
            "cost": budget.spent if budget.input_price or budget.output_price else None,
        }


def _true_test_rows(data: Prepared) -> list[Example]:
    """Empty if too few have an answer to score on. Mixing them with the teacher's would measure neither thing."""
    answered = [example for example in data.test.examples if example.has_answer]
    return answered if len(answered) >= min(ENOUGH_TRUE_ANSWERS, len(data.test)) else []


def _show(report: dict[str, Any]) -> None:
    rows, cost = report["rows"], "" if report["cost"] is None else f", at a cost of {report['cost']:,.2f}"
    say("teacher", f"{report['answers']:,} answers{cost}; the student learns {rows['train']:,} rows")
    if report["rejected"]:
        say("", f"prompts set aside: {_listed(report['rejected'])}")
    if report["test_answers"] == "true":
        say("", f"{rows['test']:,} test rows have true answers, and both models are scored on those")
    else:
        say("", "The teacher's answers are the test rows' references, so scores are agreement with it, not accuracy.")


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
