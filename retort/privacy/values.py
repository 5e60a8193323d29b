"""The values inside a finding, each with its own stand-in, and finding them wherever a row repeats them."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from retort.privacy import addresses, dates
from retort.privacy.findings import Finding, before
from retort.privacy.wordlists import PARTICLES, SPACED_LETTER, TITLE, lexicon

SEPARATOR = r"[\s()./|-]"  # between the digits of a number
NUMBERS = ("phone", "card", "national_id", "record_number")
MOST_GROUPS = 8
STREET_TYPES = [
    pair.split("/")
    for pair in ("street/st", "road/rd", "avenue/ave", "boulevard/blvd", "lane/ln", "drive/dr", "court/ct")
]
GENDER_OF_TITLE = {"mr": "men", "mrs": "women", "ms": "women", "miss": "women"}
_OTHER_SENSE = re.compile(rf"(?i){dates.MONTH} \d|\w+(?:['’]s?)? (?:disease|syndrome)")
_PLACE = re.compile(r", ([A-Z]\w+)")
_AS_A_NAME = re.compile(rf"(?i)\b(?:hi|hello|hey|dear|thanks|sorry|{TITLE})[.,]? \Z")
_DIGIT_RUN = re.compile(rf"\+?\(?\d+(?:{SEPARATOR}{{1,3}}\d+)*")
_TOKEN = re.compile(rf"(?:(?!_){SPACED_LETTER})+|[^\W_]")
_WORDS_OF_ADDRESS = re.compile(
    r"(?P<code>[^\W_]*\d[^\W_]*(?:-\d+| \d[A-Za-z]{2}\b)?)|[^\W\d_][^\W\d]*(?:[ '’.-]{1,2}[^\W\d_]+(?!\w))*"
)


@dataclass(frozen=True, slots=True)
class Value(Finding):
    """Its kind may be a part's: given_name, surname, initial, street, town or code. `of_kind` is the finding's."""

    of_kind: str = ""
    gender: str = ""  # that a title shows

    @property
    def key(self) -> str:
        """The same for every spelling of the value."""
        if self.kind == "birth_date":
            year, rest = dates.date_parts(self.text)
            return f"{year[-2:]} {rest}"
        return canonical(self.text) if self.kind == "phone" else _spelling(self.text, self.kind)


def canonical(text: str) -> str:
    """Returns one spelling for a value. A number counts by its last ten digits, so a country code may be left out."""
    number = re.fullmatch(rf"((?:[\d+]|{SEPARATOR})+?)(?:(?:x|ext\.?) ?\d+)?", text.strip())
    return re.sub(r"\D", "", number[1])[-10:] if number else " ".join(text.casefold().split())


def values_of(finding: Finding, text: str) -> list[Value]:
    """Splits a name or an address, whose parts a row may use alone. A state, a country and "Apt." stay."""
    whole = Value(finding.kind, finding.text, finding.start, finding.is_certain, finding.kind)
    parts = {"name": _parts_of_name, "address": _parts_of_address}.get(finding.kind)
    return list(parts(whole, text)) if parts else [whole]


class Repeats:
    """Finds known values in one pass over a text, however many there are."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._numbers: dict[str, Value] = {}
        self._dates: dict[str, Value] = {}
        self._phrases: dict[str, Value] = {}
        self._lengths: dict[str, set[int]] = {}  # of the phrases that start with each token
        for value in values:
            if value.kind == "birth_date":
                self._dates.setdefault(value.key, value)
                self._dates.setdefault(" " + value.key.partition(" ")[2], value)  # without its year
            elif value.kind in NUMBERS and value.key.isdecimal():
                self._numbers |= dict.fromkeys([value.key, re.sub(r"\D", "", value.text)], value)
            elif _is_distinctive(value):
                self._add_phrases(value)

    def _add_phrases(self, value: Value) -> None:
        for phrase in _phrases_of(value):
            if tokens := list(_TOKEN.finditer(unicodedata.normalize("NFC", phrase))):
                self._phrases.setdefault(_folded(tokens[0].string[tokens[0].start() : tokens[-1].end()]), value)
                self._lengths.setdefault(_folded(tokens[0][0]), set()).add(len(tokens))

    def find(self, text: str) -> Iterator[tuple[Value, Value]]:
        """Yields each repeat, with the known value that it repeats."""
        for start, end, known in (*self._of_dates(text), *self._of_phrases(text), *self._of_numbers(text)):
            yield replace(known, text=text[start:end], start=start), known

    def _of_dates(self, text: str) -> Iterator[tuple[int, int, Value]]:
        for match in dates.DATE.finditer(text) if self._dates else ():
            if known := self._dates.get(Value("birth_date", match[0], 0).key):
                yield *match.span(), known

    def _of_phrases(self, text: str) -> Iterator[tuple[int, int, Value]]:
        tokens = list(_TOKEN.finditer(text)) if self._phrases else []
        for at, token in enumerate(tokens):
            for length in sorted(self._lengths.get(_folded(token[0]), ()), reverse=True):
                start, end = token.start(), tokens[min(at + length, len(tokens)) - 1].end()
                known = self._phrases.get(_folded(text[start:end]))
                if known and (known.of_kind != "name" or _is_the_name(text, start, end, known)):
                    yield start, end, known
                    break

    def _of_numbers(self, text: str) -> Iterator[tuple[int, int, Value]]:
        for run in _DIGIT_RUN.finditer(text) if self._numbers else ():
            groups = list(re.compile(r"\+?(?:\((?=\d{1,4}\)))?(\d+)").finditer(text, *run.span()))
            for at, first in enumerate(groups):
                digits = ""
                for last in groups[at : at + MOST_GROUPS]:
                    digits += last[1]
                    has_prefix = first[0][0] in "+01" and 10 < len(digits) <= 14
                    if known := self._numbers.get(digits) or (has_prefix and self._numbers.get(digits[-10:])):
                        yield first.start(), last.end(), known
                        break


def _spelling(text: str, kind: str) -> str:
    return re.sub(SEPARATOR, "", text).casefold() if kind in (*NUMBERS, "iban") else _folded(text)


def _folded(text: str) -> str:
    """Leaves out case, accents and spacing."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text.casefold().replace("’", "'")))
    return " ".join(plain.split())


def _phrases_of(value: Value) -> list[str]:
    """A street is also written with its type in short or in full, and without its number."""
    phrase = _folded(value.text).strip(" .,'()")
    if value.kind != "street":
        return [phrase]
    name, _, last = phrase.rpartition(" ")
    phrases = [f"{name} {word}" for pair in STREET_TYPES if last in pair for word in pair] or [phrase]
    return [*phrases, *(bare for phrase in phrases if " " in (bare := re.sub(r"^\d\S* ", "", phrase)))]


def _is_distinctive(value: Value) -> bool:
    """An initial, an age or a flat's number would match other things."""
    return value.kind not in ("initial", "age", "date") and len(value.text) >= (4 if value.kind == "code" else 2)


def _is_the_name(text: str, start: int, end: int, known: Value) -> bool:
    """Will is also a word, April a month, Austin a town and Parkinson a disease."""
    word = text[start:end]
    if _OTHER_SENSE.match(text, start) or (
        (place := _PLACE.match(text, end)) and place[1].lower() in lexicon().regions
    ):
        return False
    if word.casefold() in lexicon().ordinary and not (word.islower() and known.text.islower()):
        return word[0].isupper() and bool(re.search(r"(?:[\w,] |\")\Z", before(text, start, 2)))
    if word.casefold() in lexicon().ordinary:
        return bool(_AS_A_NAME.search(before(text, start, 12)))
    return not (word.islower() and re.search(r"\b(?:an?|the|my|your) \Z", before(text, start, 6)))


def _parts_of_name(whole: Value, text: str) -> Iterator[Value]:
    words = [word for word in re.finditer(r"[^\W\d_]+(?:['’][^\W\d_]+)*", whole.text) if word[0] not in PARTICLES]
    title = re.search(
        rf"(?i)(?:\b({TITLE})\.? |(?:last|family|maiden|sur)[ _-]?name\W*(?:is )?)\Z", before(text, whole.start)
    )
    gender = GENDER_OF_TITLE.get(str(title and title[1]).lower(), "")
    for at, word in enumerate(words):
        is_given = lexicon().is_given_name(word[0])
        if len(words) == 1:
            is_surname = bool(title) or (not is_given and word[0].casefold() in lexicon().surnames)
        else:
            is_surname = at == len(words) - 1 or (at > 0 and not is_given)
            is_surname = word.end() <= whole.text.index(",") if "," in whole.text else is_surname
        kind = "initial" if len(word[0]) == 1 else "surname" if is_surname else "given_name"
        yield replace(whole, kind=kind, text=word[0], start=whole.start + word.start(), gender=gender)


def _parts_of_address(whole: Value, _: str) -> Iterator[Value]:
    street = next((m for m in addresses.ANCHOR.finditer(whole.text) if not m["unit"]), None)
    street = street or re.match(r"(?:\d+ [^\W\d][^,\n\d]*|[^\W\d][^,\n\d]* \d+)(?<! )", whole.text)
    spans = [(0, len(whole.text))]
    if street and not re.match(rf"(?i)(?:{addresses.UNIT})\b", street[0]):
        yield replace(whole, kind="street", text=street[0], start=whole.start + street.start())
        spans = [(0, street.start()), (street.end(), len(whole.text))]
    for part in (part for span in spans for part in _WORDS_OF_ADDRESS.finditer(whole.text, *span)):
        # The words of a unit lead up to its number, and a state or a country may follow its town.
        words = re.sub(rf"(?i)[ .]*\b(?:{addresses.UNIT}|p\.? ?o|the corner of|and)\b.*", "", part[0]).split(" ")
        kept = next(
            n for n in range(len(words) + 1) if n == len(words) or " ".join(words[n:]).casefold() in lexicon().regions
        )
        if own := part["code"] or " ".join(words[:kept]):
            yield replace(whole, kind="code" if part["code"] else "town", text=own, start=whole.start + part.start())
