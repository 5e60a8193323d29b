"""Golden rules: what an answer must and must not say. They come from the gate and from each row's columns."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cache
from typing import Any

import yaml

from data_prep.readers.records import BadRow, as_text, cell, column_key, parse_json
from eval.metrics.definition import Outcome, Score, Unfit, listed, metric
from retort.config.schema import Config, Gate
from retort.errors import InputError, suggest
from retort.io.files import read_users_text
from retort.text import spaced
from retort.tokenization.replies import with_calls

REGEX = "re:"
_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")  # noqa: RUF001
PHRASES = ("when_says", "must_include", "must_include_any", "must_not_include")
_LOOKS_LIKE_A_RULE = re.compile(r"(must|should)_|forbidden|banned|(max|min)_(char|len|word)")
_LATIN = "a-z\xe0-\u024f"


@dataclass(frozen=True, repr=False)
class Rule:
    name: str = ""
    when_says: tuple[str, ...] = ()  # the rest applies only if the answer says one of these
    must_include: tuple[str, ...] = ()
    must_not_include: tuple[str, ...] = ()
    min_words: int | None = None
    max_words: int | None = None
    max_characters: int | None = None
    must_include_any: tuple[str, ...] = ()

    def __repr__(self) -> str:
        """Stored fingerprints hold this, so a key that the first release lacked shows only once it is set."""
        shown = {key: value for key, value in vars(self).items() if value or key != "must_include_any"}
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def failures(self, answer: str) -> list[str]:
        if self.when_says and not any(_says(answer, phrase) for phrase in self.when_says):
            return []
        count = sum(any(map(str.isalnum, word)) for word in spaced(answer.replace("’", "'")).split())
        broken = [f'must include "{phrase}"' for phrase in self.must_include if not _says(answer, phrase)]
        if self.must_include_any and not any(_says(answer, phrase) for phrase in self.must_include_any):
            broken.append("must include " + " or ".join(f'"{phrase}"' for phrase in self.must_include_any))
        broken += [f'must not include "{phrase}"' for phrase in self.must_not_include if _says(answer, phrase)]
        broken += [f"at least {self.min_words} words"] * (count < (self.min_words or 0))
        broken += [f"at most {self.max_words} words"] * (self.max_words is not None and count > self.max_words)
        if self.max_characters is not None and len(answer) > self.max_characters:
            broken.append(f"at most {self.max_characters} characters")
        condition = f'when it says "{self.when_says[0]}", ' if self.when_says else ""
        return [self.name] if broken and self.name else [condition + what for what in broken]


KEYS = tuple(field.name for field in fields(Rule))
COLUMNS = tuple(key for key in KEYS if key != "name")


def _gate_rules(gate: Gate, _: Config) -> list[Rule]:
    found = []
    for entry in gate.rules:
        try:
            # Every value stays text, so that 2.10 and no are the phrases that they look like.
            given = yaml.load(read_users_text("rules", entry), yaml.BaseLoader) if isinstance(entry, str) else entry
            if not isinstance(entry, str) and not all(isinstance(phrase, str) for phrase in _phrases(entry)):
                raise Unfit("has a phrase that YAML read as a number or a boolean; put it in quotes")
            found += parse_rules(given)
        except yaml.YAMLError as error:
            raise InputError(f"{entry} is not valid YAML: {' '.join(str(error).split())}") from error
        except Unfit as problem:
            raise InputError(f"{entry if isinstance(entry, str) else 'it'} {problem}.") from problem
    return found


@metric(binary=True, options=("rules",), setup=_gate_rules)
def rules(outcome: Outcome, shared: Sequence[Rule]) -> Score:
    if not (applying := [*shared, *_row_rules(outcome.meta)]):
        raise Unfit(f"has no rule. Give it one of the columns {', '.join(COLUMNS[1:])}, or give the gate rules")
    answer = with_calls(outcome.answer, outcome.calls)
    reasons = tuple(dict.fromkeys(failure for rule in applying for failure in rule.failures(answer)))
    return Score(not reasons, reasons)


def _row_rules(meta: dict[str, Any]) -> list[Rule]:
    for name in map(column_key, meta):  # a misspelt column would be a rule that never fails
        close = get_close_matches(name, COLUMNS[1:], n=1, cutoff=0.85)
        if name not in COLUMNS and (close or _LOOKS_LIKE_A_RULE.match(name)):
            raise Unfit(f"has a column {name}, which is not a rule. {suggest(name, COLUMNS[1:]).rstrip('.')}")
    own = {key: value for key in COLUMNS if listed(value := cell(meta, key))}
    more = cell(meta, "rules") or []
    try:
        more = parse_json(more) if isinstance(more, str) else more
    except BadRow as problem:
        raise Unfit("has a column rules that is not valid JSON") from problem
    return (parse_rules(own) if own.keys() - {"when_says"} else []) + (parse_rules(more) if more else [])


def parse_rules(given: Any) -> list[Rule]:
    entries = given if isinstance(given, list) else [given]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise Unfit("must list rules such as {must_include: refund}")
    return [_rule({column_key(str(key)): value for key, value in entry.items()}) for entry in entries]


def _rule(given: dict[str, Any]) -> Rule:
    settings: dict[str, Any] = {}
    for key, value in given.items():
        if key not in KEYS:
            raise Unfit(f"has a rule with the key {key}. {suggest(key, KEYS).rstrip('.')}")
        if not (texts := listed(value)):
            continue
        if key.startswith(("min", "max")):
            if not re.fullmatch(r"\d{1,9}(\.0+)?", as_text(value).strip(), re.ASCII):
                raise Unfit(f"has a {key} that is not a whole number")
            settings[key] = int(float(texts[0]))
        else:
            settings[key] = texts[0] if key == "name" else _phrase_list(key, value)
    if not settings.keys() - {"name", "when_says"}:
        raise Unfit(f"has a rule that asks for nothing: {json.dumps(given, ensure_ascii=False)[:80]}")
    return Rule(**settings)


def _phrases(entry: dict[str, Any]) -> Iterator[Any]:
    for value in (entry.get(key, []) for key in PHRASES):
        yield from value if isinstance(value, list) else [value]


def _phrase_list(key: str, value: Any) -> tuple[str, ...]:
    """Several phrases taken for one would never match, and so never fail an answer."""
    phrases = listed(value)
    if isinstance(value, str) and phrases == [value.strip()] and not phrases[0].startswith(REGEX):
        phrases = listed(value.splitlines())
        if key != "must_include" and any(re.search(r"[,;](?!\d)|\|", phrase) for phrase in phrases):
            raise Unfit(f'has a {key} that may be one phrase or several. Write ["a, b"] for one, or ["a", "b"]')
    for phrase in phrases:
        _pattern(phrase)
    return tuple(phrases)


def _says(answer: str, phrase: str) -> bool:
    return bool(_pattern(phrase).search(answer if phrase.startswith(REGEX) else _folded(answer)))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN_QUOTES).split())


@cache
def _pattern(phrase: str) -> re.Pattern[str]:
    """A phrase starts at a word's start and may have any ending, but a number matches only whole."""
    if phrase.startswith(REGEX):
        try:
            return re.compile(phrase.removeprefix(REGEX), re.IGNORECASE)
        except re.error as error:
            raise Unfit(f"has a pattern that can't be compiled: {error}") from error
    text = _folded(phrase)
    before = r"(?<!\d)(?<!\d[.,])" if text[:1].isdigit() else f"(?<![{_LATIN}])" * bool(re.match(f"[{_LATIN}]", text))
    return re.compile(before + re.escape(text) + r"(?![.,]?\d)" * text[-1:].isdigit())
