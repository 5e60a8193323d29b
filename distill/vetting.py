"""From one of the teacher's answers to a row that the student can learn, or to the reason it can't."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from data_prep.doubts import ContactTally
from data_prep.prepared import EncodedRow, Rejection
from data_prep.readers.records import BadRow
from data_prep.screen import Screened, Screener
from distill.rejections import main_reason
from eval.metrics.form import is_looping
from retort.config.schema import Config
from retort.example import Example, Message
from retort.model.base import BaseModel
from retort.privacy.scrub import texts_of
from retort.reasoning import THINK
from retort.tokenization.encoder import Encoded
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.replies import Prediction


@dataclass(frozen=True)
class Completion:
    question: Example  # with its true answer, if it has one
    answer: Prediction
    row: Example  # with the teacher's answer, scrubbed
    encoded: Encoded  # that row


@dataclass
class Kept:
    """The rows that have come of some prompts, and the prompts that gave none."""

    rows: list[EncodedRow] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)

    @staticmethod
    def of(questions: Sequence[Example], vetted: Sequence[Sequence[Completion | str]]) -> "Kept":
        """Keeps every completion. A prompt with none is rejected for its main reason."""
        kept = Kept()
        for question, samples in zip(questions, vetted, strict=True):
            if rows := [(each.row, each.encoded) for each in samples if isinstance(each, Completion)]:
                kept.rows += rows
            else:
                kept.rejected.append(Rejection.of(question, main_reason(list(map(str, samples)))))
        return kept

    def __add__(self, other: "Kept") -> "Kept":
        return Kept(self.rows + other.rows, self.rejected + other.rejected)


class AnswerFilter:
    def __init__(
        self, config: Config, student: BaseModel, max_length: int, teachers_system: str, labels: Sequence[str] = ()
    ) -> None:
        self.labels = labels
        self.config, self.contacts = config.teacher, ContactTally(config.data.privacy)
        self.screener = Screener(config.data, student, max_length, device=config.device)
        # A contact in the teacher's system prompt is there for the student to learn, not to be replaced.
        self._scrub = partial(self.screener.scrubber.scrub_answer, also_given=teachers_system)

    def vet(
        self, questions: Sequence[Example], answers: Sequence[Sequence[Prediction]], *, is_reference: bool = False
    ) -> list[list[Completion | str]]:
        """Returns each answer to each question as a completion, or as the reason that it can't be one."""
        messages = (Example("", [self._message(answer)]) for samples in answers for answer in samples)
        self.screener.scrubber.expect(text for example in messages for _, text in texts_of(example))
        return [
            [self._vet(question, answer, is_reference) for answer in samples]
            for question, samples in zip(questions, answers, strict=True)
        ]

    def _vet(self, question: Example, answer: Prediction, is_reference: bool) -> Completion | str:
        """A test row's reference need only be usable. Dropping poor ones would flatter the teacher."""
        if fault := _fault(answer) or (None if is_reference else self._flaw(answer)):
            return fault
        screened = Screened("", "", 0)
        try:
            vetted = self.screener.vet(
                replace(question, messages=[*question.prompt, self._message(answer)]).last_turn(), screened, self._scrub
            )
        except (TemplateMismatch, BadRow):
            return "template"
        if isinstance(vetted, str):
            return vetted
        self.contacts.volunteered.update(screened.volunteered)
        return Completion(question, answer, *vetted[:2])

    def _flaw(self, answer: Prediction) -> str | None:
        if self.labels and answer.text not in self.labels:
            return "no_label"
        if is_looping(answer.text) or (self.config.reasoning == "keep" and is_looping(answer.reasoning)):
            return "looping"
        return "refusal" if self.config.drop_refusals and answer.refuses else None

    def _message(self, answer: Prediction) -> Message:
        keeps_reasoning = self.config.reasoning == "keep" and answer.reasoning
        thought = THINK.opening + answer.reasoning + THINK.closing if keeps_reasoning else ""
        return answer.as_message() | {"content": thought + answer.text}


def _fault(answer: Prediction) -> str | None:
    if answer.error:
        return f"no_answer: {answer.error}"
    if not answer.stopped:
        return "cut_off"
    if any(call.arguments is None for call in answer.tool_calls):
        return "unreadable_call"
    return None if answer.text or answer.tool_calls else "empty"
