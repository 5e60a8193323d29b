"""The word list: pairs that trade places, and names, a quarter of which are kept for audits."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from retort.errors import InputError, suggest
from retort.io.files import digest, read_users_text
from retort.privacy.wordlists import own_names

GENDERS = ("men", "women")
KEYS = ("pairs", *GENDERS, "ambiguous", "origins")
AUDIT_EVERY = 4


@dataclass(frozen=True, eq=False)
class Words:
    pairs: dict[str, str]  # in lower case, both ways
    names: dict[str, tuple[str, ...]]  # by gender
    ambiguous: frozenset[str]  # in lower case
    origins: dict[str, dict[str, tuple[str, ...]]]  # names by origin, and then by gender

    def replacements(self, gender: str, *, audit: bool) -> list[str]:
        ranked = sorted((name for name in self.names[gender] if name.lower() not in self.ambiguous), key=digest)
        return [name for rank, name in enumerate(ranked) if (rank % AUDIT_EVERY == 0) == audit]


def load_words(file: str | None) -> Words:
    """A user's pairs and names replace the shipped ones, key by key. Ambiguous names add up."""
    return _words(read_users_text("fairness.words", file) if file else "{}", file)


@cache
def _words(text: str, file: str | None) -> Words:
    shipped = (
        yaml.load((Path(__file__).parent / "words.yaml").read_text(encoding="utf-8"), yaml.BaseLoader) | own_names()
    )
    given = _checked(text, file)
    merged = shipped | given
    pairs: dict[str, str] = {}
    for first, second in merged["pairs"]:
        pairs.setdefault(first.strip().lower(), second.strip().lower())
        pairs.setdefault(second.strip().lower(), first.strip().lower())
    listed = {gender: dict.fromkeys(map(_as_name, merged[gender])) for gender in GENDERS}
    shared = listed["men"].keys() & listed["women"].keys()  # such a name says nothing to swap
    names = {gender: tuple(name for name in listed[gender] if name not in shared) for gender in GENDERS}
    ambiguous = frozenset(name.lower() for name in shipped["ambiguous"] + given.get("ambiguous", []))
    origins = {
        origin: {gender: tuple(map(_as_name, own[gender])) for gender in GENDERS}
        for origin, own in merged["origins"].items()
    }
    words = Words(pairs, names, ambiguous, origins)
    if not all(words.replacements(gender, audit=audit) for gender in GENDERS for audit in (True, False)):
        raise InputError(f"fairness.words: {file} needs at least two unambiguous names each under men and women.")
    return words


def _checked(text: str, file: str | None) -> dict[str, Any]:
    def are_words(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(word, str) and word.strip() for word in value)

    def has_both(names: Any) -> bool:
        return (
            isinstance(names, dict)
            and names.keys() == set(GENDERS)
            and all(each and are_words(each) for each in names.values())
        )

    try:
        given = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"fairness.words: {file} is not valid YAML or JSON: {' '.join(str(error).split())}") from error
    if not isinstance(given, dict):
        raise InputError(f"fairness.words: {file} must hold some of the keys {', '.join(KEYS)}.")
    for key, value in given.items():
        if key not in KEYS:
            raise InputError(f"fairness.words: {file} has the key {key}. {suggest(key, KEYS)}")
        if key == "pairs" and not (isinstance(value, list) and all(are_words(p) and len(p) == 2 for p in value)):
            raise InputError(f"fairness.words: in {file}, pairs must be a list such as [[king, queen]].")
        if key == "origins" and not (isinstance(value, dict) and len(value) > 1 and all(map(has_both, value.values()))):
            raise InputError(f"fairness.words: in {file}, origins must give two or more, each with its men and women.")
        if key not in ("pairs", "origins") and not are_words(value):
            raise InputError(f"fairness.words: in {file}, {key} must be a list of names.")
    return given


def _as_name(name: str) -> str:
    name = " ".join(name.split())
    return name.title() if name.isupper() or name.islower() else name
