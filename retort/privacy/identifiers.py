"""Finding IBANs, national ids, and the numbers of accounts, records, licences and devices."""

import re
from collections.abc import Iterator

from stdnum import get_cc_module, iban

from retort.privacy.findings import Finding
from retort.privacy.numbers import DATE_OR_AMOUNT, UNIT_AFTER

ID_REACH = 96  # characters after an id's name in which its number is looked for
IBAN = re.compile(r"(?<![A-Za-z0-9])[A-Za-z]{2}\d{2}(?:(?:\s{1,2}|-)?[A-Za-z0-9]){11,30}")
ID_NUMBER = re.compile(r"[A-Za-z]{0,6}\d(?:(?:[./-]|\s{1,2}| - )?\d|[A-Z]){6,20}(?:-?[A-Za-z](?![A-Za-z]))?")
# What each national id is called, and python-stdnum's country and module for it.
NATIONAL_IDS = {
    "ssn|social security": ("us", "ssn"),
    "itin": ("us", "itin"),
    "social insurance|sin": ("ca", "sin"),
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
_ID_CUE = re.compile(f"(?<![a-z])(?:{'|'.join(NATIONAL_IDS)}|national id|identity number)(?![a-z])")

_NUMBERED = r"[ _-]?(?:number|num|no\b\.?|nr\b\.?|id\b|#)"
_JOINT = r"[\"']?(?: is| was)?[\s:=#|]{0,4}[\"']?"
_VALUE = r"(?P<value>(?=[a-z-]{0,8}\d)[a-z\d]{1,20}(?:[ -]\d{2,10}|-[a-z\d]{1,10}){0,5})(?![\w(%]|[.,:/]\d)"
RECORD_NUMBER = re.compile(
    rf"(?<![a-z])(?:(?:account|acct\.?|a/c|mrn|(?:mr|dl)(?= ?#)|csn|medical record|membership|passport|medicare"
    rf"|medicaid|driv(?:er'?s?|ing) licen[cs]e)(?:{_NUMBERED})?|(?:member|patient|record|chart|policy|subscriber"
    rf"|customer|insurance|beneficiary|health plan|employee|student){_NUMBERED}){_JOINT}{_VALUE}"
)
_RECORD_CUES = (
    "acc|a/c|mrn|#|csn|record|member|passport|medica|licen|patient|chart|policy|subscriber|customer|insurance"
    "|beneficiary|plan|employee|student"
)
DEVICE_NUMBER = re.compile(
    rf"(?<![a-z])(?:(?:serial|s/n|vin|imei|plate|npi|dea|zip(?: ?code)?|post(?:al)? ?code)(?:{_NUMBERED})?"
    rf"|(?:licen[cs]e|certificate|device|implant|vehicle|accession|claim|encounter){_NUMBERED}){_JOINT}{_VALUE}"
    r"|(?<![\w:])(?P<mac>[\da-f]{2}(?::[\da-f]{2}){5})(?![\w:])"
)


def find_ibans(text: str) -> Iterator[Finding]:
    for match in IBAN.finditer(text):
        # The pattern may have run on into the next words.
        ends = (word.end() for word in re.finditer(r"\w+", match[0]))
        valid = (end for end in ends if iban.is_valid("".join(match[0][:end].split()), check_country=False))
        if end := next(valid, None):
            yield Finding("iban", match[0][:end], match.start())


def find_national_ids(text: str, lowered: str) -> Iterator[Finding]:
    for cue in _ID_CUE.finditer(lowered):
        if cue[0] == "sin" and not text.startswith("SIN", cue.start()):
            continue
        named = [where for names, where in NATIONAL_IDS.items() if re.fullmatch(names, cue[0])]
        modules = [get_cc_module(*where) for where in named or NATIONAL_IDS.values()]
        for match in ID_NUMBER.finditer(text, cue.end(), cue.end() + ID_REACH):
            # The pattern may have run on into a number on the next line.
            for number in dict.fromkeys([match[0], match[0].partition("\n")[0].rstrip()]):
                if any(module and module.is_valid(re.sub(r"[\s.]", "", number)) for module in modules):
                    yield Finding("national_id", number, match.start())


def find_record_numbers(text: str, lowered: str, *, devices_too: bool) -> Iterator[Finding]:
    matches = [*RECORD_NUMBER.finditer(lowered)] if any(cue in lowered for cue in _RECORD_CUES.split("|")) else []
    for match in [*matches, *(DEVICE_NUMBER.finditer(lowered) if devices_too else ())]:
        start, end = match.span(match.lastgroup or 0)
        least = 5 if match.re is RECORD_NUMBER else 3
        is_amount = DATE_OR_AMOUNT.fullmatch(text, start, end) or UNIT_AFTER.match(text, end)
        is_round = text[start:end].isdecimal() and text[start:end].endswith("000")
        if match.lastgroup == "mac" or (
            sum(map(str.isdecimal, text[start:end])) >= least and not is_amount and not is_round
        ):
            is_made_up = re.sub(r"\D", "", text[start:end]) in "01234567890"
            yield Finding(
                "record_number",
                text[start:end],
                start,
                not is_made_up and bool(re.search(f"{_NUMBERED}|mrn", match[0])),
            )
