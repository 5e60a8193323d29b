"""Telling whether two alike prompts ask the same thing, or only share a passage or a template.

MinHash can't tell: a long passage outweighs the question, and a template outweighs what is filled in. So this looks at
the words that differ.
"""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq

from data_prep import dedup
from retort.example import Example
from retort.privacy.stand_ins import STAND_IN

TEMPLATE_PROMPTS = 5  # so many alike prompts are a template's, and each differs where it matters
MOST_REWORDED, REWORDED_SHARE = 3, 0.25  # words on each side, and their share of the sentences that differ
MOST_EDITS = 40  # words in all
SHORT_ANSWER, LONG_ANSWER = 3, 8  # words
MISSPELT = 0.9  # the similarity of two spellings
FILLERS = frozenset(
    "a an the please pls kindly just hi hello hey thanks thank you can could would do i my me that so um ok".split()  # noqa: SIM905
)
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\S")  # Chinese and Japanese go by characters
_SENTENCE_END = re.compile(r"[.?!:]\s|[\n。]")


@dataclass(frozen=True)
class Wording:
    typed: tuple[str, ...]  # the user's words with their punctuation
    words: tuple[str, ...]  # and without it
    vocabulary: frozenset[str]
    letters: str
    sentences: frozenset[str]
    setting: str  # the system prompt and the tools' results
    answer: tuple[str, ...]

    @staticmethod
    def of(example: Example) -> "Wording":
        said, setting = (
            "\n\n".join(message["content"] for message in example.prompt if message["role"] in roles)
            for roles in (("user",), ("system", "tool"))
        )
        calls = [str(call["function"]) for call in example.answer.get("tool_calls", ())]
        answer = dedup.folded(" ".join([example.answer["content"], *calls]))
        words = tuple(_WORD.findall(asked := dedup.folded(said)))
        return Wording(
            typed=tuple(_WORD.findall(STAND_IN.sub("@", said.casefold()))),
            words=words,
            vocabulary=frozenset(words),
            letters=dedup.letters(asked),
            sentences=frozenset(map(dedup.folded, _SENTENCE_END.split(said))),
            setting=dedup.folded(setting),
            answer=tuple(_WORD.findall(answer)),
        )


def is_near_duplicate(first: Wording, second: Wording, alike_prompts: int) -> bool:
    """Takes two of a group of `alike_prompts` distinct prompts that were found alike."""
    is_template = alike_prompts >= TEMPLATE_PROMPTS
    same_answer = bool(first.answer) and first.answer == second.answer
    if first.setting and second.setting and first.setting != second.setting and (is_template or not same_answer):
        return False
    if not same_answer and all(0 < len(row.answer) <= SHORT_ANSWER for row in (first, second)):
        return first.typed == second.typed  # any other difference may be what changes the label
    if first.words == second.words or (same_answer and not is_template and first.letters == second.letters):
        return True
    changed, is_reworded = first.vocabulary ^ second.vocabulary, same_answer and not is_template
    # Another number is another case, unless a long answer is the same for both, as with two tickets' numbers.
    numbers_matter = not is_reworded or len(first.answer) < LONG_ANSWER
    if len(changed) > MOST_EDITS or (numbers_matter and _has_digits("".join(changed))):
        return False
    edits = [edit for edit in _edits(first.words, second.words) if not _is_slight(*edit)]
    removed, added = (sum(len(edit[side]) for edit in edits) for side in (0, 1))
    if not is_reworded or max(removed, added) > MOST_REWORDED:
        return not edits
    differing = len(_WORD.findall(" ".join(first.sentences ^ second.sentences)))
    return not (removed and added) or removed + added <= REWORDED_SHARE * differing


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
