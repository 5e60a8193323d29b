"""Telling whether two alike prompts ask the same thing, or only share a passage or a template.

MinHash can't tell: a long passage outweighs the question, and a template outweighs what is filled in. So this looks at
the words that differ.
"""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq

from data_prep import twins
from retort.example import Example

TEMPLATE_PROMPTS = 5  # so many alike prompts are a template's, and each differs where it matters
REWORDED = 3  # words on each side
MOST_EDITS = 40  # words in all
SHORT_ANSWER, LONG_ANSWER = 3, 8  # words
MISSPELT = 0.8  # the similarity of two spellings
FILLERS = frozenset(
    "a an the please pls kindly just hi hello hey thanks thank you can could would do i my me that so um ok".split()  # noqa: SIM905
)
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\S")  # Chinese and Japanese go by characters


@dataclass(frozen=True)
class Wording:
    words: tuple[str, ...]  # the user's
    vocabulary: frozenset[str]
    setting: str  # the system prompt and the tools' results
    answer: tuple[str, ...]

    @staticmethod
    def of(example: Example) -> "Wording":
        words = tuple(_WORD.findall(twins.asked(example, with_system=False)))
        setting = "\n".join(m["content"] for m in example.prompt if m["role"] in ("system", "tool"))
        calls = [call["function"] for call in example.answer.get("tool_calls", ())]
        answer = " ".join([example.answer["content"], *map(str, calls)])
        return Wording(words, frozenset(words), twins.folded(setting), tuple(_WORD.findall(twins.folded(answer))))


def is_near_duplicate(first: Wording, second: Wording, alike_prompts: int) -> bool:
    """Takes two of a group of `alike_prompts` distinct prompts that MinHash found alike."""
    is_template = alike_prompts >= TEMPLATE_PROMPTS
    same_answer = bool(first.answer) and first.answer == second.answer
    if first.setting and second.setting and first.setting != second.setting and (is_template or not same_answer):
        return False
    if first.words == second.words:
        return True
    if not same_answer and all(0 < len(row.answer) <= SHORT_ANSWER for row in (first, second)):
        return False  # whatever differs, it changes the label
    changed = first.vocabulary ^ second.vocabulary
    is_reworded = same_answer and not is_template
    if len(changed) > MOST_EDITS or (not is_reworded and _has_digits("".join(changed))):
        return False
    edits = [edit for edit in _edits(first.words, second.words) if not _is_slight(*edit)]
    longest = max(sum(len(edit[side]) for edit in edits) for side in (0, 1))
    return not edits or (is_reworded and (longest <= REWORDED or len(first.answer) >= LONG_ANSWER))


def _edits(first: tuple[str, ...], second: tuple[str, ...]) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    for _ in range(2):  # trimming both ends spares the slow comparison most of a passage
        shared = sum(1 for _ in takewhile(bool, map(eq, first, second)))
        first, second = first[shared:][::-1], second[shared:][::-1]
    changes = SequenceMatcher(None, first, second).get_opcodes()
    return [(first[a:b], second[c:d]) for kind, a, b, c, d in changes if kind != "equal"]


def _is_slight(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Says whether an edit is only politeness or spelling."""
    old, new = ("".join(word for word in words if word not in FILLERS) for words in (first, second))
    return old == new or (not _has_digits(old + new) and SequenceMatcher(None, old, new).ratio() >= MISSPELT)


def _has_digits(text: str) -> bool:
    return bool(re.search(r"\d", text))
