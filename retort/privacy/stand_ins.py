"""Stand-ins: natural values that belong to no one, written as the real ones were."""

import calendar
import random
import re
import string
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date
from functools import cache
from itertools import count, product

from retort.privacy import dates
from retort.privacy.internet import RESERVED_DOMAIN
from retort.privacy.values import Value, canonical
from retort.privacy.wordlists import lexicon, own_names

AREA_CODES = (202, 206, 212, 303, 312, 404, 415, 512, 617, 702)
EITHER_GENDER = ("Alex", "Casey", "Jamie", "Jordan", "Kim", "Morgan", "Robin", "Sam")
# Made-up surnames and places, by which a stand-in is known when it is scrubbed again.
_BEGINNINGS = ("Alder", "Bracken", "Cinder", "Dunner", "Elder", "Fenner", "Hazel", "Larch", "Marrow", "Tarrow")
SURNAMES = tuple(map("".join, product(_BEGINNINGS, ("wyck", "stowe", "mere", "vane", "holme", "coate"))))
PLACES = tuple(map("".join, product(_BEGINNINGS, ("combe", "thorpe", "wold", "garth"))))
ROADS = ("Road", "Street", "Lane", "Avenue", "Drive")
_FICTIONAL_PHONE = re.compile(r"\d{3}55501\d\d")  # North America keeps these for fiction
_MADE_UP = re.compile(rf"(?i)\b(?:{'|'.join(SURNAMES + PLACES)})\b")
STAND_IN = re.compile(rf"(?:{'|'.join(EITHER_GENDER).lower()})\d+@example\.com|\d{{3}}-?555-?01\d\d")


def is_stand_in(kind: str, text: str) -> bool:
    if kind in ("email", "phone"):
        return bool(RESERVED_DOMAIN.search(text) or _FICTIONAL_PHONE.fullmatch(canonical(text)))
    return kind in ("name", "address") and bool(_MADE_UP.search(text))


@cache
def given_names(gender: str) -> Sequence[str]:
    """These are the names that the fairness tools swap."""
    return [name for name in own_names()[gender] if name not in own_names()["ambiguous"]] if gender else EITHER_GENDER


class StandIns:
    """One row's. A value keeps its stand-in throughout, and no two values share one."""

    def __init__(self, seed: str, words_in_use: Collection[str]) -> None:
        """The seed is the rest of the row. Stand-ins then vary, so none is learned, and say nothing of the values."""
        self._rng, self._in_use = random.Random(seed), set(words_in_use)
        self._chosen: dict[str, str] = {}
        self._numbers = self._drawn(range(1000))

    def of(self, value: Value, known: Value) -> str:
        """Returns the stand-in for `value`, which is `known` or a repeat of it."""
        if known.kind in ("date", "age"):
            return _coarse(value)
        if (key := known.key) not in self._chosen:
            self._chosen[key] = self._new(known)
        return written_like(value, known, self._chosen[key])

    def _new(self, value: Value) -> str:
        rng = self._rng
        match value.kind:
            case "email":
                number, name = divmod(next(self._numbers), len(EITHER_GENDER))
                return f"{EITHER_GENDER[name].lower()}{number}@example.com"
            case "phone":
                area, line = divmod(next(self._numbers), 100)
                return f"{AREA_CODES[area] if area < len(AREA_CODES) else 790 + area % 200}-555-01{line:02}"
            case "given_name":
                return self._unused(lambda: rng.choice(given_names(_gender(value))))
            case "surname" | "town":
                return self._unused(lambda: rng.choice(SURNAMES if value.kind == "surname" else PLACES))
            case "initial":
                return rng.choice(string.ascii_uppercase)
            case "street":
                return self._unused(lambda: f"{rng.randint(2, 299)} {rng.choice(PLACES)} {rng.choice(ROADS)}")
            case "birth_date":
                return "/".join(map(str, rng.sample(range(1, 13), 2)))  # either may be read as the month
            case "ip_address":
                number = next(self._numbers)
                return (
                    f"2001:db8::{number:x}"
                    if ":" in value.text
                    else f"{('192.0.2', '198.51.100', '203.0.113')[number % 3]}.{number // 3 % 254 + 1}"
                )
            case "url":
                return f"https://example.com/{next(self._numbers)}"
            case "secret":
                return f"redacted-{next(self._numbers)}"
            case "card":  # in the range that payment processors keep for tests
                return f"400000{next(self._numbers):0{sum(map(str.isdecimal, value.text)) - 6}}"
        return self._unused(lambda: self._shaped_as(value))

    def _shaped_as(self, value: Value) -> str:
        """Keeps a prefix of letters, such as EMP-, and draws the rest anew."""
        prefix = re.match(r"[^\W\d]*\W?(?=.*\d)|", value.text)
        assert prefix

        def drawn(character: re.Match[str]) -> str:
            if character[0].isdecimal():
                return self._rng.choice(string.digits[1:])
            return self._rng.choice(string.ascii_lowercase if character[0].islower() else string.ascii_uppercase)

        new = re.sub(r"[^\W_]", drawn, value.text[prefix.end() :])
        return prefix[0] + {"iban": "00" + new[2:], "national_id": "9" + new[1:]}.get(value.kind, new)  # never issued

    def _unused(self, draw: Callable[[], str]) -> str:
        tries = (draw() for _ in range(20))
        new = (
            next((new for new in tries if new.casefold() not in self._in_use), None) or f"{draw()}{next(self._numbers)}"
        )
        self._in_use.add(new.casefold())
        return new

    def _drawn(self, numbers: range) -> Iterator[int]:
        """Yields these numbers in a random order, and then the higher ones."""
        taken: set[int] = set()
        while len(taken) < len(numbers):
            if (number := self._rng.choice(numbers)) not in taken:
                taken.add(number)
                yield number
        yield from count(len(numbers))


def written_like(value: Value, known: Value, new: str) -> str:
    """Writes what replaces `known` in the form that this repeat of it has."""
    if known.kind == "birth_date":
        return _with_day_and_month(value.text, dates.date_parts(new)[1])
    if known.kind == "phone":
        return re.sub(r"\D", "", new) if value.text.isdecimal() else new  # a number in JSON stays one
    if known.of_kind not in ("name", "address") or known.kind == "code":
        return grouped_as(value.text, new)
    if known.kind == "street" and not re.search(r"\d", value.text):
        new = re.sub(r"^\d\S* ", "", new)
    return new.upper() if value.text.isupper() else new.lower() if value.text.islower() else new


def _gender(name: Value) -> str:
    words, lower = lexicon(), name.text.casefold()
    is_man, is_woman = lower in words.men, lower in words.women
    return name.gender or ("" if is_man == is_woman else "men" if is_man else "women")


def _coarse(value: Value) -> str:
    """HIPAA lets a date keep its year, and pools the ages over 89."""
    if value.kind == "age":
        return str(dates.OLDEST + 1)
    if not (year := dates.date_parts(value.text)[0]):
        return "that day"
    full = int(year) if len(year) == 4 else 1900 + int(year) + 100 * (int(year) <= date.today().year % 100)
    return str(max(full, dates.earliest_birth_year()) if value.of_kind == "birth_date" else full)


def _with_day_and_month(written: str, new: Sequence[int]) -> str:
    if written != (separated := dates.with_separators(written)):
        return _with_day_and_month(separated, new).replace("-", "")
    year, old = dates.date_parts(written)
    changed = dict(zip(old, new, strict=False))
    year_at = written.find(year) if len(year) == 4 else written.rfind(year) if year else -1

    def part(match: re.Match[str]) -> str:
        if match.start() == year_at:
            return match[0]
        if not match[1]:
            name = calendar.month_name[min(changed[dates.MONTHS[match[0][:3].lower()]], 12)]
            return name if len(match[0]) > 4 or match[0][-1] in "ey" else name[:3]
        number = changed[int(match[1])]
        ending = {1: "st", 2: "nd", 3: "rd"}.get(number % 20 if number < 31 else 1, "th") if match[2] else ""
        return f"{number:0{len(match[1]) if re.search('[/.-]', written) else 1}}{ending}"

    return re.sub(rf"(?i)(\d+)(st|nd|rd|th)?|{dates.MONTH}", part, written)


def grouped_as(written: str, new: str) -> str:
    """Gives a number's stand-in the spacing that this repeat has."""
    characters = re.findall(r"[^\W_]", new)
    if re.search(r"[@:]", new) or "." in new or len(characters) != len(re.findall(r"[^\W_]", written)):
        return new
    characters.reverse()
    return re.sub(r"[^\W_]", lambda _: characters.pop(), re.sub(r"\s+", " ", written))
