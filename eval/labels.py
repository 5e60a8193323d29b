"""Telling labels, which are right or wrong, from answers that can be worded in many ways."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from eval.metrics.json_values import parsed
from eval.metrics.reference import spaced
from retort.example import Example
from retort.io.files import digest
from retort.reasoning import split_reasoning
from retort.tokenization.replies import calls_of, with_calls

LABEL_WORDS, LABEL_CHARACTERS = 4, 60
SHORT_SHARE = 0.9


def answer_of(example: Example) -> str:
    return with_calls(split_reasoning(example.answer["content"])[1], calls_of(example.answer))


def is_short(answer: str) -> bool:
    """In a script with no spaces, two characters count as a word."""
    words = (len(answer.split()) + len(spaced(answer).split())) / 2
    return len(answer) <= LABEL_CHARACTERS and words <= LABEL_WORDS and not is_json(answer)


def is_json(answer: str) -> bool:
    return isinstance(parsed(answer), dict | list)


def are_short(examples: Sequence[Example]) -> bool:
    return sum(is_short(answer_of(example)) for example in examples) >= SHORT_SHARE * len(examples)


def recurring(examples: Iterable[Example]) -> set[str]:
    """Returns the answers that more than one prompt has."""
    prompts: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        if len(known := prompts[answer_of(example)]) < 2:
            known.add(digest(example.prompt))
    return {answer for answer, known in prompts.items() if len(known) > 1}
