"""From one of the teacher's answers to a row that the student can learn, or to the reason it can't."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from data_prep.doubts import ContactTally
from data_prep.readers.records import BadRow
from data_prep.screen import Screened, Screener
from eval.metrics.form import is_looping
from retort.config.schema import Config
from retort.example import Example, Message
from retort.model.base import BaseModel
from retort.privacy.scrub import texts_of
from retort.reasoning import THINK
from retort.tokenization.rendering import TemplateMismatch
from retort.tokenization.replies import Prediction


@dataclass(frozen=True)
class Completion:
    question: Example  # with its true answer, if it has one
    answer: Prediction
    row: Example  # with the teacher's answer, scrubbed


class AnswerFilter:
    def __init__(self, config: Config, student: BaseModel, max_length: int, teachers_system: str) -> None:
        self.config, self.contacts = config.teacher, ContactTally(config.data.privacy)
        self.screener = Screener(config.data, student, max_length, device=config.device)
        # A contact in the teacher's system prompt is there for the student to learn, not to be replaced.
        self._scrub = partial(self.screener.scrubber.scrub_answer, also_given=teachers_system)

    def expect(self, answers: Iterable[Prediction]) -> None:
        """Lets the strict scrub take these answers together."""
        examples = (Example("", [self._message(answer)]) for answer in answers)
        self.screener.scrubber.expect(text for example in examples for _, text in texts_of(example))

    def vet(self, question: Example, answer: Prediction, *, is_reference: bool) -> Completion | str:
        """A test row's reference need only be usable. Dropping poor ones would flatter the teacher."""
        if fault := _fault(answer) or (None if is_reference else self._flaw(answer)):
            return fault
        context = [
            message | {"weight": 0} if message["role"] == "assistant" else message for message in question.prompt
        ]
        screened = Screened("", "", 0)
        try:
            vetted = self.screener.vet(
                replace(question, messages=[*context, self._message(answer)]), screened, self._scrub
            )
        except (TemplateMismatch, BadRow):
            return "template"
        if isinstance(vetted, str):
            return vetted
        self.contacts.volunteered.update(screened.volunteered)
        return Completion(question, answer, vetted[0])

    def _flaw(self, answer: Prediction) -> str | None:
        if is_looping(answer.text) or (self.config.reasoning == "keep" and is_looping(answer.reasoning)):
            return "looping"
        return "refusal" if self.config.drop_refusals and answer.refuses else None

    def _message(self, answer: Prediction) -> Message:
        keeps_reasoning = self.config.reasoning == "keep" and answer.reasoning
        thought = THINK.opening + answer.reasoning + THINK.closing if keeps_reasoning else ""
        calls = [
            {"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in answer.tool_calls
        ]
        return {"role": "assistant", "content": thought + answer.text} | ({"tool_calls": calls} if calls else {})


def _fault(answer: Prediction) -> str | None:
    if answer.error:
        return f"no_answer: {answer.error}"
    if not answer.stopped:
        return "cut_off"
    if any(call.arguments is None for call in answer.tool_calls):
        return "unreadable_call"
    return None if answer.text or answer.tool_calls else "empty"
