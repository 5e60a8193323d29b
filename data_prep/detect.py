"""Finding private data in text.

Patterns only propose candidates. Libraries decide what is valid (Kingfisher, python-stdnum, libphonenumber), and the
words nearby decide what a valid number is: one order number in ten passes the card checksum.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import phonenumbers
from stdnum import get_cc_module, iban, luhn
from stdnum.us import ssn

CONTACTS = ("email", "phone")
CUE_REACH = 48  # characters before a number in which a word says what it is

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
NUMBER = re.compile(
    r"(?<![A-Za-z\d_+])(?<!\d\.)"  # not inside a word or a decimal
    r"\+?\(?\d(?:(?:[ \xa0./–-]|\)[ -]?|[ -]?\()?\d){6,40}"  # seven digits or more, grouped in any way
    r"(?: ?(?:x|ext\.?) ?\d{1,5})?(?![A-Za-z\d_])"
)
ID_NUMBER = re.compile(r"[A-Za-z]{0,6}\d(?:[ ./-]?\d|[A-Z]){6,20}(?:-?[A-Za-z](?![A-Za-z]))?")
DATE_OR_AMOUNT = re.compile(
    r"(?:1[5-9]|20)\d\d([-./])[01]?\d\1[0-3]?\d(?: \d\d?)?"  # a date, perhaps with its hour
    r"|[0-3]?\d([-./])[0-3]?\d\2(?:1[5-9]|20)?\d\d(?: \d\d?)?"
    r"|(?:1\d|20)\d\d ?[-– (]\(?(?:1\d|20)\d\d"  # years
    r"|\d+\.\d+|\d{1,3}(?:\.\d{1,3}){3}|\d{1,3}(?:[ .]000)+"  # decimal, IP address, round amount
)
CURRENCY_BEFORE = re.compile(r"(?:[$€£¥₹]|USD|EUR|GBP) ?$")
UNIT_AFTER = re.compile(r" ?(?:[$€£¥₹](?! ?\d)|%|USD|EUR|GBP|dollars|euros)")
# Visa, Mastercard, American Express, and Discover, UnionPay and JCB.
CARD_SHAPE = re.compile(r"4\d{15}|(?:5[1-5]|2[2-7])\d{14}|3[47]\d{13}|(?:6011|6[245]\d\d|35\d\d)\d{12}")
CARD_CUE = re.compile(r"\b(?:cards?|cc|visa|mastercard|amex|maestro|debit|credit)\b|card_|_card|卡", re.IGNORECASE)
PHONE_CUE = re.compile(
    r"phone|\b(?:tel|mobile|cell|fax|call(?:s|ed|ing)?|ring|dial|text|sms|whatsapp|reach|contact|hotline|voicemail"
    r"|(?:my|his|her|our|their) number|answering|messages? (?:to|on)|desk|office)\b|电话|手机",
    re.IGNORECASE,
)
PHONE_LABEL_AFTER = re.compile(r"[ -]\(?(?:office|fax|mobile|cell|home|work)\b", re.IGNORECASE)
REFERENCE_CUE = re.compile(
    r"(?:\b(?:order|purchase|invoice|bill|tracking|ticket|case|ref|reference|booking|confirmation|transaction|shipment"
    r"|parcel|serial|sku|item|part|isbn|version)|订单号?)(?:[\W_]{1,3}(?:number|no|nr|id|code|is|was))*[\W_]{0,4}$",
    re.IGNORECASE,
)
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
        candidates += [*_ibans(text), *_national_ids(text), *_numbers(text, region)]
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


def _ibans(text: str) -> Iterator[Finding]:
    for match in IBAN.finditer(text):
        # The pattern may have run on into the next words.
        ends = (word.end() for word in re.finditer(r"\w+", match[0]))
        if end := next((end for end in ends if iban.is_valid(match[0][:end], check_country=False)), None):
            yield Finding("iban", match[0][:end], match.start())


def _national_ids(text: str) -> Iterator[Finding]:
    for cue in _id_cue().finditer(text):
        named = [where for names, where in NATIONAL_IDS.items() if re.fullmatch(names, cue[0], re.IGNORECASE)]
        modules = [get_cc_module(*where) for where in named or NATIONAL_IDS.values()]
        for match in ID_NUMBER.finditer(text, cue.end(), cue.end() + 2 * CUE_REACH):
            if any(module and module.is_valid(match[0]) for module in modules):
                yield Finding("national_id", match[0], match.start())


@cache
def _id_cue() -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{'|'.join([*NATIONAL_IDS, ANY_NATIONAL_ID])})(?![a-z])", re.IGNORECASE)


def _numbers(text: str, region: str) -> Iterator[Finding]:
    for match in NUMBER.finditer(text):
        number, start = match[0], match.start()
        if number.startswith("(") and ")" not in number:
            number, start = number[1:], start + 1
        before, after = text[max(0, start - CUE_REACH) : start], text[match.end() : match.end() + 12]
        if CURRENCY_BEFORE.search(before) or UNIT_AFTER.match(after):
            continue
        if kind := _kind_of_number(number, before, after, region):
            yield Finding(kind, number, start)
        elif " " in number and not REFERENCE_CUE.search(
            before
        ):  # two numbers with only a space between, such as a card and its expiry date
            yield from _parts_of_number(number, start, before, region)


def _parts_of_number(number: str, start: int, before: str, region: str) -> Iterator[Finding]:
    words = list(re.finditer(r"\S+", number))
    pieces = [(0, word.end()) for word in reversed(words[:-1])] + [(word.start(), len(number)) for word in words[1:]]
    for first, last in pieces:
        piece = number[first:last]
        # A cue isn't enough for a piece, unless it is the first and a card's checksum backs it.
        kind = _kind_of_number(piece, "", "", region) or (first == 0 and _is_card(piece, before) and "card")
        if kind:
            yield Finding(kind, piece, start + first)


def _kind_of_number(number: str, before: str, after: str, region: str) -> str | None:
    if REFERENCE_CUE.search(before) or DATE_OR_AMOUNT.fullmatch(number):
        return None
    if _is_card(number, before):
        return "card"
    if re.fullmatch(r"\d{3}-\d\d-\d{4}", number) and ssn.is_valid(number):
        return "national_id"
    return "phone" if _is_phone(number, before, after, region) else None


def _is_card(number: str, before: str) -> bool:
    digits = re.sub(r"[ \xa0.-]", "", number)
    if not (digits.isdecimal() and 12 <= len(digits) <= 19 and luhn.is_valid(digits)):
        return False
    return bool(CARD_SHAPE.fullmatch(digits) or CARD_CUE.search(before))


def _is_phone(number: str, before: str, after: str, region: str) -> bool:
    if not 7 <= len(re.sub(r"\D|(?:x|ext)\D*\d+$", "", number)) <= 15:
        return False
    if PHONE_CUE.search(before) or PHONE_LABEL_AFTER.match(after):
        return True
    if number.isdecimal() or before.endswith(("/", "#", "=")) or re.search(r"[A-Za-z]-$", before):
        return False
    leniency = phonenumbers.Leniency.POSSIBLE if number[0] == "+" else phonenumbers.Leniency.STRICT_GROUPING
    matches = phonenumbers.PhoneNumberMatcher(number, region, leniency=leniency)
    return any(match.raw_string == number for match in matches) or bool(
        re.fullmatch(r"(?:\(\d{3}\) ?|\d{3}-)\d{3}-\d{4}", number)
    )
