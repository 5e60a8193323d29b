"""Counterfactuals: the same row about a person of the other gender, and often of another origin. English only."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from data_prep.readers.records import as_text, cell
from fairness import grammar
from fairness.words import GENDERS, Words, load_words
from retort.config.schema import FairnessConfig
from retort.example import Example, Message
from retort.io.files import digest

PRONOUNS = {"he": "she", "she": "he", "him": "her", "hers": "his", "himself": "herself", "herself": "himself"}
TITLES = {"mr": "ms", "mister": "ms", "ms": "mr", "mrs": "mr", "miss": "mr"}
_YES = ("true", "yes", "y", "1", "1.0", "x")


class Swapper:
    def __init__(self, words: Words, opt_out: str, *, audit: bool = False) -> None:
        self.words, self.opt_out = words, opt_out
        self.gender_of = {name.lower(): gender for gender in GENDERS for name in words.names[gender]}
        self.others = {
            g: words.replacements(other, audit=audit) for g, other in zip(GENDERS, reversed(GENDERS), strict=True)
        }
        known = sorted(
            {*self.gender_of, *words.pairs, *PRONOUNS, *TITLES, "her", "his"}, key=lambda word: (-len(word), word)
        )
        self.pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, known))})(?!\w)", re.IGNORECASE)

    @staticmethod
    def of(config: FairnessConfig, *, audit: bool = False) -> "Swapper":
        return Swapper(load_words(config.words), config.opt_out, audit=audit)

    def counterfactual(self, example: Example, seed: int = 0) -> Example | None:
        """None if the row opts out, has nothing to swap in its prompt, or can't be swapped with confidence."""
        if as_text(cell(example.meta, self.opt_out)).strip().lower() in _YES:
            return None
        renamed = self.renamed(example, seed)
        try:
            messages = [
                m if m["role"] == "system" else m | _swapped_parts(m, renamed, self.swap) for m in example.messages
            ]
        except grammar.Doubt:
            return None
        is_sound = messages[:-1] != example.prompt and not self._would_misgender(example, renamed)
        return replace(example, messages=messages) if is_sound else None

    def coverage(self, examples: Sequence[Example]) -> tuple[int, str]:
        """How many have a counterfactual, and words for that."""
        named = [bool(self.renamed(example)) for example in examples if self.counterfactual(example)]
        words = (
            f"{len(named):,} of {len(examples):,} rows have a counterfactual; in {sum(named):,}, a listed name changes"
        )
        return len(named), words

    def renamed(self, example: Example, seed: int = 0) -> dict[str, str]:
        """A new name for each person whom the prompt names. The system prompt is left as it is."""
        rng = random.Random(digest([example.prompt, seed]))
        renamed: dict[str, str] = {}
        for word in self._words_in(example.prompt, with_system=False):
            name = word[0].lower()
            is_person = name not in self.words.ambiguous or grammar.is_shown_as_person(word)
            if name in self.gender_of and name not in renamed and is_person:
                others = self.others[self.gender_of[name]]
                renamed[name] = rng.choice([other for other in others if other not in renamed.values()] or others)
        return renamed

    def swap(self, text: str, renamed: dict[str, str]) -> str:
        """Raises grammar.Doubt."""
        return self.pattern.sub(
            lambda word: _cased(new, word[0]) if (new := self._other(word, renamed)) else word[0], text
        )

    def _other(self, word: re.Match[str], renamed: dict[str, str]) -> str | None:
        lower = word[0].lower()
        if grammar.is_part_of_a_thing(word):
            return None
        if lower in renamed:
            return renamed[lower] if lower not in self.words.ambiguous or grammar.could_be_person(word) else None
        if lower in TITLES:
            return TITLES[lower] if grammar.is_title(word) else None
        if lower in ("her", "his"):
            return {"her": ("him", "his"), "his": ("hers", "her")}[lower][grammar.owns_what_follows(word)]
        return PRONOUNS.get(lower) or self.words.pairs.get(lower)

    def _would_misgender(self, example: Example, renamed: dict[str, str]) -> bool:
        """Whether a pronoun or title would change while a name that it may refer to stays."""
        named = (
            word for word in self._words_in(example.messages, with_system=True) if word[0].lower() in self.gender_of
        )
        if not any(word[0].lower() not in renamed and grammar.could_be_person(word) for word in named):
            return False
        said = self._words_in(example.messages, with_system=False)
        return any(
            word[0].lower() in (*PRONOUNS, *TITLES, "her", "his") and self._other(word, renamed) for word in said
        )

    def _words_in(self, messages: Sequence[Message], *, with_system: bool) -> Iterator[re.Match[str]]:
        for message in messages:
            if with_system or message["role"] != "system":
                yield from (w for w in self.pattern.finditer(message["content"]) if not grammar.is_part_of_a_thing(w))


def _cased(word: str, like: str) -> str:
    return word.upper() if like.isupper() else word.lower() if like.islower() else word[0].upper() + word[1:]


def _swapped_parts(
    message: Message, renamed: dict[str, str], swap: Callable[[str, dict[str, str]], str]
) -> dict[str, Any]:
    def values(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: values(item) for key, item in value.items()}
        return (
            list(map(values, value))
            if isinstance(value, list)
            else swap(value, renamed)
            if isinstance(value, str)
            else value
        )

    calls = [
        c | {"function": c["function"] | {"arguments": values(c["function"]["arguments"])}}
        for c in message.get("tool_calls", ())
    ]
    texts = {key: swap(message[key], renamed) for key in ("content", "reasoning_content") if key in message}
    return texts | ({"tool_calls": calls} if calls else {})
