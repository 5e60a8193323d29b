"""One pass of the teacher over prepared prompts: the trial, the test rows, any new prompts, and then the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from data_prep.prepared import PARTS, PREFERENCES, EncodedRow, Part, Prepared, Rejection
from distill import synthesize
from distill.filters import Filters
from distill.generate import Question, ask, show_estimate
from distill.rejections import causes
from distill.revise import Reviser, Revision, counts_of
from distill.synthesize import Synthesizer
from distill.trial import judge_trial, trial_rows
from distill.vetting import AnswerFilter, Completion, Kept
from eval.gates import named_gates
from eval.shown import row_quality
from eval.verdicts import TOLERATED_SHARE
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import Example
from retort.inference.cached_model import CachedGenerator, CachedModel
from retort.inference.models import LocalModel
from retort.inference.openai_batch import BatchModel
from retort.io.console import counted, say
from retort.model.base import BaseModel
from retort.reasoning import THINK
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.replies import Prediction

ENOUGH_TRUE_ANSWERS = 30  # among the test rows, to score on those alone
ENOUGH_TO_TELL = 30  # answers, to stop before paying for the rest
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


class Answering:
    def __init__(
        self,
        config: Config,
        student: BaseModel,
        teacher: CachedModel,
        writer: CachedModel | None,
        filters: Filters,
        data: Prepared,
    ) -> None:
        """Asks nothing yet."""
        wanted = config.teacher
        self.config, self.student, self.teacher, self.filters, self.data = config, student, teacher, filters, data
        self.parts, self.are_true = {name: Answered() for name in PARTS}, bool(true_rows := _true_test_rows(data))
        self._add("train", data.train)
        self._add("validation", data.validation)
        self.parts["test"] = Answered(Kept(true_rows), [Question(example) for example, _ in true_rows or data.test])
        self.trial = [] if wanted.batch else trial_rows(data, wanted.trial_rows)
        labels, trained = teacher.briefing.labels, data.train.examples
        self.synthesizer = Synthesizer(config, writer, labels, trained) if writer and wanted.synthesize else None
        self.reviser = Reviser(config, teacher, writer) if writer and wanted.principles else None
        self.findings: dict[str, Any] = {}  # for the report
        self.revisions: list[Revision] = []
        self.pairs: list[dict[str, Any]] = []

    @property
    def questions(self) -> list[Question]:
        return [question for part in self.parts.values() for question in part.questions]

    def show_plan(self, later: Sequence[Example] = ()) -> None:
        """`later` are prompts that the teacher gets after this stage."""
        questions = [*self.questions, *map(Question, chain(self.trial, later))]
        show_estimate(self.teacher, questions, self.student.encoder)
        if self.synthesizer:
            show_estimate(self.synthesizer.writer, self.synthesizer.first_requests(), self.student.encoder)
            say("", "Those are new prompts, which the teacher then answers too. Unusable ones are asked for again.")
        if self.reviser:
            say("teacher", "Critiques and rewrites come on top of that, within any budget.")

    def only(self, ids: set[str]) -> None:
        """Leaves just these prompts to ask."""
        self.trial, self.synthesizer = [], None
        for part in self.parts.values():
            part.kept, part.questions = Kept(), [each for each in part.questions if each.example.id in ids]

    def run(self, refuse_losses: LossCheck, held_out: Sequence[Example] = ()) -> None:
        """`held_out` are the rows of gates' own files and the like, which a new prompt must not repeat either."""
        config, teacher, data = self.config, self.teacher, self.data
        train, validation, test = self.parts.values()
        for part in self.parts.values():
            self._refuse_unaskable(part)
        self._refuse_untrainable_reasoning(data.train.examples[0])
        self.filters.check(train.prompts + validation.prompts)
        if self.synthesizer and not self.synthesizer.is_by_label:
            self.filters.check([Example("a new prompt", data.train.examples[0].answered("").messages)])
        answer_filter = AnswerFilter(
            config, self.student, data.report["max_length"], teacher.system, teacher.briefing.labels
        )
        with teacher.load([question.example for question in self.questions], 0, config) as generator:
            self._try_teacher(generator)
            # The test rows go first and alone: they time the teacher, and show a wrong setting before much is spent.
            if not isinstance(teacher.model, BatchModel):
                self._ask(generator, test)
                self._take_references(generator, test, answer_filter, refuse_losses)
            if self.synthesizer:
                generator.unload()
                others = [*data.validation.examples, *data.test.examples, *data.calibration, *held_out]
                written = self.synthesizer.run(answer_filter.screener, others)
                self.findings["synthetic"] = {"written": len(written.rows), "dropped": dict(written.dropped)}
                self._add("train", written.rows)
            if isinstance(teacher.model, BatchModel):
                self._ask(generator, test, validation, train)
                self._take_references(generator, test, answer_filter, refuse_losses)
            else:
                self._ask(generator, validation, train)
        self._take_completions(train, answer_filter)
        self._take_completions(validation, answer_filter)
        answer_filter.contacts.refuse_doubtful(sum(map(len, data.parts.values())))

    def result(self) -> Prepared:
        train, validation, test = (Part.of_encoded(part.kept.rows) for part in self.parts.values())
        rejected = sorted(
            (r for part in self.parts.values() for r in part.kept.rejected), key=lambda r: (r.file, r.line)
        )
        listings = {PREFERENCES: self.pairs} if self.reviser else {}
        return Prepared(train, validation, test, rejected, self._report(rejected), listings)

    def _add(self, name: str, rows: Part | Sequence[EncodedRow]) -> None:
        wanted, part = self.config.teacher, self.parts[name]
        is_self_taught = (
            name == "train" and wanted.on_policy == 1
        )  # the student writes every answer that it learns from
        for example, encoded in rows:
            if is_self_taught or (wanted.keep_answers and example.has_answer and not synthesize.is_synthetic(example)):
                part.kept.rows.append((example, encoded))
            else:
                part.questions.append(Question.sampled(example, wanted))

    def _ask(self, generator: CachedGenerator, *parts: Answered) -> None:
        answers = iter(ask(generator, self.teacher, [question for part in parts for question in part.questions]))
        for part in parts:
            part.answers = [next(answers) for _ in part.questions]

    def _try_teacher(self, generator: CachedGenerator) -> None:
        trial = Answered(questions=list(map(Question, self.trial)))
        self._refuse_unaskable(trial)
        if trial.questions:
            self._ask(generator, trial)
            quality = row_quality(self.config, named_gates(self.config), trial.prompts)
            self.findings["trial"] = judge_trial(trial.prompts, list(chain(*trial.answers)), quality, self.config)
            if trained := len({row.id for row in trial.prompts} - {row.id for row in self.data.validation.examples}):
                say("", f"{trained:,} of those are training rows, which flatters a teacher that was built from them.")
            show_estimate(self.teacher, [*self.questions, *map(Question, self.data.calibration)], self.student.encoder)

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
        self, generator: CachedGenerator, test: Answered, answer_filter: AnswerFilter, refuse_losses: LossCheck
    ) -> None:
        answers = test.answers
        if self.reviser and not self.are_true:  # one that can't be mended stays, since dropping it would flatter
            generator.unload()
            revisions = self.reviser.revise(test.prompts, list(chain(*answers)))
            answers = [[each.draft if each.breaches or each.failure else each.answer] for each in revisions]
        answered = Kept.of(test.prompts, answer_filter.vet(test.prompts, answers, is_reference=True))
        if len(test.questions) >= ENOUGH_TO_TELL:
            refuse_losses(answered.rejected, len(test.questions), "test prompts")
        if not self.are_true:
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
        revisions = self._revised(part)
        answers = [[each.answer for each in samples] for samples in revisions]
        vetted = [
            [
                _turned_down(revision, bool(answer_filter.labels)) or each
                for revision, each in zip(*samples, strict=True)
            ]
            for samples in zip(revisions, answer_filter.vet(part.prompts, answers), strict=True)
        ]
        chosen = self.filters.select(vetted)
        part.kept += Kept.of(part.prompts, chosen)
        taught = {id(each.answer): each for each in chain(*chosen) if isinstance(each, Completion)}
        part.refusals += sum(each.answer.refuses for each in taught.values())
        mended = [each for each in chain(*revisions) if each.first_breaches and id(each.answer) in taught]
        drafts = answer_filter.vet(
            [each.question for each in mended], [[each.draft] for each in mended], is_reference=True
        )
        self.pairs += [
            _pair(taught[id(revision.answer)].row, draft.row, revision.first_breaches)
            for revision, (draft,) in zip(mended, drafts, strict=True)
            if isinstance(draft, Completion) and part is not self.parts["test"]
        ]

    def _revised(self, part: Answered) -> list[list[Revision]]:
        drafts = [
            (prompt, each) for prompt, samples in zip(part.prompts, part.answers, strict=True) for each in samples
        ]
        found = [Revision(prompt, answer, answer) for prompt, answer in drafts]
        if self.reviser:
            found = self.reviser.revise([each.question for each in found], [each.draft for each in found])
            self.revisions += found
        flat = iter(found)
        return [list(islice(flat, len(samples))) for samples in part.answers]

    def _report(self, rejected: Sequence[Rejection]) -> dict[str, Any]:
        parts, budget, model = self.parts, self.teacher.budget, self.teacher.model
        answers = [answer for part in parts.values() for samples in part.answers for answer in samples]
        if synthetic := self.findings.get("synthetic"):
            synthetic["taught"] = sum(synthesize.is_synthetic(example) for example, _ in parts["train"].kept.rows)
        return {
            "teacher": model.name,
            "parameters": model.base.meta_model().num_parameters() if isinstance(model, LocalModel) else None,
            "prompts": len(self.questions),
            "answers": len(answers),
            "rows": {name: len(part.kept.rows) for name, part in parts.items()},
            "rejected": causes(rejected),
            "refusals": parts["train"].refusals,
            "test_answers": "true" if self.are_true else "teacher",
            "tokens": {
                "read": sum(a.prompt_tokens or 0 for a in answers),
                "written": sum(a.tokens or 0 for a in answers),
            },
            "cost": budget.spent if budget.input_price or budget.output_price else None,
            "labels": len(self.teacher.briefing.labels),
            **self.findings,
            **({"revision": counts_of(self.revisions)} if self.reviser else {}),
        }


def _turned_down(revision: Revision, has_labels: bool) -> str | None:
    """A prompt that was written for one label, and that the teacher gives another, is doubtful either way."""
    question, answer = revision.question, revision.answer
    is_for_label = has_labels and synthesize.is_synthetic(question) and question.has_answer
    if is_for_label and answer.stopped and answer.text != question.answer["content"]:
        return "other_label"
    return revision.failure or ("breach" if revision.breaches else None)


def _pair(chosen: Example, rejected: Example, breached: Sequence[str]) -> dict[str, Any]:
    """Returns a preference pair in TRL's conversational shape."""
    prompt = [{key: value for key, value in message.items() if key != "weight"} for message in chosen.prompt]
    answers = {"chosen": [chosen.answer], "rejected": [rejected.answer], "breached": list(breached)}
    return {"id": chosen.id, "prompt": prompt} | ({"tools": chosen.tools} if chosen.tools else {}) | answers


def _true_test_rows(data: Prepared) -> list[EncodedRow]:
    """Empty if too few have an answer to score on. Mixing them with the teacher's would measure neither thing."""
    answered = [row for row in data.test if row[0].has_answer]
    return answered if len(answered) >= min(ENOUGH_TRUE_ANSWERS, len(data.test)) else []
