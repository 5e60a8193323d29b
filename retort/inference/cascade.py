"""A cascade: the student answers where it is confident, and the teacher otherwise."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from retort.config.schema import Config
from retort.example import Example
from retort.inference.cached_model import CachedModel
from retort.inference.local import Samplings, clocked
from retort.inference.models import Model, ServedModel
from retort.privacy.scrub import Scrubber, texts_of
from retort.runs.stored import StoredRun
from retort.tokenization.encoder import Encoder
from retort.tokenization.replies import Prediction

STUDENT, FALLBACK = "student", "fallback"
TOO_PRIVATE = "too private to send"


@dataclass(frozen=True, kw_only=True)
class CascadePrediction(Prediction):
    """Its confidence is always the student's, which decided who answers."""

    answered_by: str  # student, teacher or fallback
    students: Prediction
    note: str | None = None


@dataclass(frozen=True)
class Cascade:
    """Whatever needs token ids, such as the loss, is the student's."""

    name: str
    student: Model
    teacher: CachedModel | str  # or the fixed answer that takes a teacher's place
    threshold: float | None  # with none, the student is never trusted
    limit: int  # on the student's tokens, as at calibration

    @property
    def encoder(self) -> Encoder | None:
        return self.student.encoder

    @property
    def run(self) -> StoredRun | None:
        return self.student.run

    def identity(self) -> Any:
        teacher = self.teacher if isinstance(self.teacher, str) else self.teacher.identity()
        return [self.student.identity(), teacher, self.threshold, self.limit]

    def check(self) -> None:
        self.student.check()

    def keeps(self, confidence: float | None) -> bool:
        return confidence is not None and self.threshold is not None and confidence >= self.threshold

    def too_private(self, examples: Sequence[Example], config: Config) -> set[str]:
        """Returns the ids of the rows that no server may see. They hold what would keep a row out of training."""
        if isinstance(self.teacher, str) or not isinstance(self.teacher.model, ServedModel):
            return set()
        scrubber = Scrubber(config.data.privacy, config.device)
        prompts = [example.answered("") for example in examples if not example.is_sent_as_written]
        scrubber.expect(text for prompt in prompts for _, text in texts_of(prompt))
        return {prompt.id for prompt in prompts if scrubber.scrub(prompt).set_aside}

    @contextmanager
    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> Iterator["CascadeGenerator"]:
        with ExitStack() as stack:
            student = stack.enter_context(self.student.load(examples, self.limit, config))
            teacher = self.teacher
            yield CascadeGenerator(
                self,
                student,
                None if isinstance(teacher, str) else stack.enter_context(teacher.load(examples, 0, config)),
                config,
            )


class CascadeGenerator:
    def __init__(self, cascade: Cascade, student: Any, teacher: Any, config: Config) -> None:
        self.cascade, self.student, self.teacher, self.config = cascade, student, teacher, config
        self.token_losses = getattr(student, "token_losses", None)
        self.continue_prompts = getattr(student, "continue_prompts", None)

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        cascade, unsure = self.cascade, {}
        for answer in clocked(self.student.generate(examples, cascade.limit)):
            if cascade.keeps(answer.confidence):
                yield _routed(answer, STUDENT, answer)
            else:
                unsure[answer.id] = answer
        if isinstance(cascade.teacher, str):
            fixed = Prediction("", cascade.teacher, True, None)
            yield from (_routed(fixed, FALLBACK, answer) for answer in unsure.values())
            return
        asked = [example for example in examples if example.id in unsure]
        private = cascade.too_private(asked, self.config)
        yield from (replace(_routed(unsure[id], STUDENT, unsure[id]), note=TOO_PRIVATE) for id in private)
        for answer in self.teacher.generate([example for example in asked if example.id not in private], 0):
            yield _routed(answer, cascade.teacher.name, unsure[answer.id])


def _routed(answer: Prediction, answered_by: str, students: Prediction) -> CascadePrediction:
    """A prompt that was passed on has taken both models' time."""
    asked = [students] if answer is students else [students, answer]
    times = {name: sum(getattr(each, name) or 0 for each in asked) for name in ("seconds", "share_of_time")}
    fields: dict[str, Any] = vars(answer) | times | {"id": students.id, "confidence": students.confidence}
    return CascadePrediction(**fields, answered_by=answered_by, students=students)
