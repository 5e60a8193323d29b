"""Telling labels, which are right or wrong, from answers that can be worded in many ways."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import median

import regex

from retort.example import Example
from retort.io.files import digest
from retort.reasoning import split_reasoning
from retort.text import parsed, spaced
from retort.tokenization.replies import calls_of, with_calls

LABEL_WORDS, LABEL_CHARACTERS = 4, 60
SHORT_SHARE = 0.9
FEWEST_FOR_LABELS = 10  # rows
ROWS_SAMPLED = 1000  # to tell that answers are not labels
# The share of rows whose answer no other row has is also the chance that a new prompt's label is not among them.
SINGLE_SHARE = 0.05
MOST_NUMBERED_LABELS = 11  # as in a rating from 0 to 10
RARE_ROWS, RARE_SHARE = 5, 0.2  # a rare label has fewer rows than both this number and this share of the median
_LONG_WORD = regex.compile(r"[\p{Lu}\p{Ll}]{4,}")  # in a shorter one, a letter tells labels apart: type_a, type_b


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


def label_counts(rows: Sequence[Example]) -> dict[str, int]:
    """Returns each label with its number of rows, commonest first.

    There are none where a right answer may be worded otherwise, or may be one that no row has.
    """
    sample = rows[:ROWS_SAMPLED]
    if len(rows) < FEWEST_FOR_LABELS or not are_short(sample) or any(row.answer.get("tool_calls") for row in sample):
        return {}
    counts = Counter(map(answer_of, rows))
    are_values = len(counts) > MOST_NUMBERED_LABELS and not any(map(str.isalpha, "".join(counts)))
    is_open = list(counts.values()).count(1) > SINGLE_SHARE * len(rows)
    if len(counts) < 2 or are_values or is_open or "" in counts:
        return {}
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def teaches_only_its_answer(row: Example) -> bool:
    """Says whether nothing else in the row is trained on, such as reasoning or an earlier turn."""
    reasons = row.answer.get("reasoning_content") or split_reasoning(row.answer["content"])[0]
    return not (reasons or row.is_text or row.rejected) and len(row.turns()) == 1


def rare_labels(counts: Mapping[str, int]) -> list[str]:
    limit = min(RARE_ROWS, RARE_SHARE * median(counts.values()))
    return [label for label, count in counts.items() if count < limit]


def look_alikes(counts: Mapping[str, int]) -> list[tuple[str, str]]:
    """Returns the pairs of labels that differ only by case, spacing or one letter, each with its rarer label first."""
    by_key: dict[str, set[str]] = defaultdict(set)
    for label in counts:
        text = label.casefold().rstrip(".")
        for variant in [text, *_with_a_slip(text)]:
            by_key[regex.sub(r"[\s_]+|(?<=\p{L})-(?=\p{L})", "", variant)].add(label)
    ranked = (sorted(labels, key=lambda label: (counts[label], label)) for labels in by_key.values())
    return sorted({pair for labels in ranked for pair in combinations(labels, 2)})


def _with_a_slip(text: str) -> Iterator[str]:
    """Yields patterns that two texts share if a letter is changed, added or swapped with the next."""
    for word in _LONG_WORD.finditer(text):
        for at in range(word.start(), word.end() + 1):
            yield f"{text[:at]}\0{text[at:]}"
            if at < word.end():
                yield f"{text[:at]}\0{text[at + 1 :]}"
                yield f"{text[:at]}\1{''.join(sorted(text[at : at + 2]))}{text[at + 2 :]}"
