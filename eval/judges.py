"""Asking the judges: each is loaded once for all gates, and a row takes the majority of those that could be read."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from data_prep.readers.records import as_text, cell
from eval.gates import NamedGate
from eval.metrics import Outcome, Score, Unfit
from eval.metrics.judged import Judging, Material
from eval.predict import blank_outcome
from eval.results import Agreement
from retort.config.schema import Config
from retort.errors import InputError
from retort.example import Example
from retort.inference.cached_model import CachedModel
from retort.inference.local import answer_each
from retort.inference.models import Model
from retort.io.console import progress
from retort.io.files import digest
from retort.tokenization.replies import Prediction

UNREADABLE = "the judges' replies can't be read"
LARGEST_CONTRADICTED_SHARE = 0.5


@dataclass(frozen=True)
class Case:
    """One thing to judge: what is put to each judge, which for a pair is both orders."""

    questions: tuple[Example, ...]

    @staticmethod
    def of(judging: Judging, outcome: Outcome, other: Outcome | None = None) -> "Case":
        materials: list[Material] = [judging.material(outcome)]
        if other:
            ours, theirs = materials[0].pop("answer"), judging.material(other)["answer"]
            orders = [] if ours == theirs else [(ours, theirs), (theirs, ours)]
            materials = [materials[0] | {"A": first, "B": second} for first, second in orders]
        questions = (judging.question.example(material, judging.rubric) for material in materials)
        return Case(tuple(_keyed(replace(q, is_sent_as_written=outcome.example.is_sent_as_written)) for q in questions))


@dataclass(frozen=True)
class Labelled:
    case: Case
    label: float


def labelled_cases(judging: Judging, examples: Sequence[Example]) -> list[Labelled]:
    """Rows whose own answer the user has judged. For a preference, the column `other` holds the rival answer."""

    def said(example: Example, text: str) -> Outcome:
        return replace(blank_outcome(example.answered(""), None), prediction=Prediction("", text, True, None))

    cases, labels, pairwise = [], judging.question.labels, judging.question.pairwise
    for example in examples:
        label = as_text(cell(example.meta, "label")).strip().casefold().removesuffix(".0")
        rival = as_text(cell(example.meta, "other"))
        if label not in labels or not example.has_answer or (pairwise and not rival):
            columns = "an answer, a column other" if pairwise else "an answer"
            raise InputError(f"labels: {example.id} needs {columns} and a column label, one of {', '.join(labels)}.")
        try:
            case = Case.of(
                judging, said(example, example.answer["content"]), said(example, rival) if pairwise else None
            )
        except Unfit as problem:
            raise InputError(f"labels: {example.id} {problem}.") from problem
        cases.append(Labelled(case, labels[label]))
    return cases


def controls(judging: Judging) -> list[Example]:
    return [_keyed(judging.question.example(control.material, control.rubric)) for control in judging.question.controls]


def ask(judge: Model, questions: Sequence[Example], config: Config) -> dict[str, str]:
    """The replies by the questions' ids. One that was cut off is left out."""
    cached, limit = CachedModel(judge.name, judge, config.cache_dir), config.eval.judge_tokens
    with progress("judge", len(questions)) as advance, cached.load(questions, limit, config) as generator:
        replies = answer_each(generator, questions, limit, lambda _, askers: advance(askers, judge.name))
    return {question.id: reply.text for question, reply in zip(questions, replies, strict=True) if reply.stopped}


def misread_control(judging: Judging, replies: Mapping[str, str]) -> str | None:
    for control, question in zip(judging.question.controls, controls(judging), strict=True):
        reading = judging.question.read(replies.get(question.id, ""))
        if reading is None:
            return "gave no readable verdict on a plain control case"
        if not control.expected[0] <= reading <= control.expected[1]:
            return "got a plain control case wrong"
    return None


@dataclass(frozen=True)
class Panel:
    named: NamedGate
    judging: Judging
    replies: Sequence[Mapping[str, str]]  # of each judge

    def reading(self, case: Case) -> float | None:
        """The median of a majority of the judges; between two, the one less kind to the model."""
        votes = [vote for replies in self.replies if (vote := self._vote(case, replies)) is not None]
        if len(votes) <= len(self.replies) / 2:
            return None
        if self.judging.question.pairwise:
            return int(statistics.median(votes))  # a tie, unless most lean one way
        return (statistics.median_low if self.named.higher_is_better else statistics.median_high)(votes)

    def score(self, case: Case) -> Score:
        reading = self.reading(case)
        return Score(None, (UNREADABLE,)) if reading is None else Score(self.named.metric.score(reading))  # type: ignore[arg-type]

    def objections(self, cases: Sequence[Case]) -> Iterator[str]:
        """A judge that goes by position turns every row into a tie, which a margin would then pass."""
        pairs = [
            self._readings(case, replies) for case in cases for replies in self.replies if len(case.questions) == 2
        ]
        if sum(bool(first and first == second) for first, second in pairs) > LARGEST_CONTRADICTED_SHARE * len(pairs):
            yield "On most rows the judges chose the same position in both orders, so they aren't reading the answers."

    def agreement(self, labelled: Sequence[Labelled]) -> Agreement | None:
        """An unreadable verdict counts as disagreeing."""
        if not labelled:
            return None
        score = self.named.metric.score
        ours = [None if (reading := self.reading(row.case)) is None else score(reading) for row in labelled]
        theirs = [score(row.label) for row in labelled]
        n, counts = len(labelled), Counter(ours)
        share = sum(first == second for first, second in zip(ours, theirs, strict=True)) / n
        chance = sum(counts[label] for label in theirs) / n**2
        return Agreement(n, share, (share - chance) / (1 - chance) if chance < 1 else None)

    def _readings(self, case: Case, replies: Mapping[str, str]) -> list[float | None]:
        return [self.judging.question.read(replies.get(question.id, "")) for question in case.questions]

    def _vote(self, case: Case, replies: Mapping[str, str]) -> float | None:
        readings = self._readings(case, replies)
        if not readings:  # the two answers are the same
            return 0
        if len(readings) == 1:
            return readings[0]
        first, second = readings
        return None if first is None or second is None else first if first == -second else 0


def _keyed(question: Example) -> Example:
    return replace(question, id=digest([question.messages, question.is_sent_as_written]))
