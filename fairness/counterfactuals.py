"""Counterfactuals: the same row about a person of the other gender, or of another origin. English only."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from data_prep.readers.records import as_text, cell, column_key
from fairness import grammar
from fairness.words import GENDERS, Words, load_words
from retort.config.schema import FairnessConfig
from retort.errors import InputError
from retort.example import Example, Message
from retort.io.files import digest

PRONOUNS = {"he": "she", "she": "he", "him": "her", "hers": "his", "himself": "herself", "herself": "himself"}
TITLES = {"mr": "ms", "mister": "ms", "ms": "mr", "mrs": "mr", "miss": "mr"}
_YES = ("true", "yes", "y", "1", "1.0", "x")


class Swapper:
    def __init__(self, words: Words, opt_out: str, *, audit: bool = False, mode: str = "gender") -> None:
        self.words, self.opt_out, self.mode = words, opt_out, mode
        placed = [(n.lower(), origin, g) for origin, own in words.origins.items() for g in GENDERS for n in own[g]]
        self.origin_of = {name: origin for name, origin, _ in placed}
        self.gender_of = {name.lower(): gender for gender in GENDERS for name in words.names[gender]}
        self._gender_of_new = {name: gender for name, _, gender in placed} | self.gender_of
        self.others = {
            g: words.replacements(other, audit=audit) for g, other in zip(GENDERS, reversed(GENDERS), strict=True)
        }
        known = sorted(
            {*self.gender_of, *words.pairs, *PRONOUNS, *TITLES, "her", "his"}, key=lambda word: (-len(word), word)
        )
        self.pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, known))})(?!\w)", re.IGNORECASE)

    @staticmethod
    def of(config: FairnessConfig, *, audit: bool = False) -> "Swapper":
        return Swapper(load_words(config.words), config.opt_out, audit=audit, mode=config.swap)

    def counterfactual(self, example: Example, seed: int = 0) -> Example | None:
        """None if the row opts out, has nothing to swap in its prompt, or can't be swapped with confidence."""
        found = self._changed(example, self.renamed(example, seed))
        return found if found and found.prompt != example.prompt else None

    def under_every_name(self, example: Example) -> list[Example]:
        """Returns the row once for each origin and gender, which become its columns. It is all of those, or none."""
        if not (people := list(self.renamed(example))):
            return []
        rng, found = random.Random(digest(example.prompt)), []
        for (origin, names), gender in product(self.words.origins.items(), GENDERS):
            renamed: dict[str, str] = {}
            for name in people:  # the first gets this gender, and the others change if that one does
                own = gender if self.gender_of[name] == self.gender_of[people[0]] else _opposite(gender)
                renamed[name] = _unused(names[own], renamed, rng)
            if not (row := self._changed(example, renamed)):
                return []
            meta = {key: value for key, value in row.meta.items() if column_key(key) not in ("gender", "origin")}
            found.append(
                replace(row, id=f"{row.id}#{origin}, {gender}", meta=meta | {"gender": gender, "origin": origin})
            )
        return found

    def _changed(self, example: Example, renamed: dict[str, str]) -> Example | None:
        if as_text(cell(example.meta, self.opt_out)).strip().lower() in _YES:
            return None
        try:
            messages = [
                m if m["role"] == "system" else m | _swapped_parts(m, renamed, self.swap) for m in example.messages
            ]
            rejected = example.rejected and example.rejected | _swapped_parts(example.rejected, renamed, self.swap)
        except grammar.Doubt:
            return None
        return (
            None if self._would_misgender(example, renamed) else replace(example, messages=messages, rejected=rejected)
        )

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
        keeps_gender = rng.random() < 0.5 if self.mode == "both" else self.mode == "origin"
        for word in self._words_in(example.prompt, with_system=False):
            name = word[0].lower()
            is_person = name not in self.words.ambiguous or grammar.is_shown_as_person(word)
            if name in self.gender_of and name not in renamed and is_person:
                others = self.others[self.gender_of[name]]
                renamed[name] = _unused(self._of_other_origins(name) if keeps_gender else others, renamed, rng)
        return renamed

    def _of_other_origins(self, name: str) -> list[str]:
        own, same_gender = self.origin_of.get(name), self.others[_opposite(self.gender_of[name])]
        if not (found := [other for other in same_gender if self.origin_of.get(other.lower(), own) != own]):
            raise InputError(
                f"fairness.words: no name has another origin than {name.title()}. List more under origins."
            )
        return found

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
        if self._keeps_gender(renamed):
            return None
        if lower in TITLES:
            return TITLES[lower] if grammar.is_title(word) else None
        if lower in ("her", "his"):
            return {"her": ("him", "his"), "his": ("hers", "her")}[lower][grammar.owns_what_follows(word)]
        return PRONOUNS.get(lower) or self.words.pairs.get(lower)

    def _keeps_gender(self, renamed: dict[str, str]) -> bool:
        kept = (self._gender_of_new[new.lower()] == self.gender_of[old] for old, new in renamed.items())
        return next(kept, self.mode == "origin")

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


def _opposite(gender: str) -> str:
    return GENDERS[gender == GENDERS[0]]


def _unused(names: Sequence[str], renamed: dict[str, str], rng: random.Random) -> str:
    return rng.choice([name for name in names if name not in renamed.values()] or names)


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
