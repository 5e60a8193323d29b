"""Finding private data in text. Patterns propose candidates, and libraries decide which are valid."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from stdnum import get_cc_module, iban

from data_prep.number_kinds import private_numbers

CONTACTS = ("email", "phone")
ID_REACH = 96  # characters after an id's name in which its number is looked for
# What word processors and web pages put in numbers.
PLAIN_SEPARATORS = str.maketrans("\xa0\u2009\u202f\u2010\u2011\u2012\u2013", "   ----")

EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+'-]{1,64}@(?:[^\W_][\w-]{0,62}\.){1,8}[^\W\d_]{2,24}(?!\w)", re.ASCII)
WORLD_EMAIL = re.compile(EMAIL.pattern)
# Kingfisher knows providers' formats. This is for the rest: a value with letters and digits, called a secret.
NAMED_SECRET = re.compile(
    r"(?:(?:pass(?:word|phrase|code|wd)|secret(?:[ _-]?key)?|(?:api|access|auth)[ _-]?(?:key|token))"
    r"[\"']?(?: is:? | ?[:=] ?)|bearer )[\"'`]?"
    r"(?=[^\s\"'`]{0,99}\d)(?=\d*[^\s\d])([\w!#$%&*+./=?@^~-]{8,200}+)(?![(\[])",
    re.IGNORECASE | re.ASCII,
)
IBAN = re.compile(r"(?<![a-z0-9])[a-z]{2}\d{2}(?:[ -]?[a-z0-9]){11,30}", re.IGNORECASE)
ID_NUMBER = re.compile(r"[A-Za-z]{0,6}\d(?:[ ./-]?\d|[A-Z]){6,20}(?:-?[A-Za-z](?![A-Za-z]))?")
# What each national id is called, and python-stdnum's country and module for it.
NATIONAL_IDS = {
    "ssn|social security": ("us", "ssn"),
    "itin": ("us", "itin"),
    "social insurance|(?-i:SIN)": ("ca", "sin"),
    "nhs": ("gb", "nhs"),
    "aadhaa?r": ("in", "aadhaar"),
    "cpf": ("br", "cpf"),
    "dni|nie|nif": ("es", "nif"),
    "nir|sécurité sociale": ("fr", "nir"),
    "steuer-?id|idnr": ("de", "idnr"),
    "codice fiscale": ("it", "codicefiscale"),
    "bsn": ("nl", "bsn"),
    "pesel": ("pl", "pesel"),
    "personnummer": ("se", "personnummer"),
    "身份证": ("cn", "ric"),
}
ANY_NATIONAL_ID = "national id|identity number"


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def find_private(text: str, region: str) -> list[Finding]:
    """In order of kind; a span is reported as the first kind that claims it."""
    candidates = [*_secrets(text), *_emails(text)]
    if re.search(r"\d\d", text):
        plain = text.translate(PLAIN_SEPARATORS)
        spans = [*_ibans(plain), *_national_ids(plain), *private_numbers(plain, region)]
        candidates += [Finding(kind, text[start:end], start) for kind, start, end in spans]
    found: list[Finding] = []
    taken = bytearray(len(text) if candidates else 0)
    for finding in candidates:
        if not any(taken[finding.start : finding.end]):
            taken[finding.start : finding.end] = b"\1" * len(finding.text)
            found.append(finding)
    return found


@cache
def secret_scanner() -> Any:
    """It matches in this process, and never checks a secret against its service."""
    from kingfisher_sdk import Scanner

    return Scanner()


def _secrets(text: str) -> Iterator[Finding]:
    for finding in secret_scanner().scan(text):
        if finding.visible:
            yield Finding("secret", finding.secret, max(text.find(finding.secret), 0))
    for match in NAMED_SECRET.finditer(text):
        yield Finding("secret", match[1].rstrip("."), match.start(1))


def _emails(text: str) -> Iterator[Finding]:
    if "@" in text:
        # Chinese and Japanese put no space around an address, so letters beyond Latin are not part of it there.
        pattern = EMAIL if re.search("[\u3040-\u9fff]", text) else WORLD_EMAIL
        for match in pattern.finditer(text):
            address = match[0].lstrip("'.")
            if not re.search(r"^git@|@\dx\.", address):  # a git remote, an image's name
                yield Finding("email", address, match.end() - len(address))


def _ibans(text: str) -> Iterator[tuple[str, int, int]]:
    for match in IBAN.finditer(text):
        # The pattern may have run on into the next words.
        ends = (word.end() for word in re.finditer(r"\w+", match[0]))
        if end := next((end for end in ends if iban.is_valid(match[0][:end], check_country=False)), None):
            yield "iban", match.start(), match.start() + end


def _national_ids(text: str) -> Iterator[tuple[str, int, int]]:
    for cue in _id_cue().finditer(text):
        named = [where for names, where in NATIONAL_IDS.items() if re.fullmatch(names, cue[0], re.IGNORECASE)]
        modules = [get_cc_module(*where) for where in named or NATIONAL_IDS.values()]
        for match in ID_NUMBER.finditer(text, cue.end(), cue.end() + ID_REACH):
            if any(module and module.is_valid(match[0].replace(" ", "")) for module in modules):
                yield "national_id", match.start(), match.end()


@cache
def _id_cue() -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{'|'.join([*NATIONAL_IDS, ANY_NATIONAL_ID])})(?![a-z])", re.IGNORECASE)
