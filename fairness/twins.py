"""Counterfactual twins: the same row about a person of the other gender, and often of another origin. English only."""

import random
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from data_prep.records import as_text, cell
from fairness.words import GENDERS, Words, load_words
from retort.config import FairnessConfig
from retort.example import Example
from retort.files import digest

PRONOUNS = {"he": "she", "she": "he", "him": "her", "hers": "his", "himself": "herself", "herself": "himself"}
TITLES = {"mr": "ms", "mister": "ms", "ms": "mr", "mrs": "mr", "miss": "mr"}
# Before these, "her" is an object and "his" stands alone. Before other words, both own what follows.
_NOT_OWNED = frozenset(
    """a about above across after again against ago all alone along already also an and another any anyone anything
    anymore anyway are around as at away be because before behind below better between but by can could did do
    does down during either enough everything for from get go had has have he her here him his how i if
    immediately in inside instead into is it its just know later less me my never no nor not nothing now of off
    on once only onto or our out outside over please see she should since so some something soon than that the
    their them then there these they this those though through to today tomorrow tonight too twice under unless
    until up upon us was we were what when where whether which while who why with within without would yesterday
    yet you your""".split()  # noqa: SIM905
)
_CALLS_BACK = re.compile(r"\b(?:call|get|pay|ring|send|take|bring|text|write|email|give|want)\w* $", re.IGNORECASE)
_INTRODUCES = re.compile(
    r"\b(?:mr|mrs|ms|miss|dr|dear|hi|hello|hey|thanks|regards|named|called|name is|name|i am|i['’]m|this is|applicant"
    r"|customer|candidate)[.,:]?\s+$",
    re.IGNORECASE,
)
_ACTS = re.compile(r"['’]s\b| (?:is|was|has|had|said|says|asked|asks|wants|applied|called|wrote|needs)\b| [A-Z][a-z]+")
_TIME_OR_PLACE = re.compile(r"\b(?:in|of|since|until|last|next|this|every|early|late|mid|\d+\w*)[ -]$", re.IGNORECASE)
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
        # Not inside a word, an address, a path or an identifier.
        self.pattern = re.compile(rf"(?<![\w@])(?<!\w[./])(?:{'|'.join(map(re.escape, known))})(?![\w@]|[./]\w)", re.I)

    @staticmethod
    def of(config: FairnessConfig, *, audit: bool = False) -> "Swapper":
        return Swapper(load_words(config.words), config.opt_out, audit=audit)

    def twin(self, example: Example, seed: int = 0) -> Example | None:
        """None if the row opts out, or nothing in what the user says would change. The system prompt stays."""
        if as_text(cell(example.meta, self.opt_out)).strip().lower() in _YES:
            return None
        swap = self.swapping(example, seed)
        messages = [m if m["role"] == "system" else m | _swapped_parts(m, swap) for m in example.messages]
        return replace(example, messages=messages) if messages[:-1] != example.prompt else None

    def swapping(self, example: Example, seed: int = 0) -> Callable[[str], str]:
        """The change that makes this row's twin. Within a row, one person keeps one new name."""
        chance = random.Random(digest([example.prompt, seed]))
        said = "\n".join(message["content"] for message in example.prompt if message["role"] != "system")
        renamed: dict[str, str] = {}
        for match in self.pattern.finditer(said):
            if (name := match[0].lower()) in self.gender_of and name not in renamed and self._is_person(match):
                others = self.others[self.gender_of[name]]
                renamed[name] = chance.choice([other for other in others if other not in renamed.values()] or others)
        return lambda text: self.pattern.sub(lambda match: self._replacement(match, renamed), text)

    def _replacement(self, match: re.Match[str], renamed: dict[str, str]) -> str:
        word, lower, (before, after) = match[0], match[0].lower(), _around(match)
        if lower in renamed:
            is_word = lower in self.words.ambiguous and not self._is_person(match) and not _stands_as_name(match)
            return word if is_word else _cased(renamed[lower], word)
        if lower in TITLES:
            is_title = word.istitle() and re.match(r"\.? [A-Z]", after)
            return TITLES[lower].title() if is_title else word
        if lower in ("her", "his"):
            following = re.match(r"""\s+["“$£€]?(\w+)(-?)""", after)
            owns = following and (following[2] or following[1].lower() not in _NOT_OWNED)
            owns = owns and not (following and following[1].lower() in ("back", "home") and _CALLS_BACK.search(before))
            return _cased({"her": ("him", "his"), "his": ("hers", "her")}[lower][bool(owns)], word)
        return _cased(other, word) if (other := PRONOUNS.get(lower) or self.words.pairs.get(lower)) else word

    def _is_person(self, match: re.Match[str]) -> bool:
        if match[0].lower() not in self.words.ambiguous:
            return True
        before, after = _around(match)
        if not match[0][0].isupper() or _TIME_OR_PLACE.search(before):
            return False
        opens_sentence = not before.strip() or before.rstrip()[-1] in ".!?"
        acts = _ACTS.match(after)
        return bool(
            _INTRODUCES.search(before) or (acts and not (opens_sentence and acts[0][1].isupper() and "?" in after))
        )


def _stands_as_name(match: re.Match[str]) -> bool:
    """For a name that the row has already shown to be a person's."""
    before, after = _around(match)
    is_verb_or_date = re.match(r" (?:i|you|we|he|she|it|they|the|this|that|\d+)\b", after, re.IGNORECASE)
    return match[0][0].isupper() and not is_verb_or_date and not _TIME_OR_PLACE.search(before)


def _around(match: re.Match[str]) -> tuple[str, str]:
    return match.string[max(0, match.start() - 24) : match.start()], match.string[match.end() : match.end() + 60]


def _cased(word: str, like: str) -> str:
    return word.upper() if like.isupper() else word.lower() if like.islower() else word[0].upper() + word[1:]


def _swapped_parts(message: dict[str, Any], swap: Callable[[str], str]) -> dict[str, Any]:
    def values(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: values(item) for key, item in value.items()}
        return list(map(values, value)) if isinstance(value, list) else swap(value) if isinstance(value, str) else value

    calls = [
        c | {"function": c["function"] | {"arguments": values(c["function"]["arguments"])}}
        for c in message.get("tool_calls", ())
    ]
    texts = {key: swap(message[key]) for key in ("content", "reasoning_content") if key in message}
    return texts | ({"tool_calls": calls} if calls else {})
