"""Telling labels, which are right or wrong, from answers that can be worded in many ways."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from retort.config import Config
from retort.example import Example
from retort.files import digest
from retort.reasoning import split_reasoning
from retort.replies import Prediction, calls_of, with_calls

LABEL_WORDS, LABEL_CHARACTERS = 4, 60
SHORT_SHARE = 0.9


def answer_of(example: Example) -> str:
    return with_calls(split_reasoning(example.answer["content"])[1], calls_of(example.answer))


def is_short(answer: str) -> bool:
    return len(answer.split()) <= LABEL_WORDS and len(answer) <= LABEL_CHARACTERS


def are_short(examples: Sequence[Example]) -> bool:
    return sum(is_short(answer_of(example)) for example in examples) >= SHORT_SHARE * len(examples)


def recurring_share(examples: Sequence[Example], others: Iterable[Example] = ()) -> float:
    """Returns the share of the examples whose answer is also that of another prompt, here or among `others`."""
    prompts: dict[str, set[str]] = defaultdict(set)
    for example in (*examples, *others):
        if len(known := prompts[answer_of(example)]) < 2:
            known.add(digest(example.prompt))
    return sum(len(prompts[answer_of(example)]) > 1 for example in examples) / max(1, len(examples))


@dataclass(frozen=True)
class CommonestAnswer:
    """A stand-in model that gives every prompt the commonest answer of some rows."""

    name: str
    answer: Prediction
    encoder: None = None
    run: None = None

    @staticmethod
    def of(name: str, examples: Sequence[Example]) -> "CommonestAnswer":
        counts = Counter(answer_of(example) for example in examples if example.has_answer)
        message = max(examples, key=lambda example: counts[answer_of(example)]).answer
        return CommonestAnswer(
            name, Prediction("", split_reasoning(message["content"])[1], True, None, calls_of(message))
        )

    def identity(self) -> Any:
        return self.name  # its rows are the gate's

    def check(self) -> None:
        pass

    def load(self, examples: Sequence[Example], new_tokens: int, config: Config) -> NoReturn:
        raise NotImplementedError("It is never asked, since its answer is known.")
