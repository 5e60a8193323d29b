"""Finding dates of birth and, for the strict level, every date and any age over 89."""

import calendar
import datetime
import re
from collections.abc import Iterator

from retort.privacy.findings import Finding, before

MONTHS = {name[:3].lower(): number for number, name in enumerate(calendar.month_name) if name}
OLDEST = 89
MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|(?:nov|dec)(?:ember)?)"
)
_DAY, _YEAR = r"(?:[12]\d|3[01]|0?[1-9])", r"(?:19|20)\d\d"
DATE = re.compile(
    rf"(?i)(?<![\w./-])(?:{_YEAR}([-/.])[01]?\d\1{_DAY}(?=T\d|\b)|{_DAY}([-/.]){_DAY}\2(?:{_YEAR}|\d\d)\b"
    rf"|{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])\b|{_DAY}{MONTH}{_YEAR}\b"
    rf"|{_DAY}(?:st|nd|rd|th)?(?: of |[ -]){MONTH}\b(?:\.?,?[ -]{_YEAR}\b)?"
    rf"|{MONTH}\.? {_DAY}(?:st|nd|rd|th)?\b(?:,? {_YEAR}\b)?|{MONTH}\.?,? (?:of )?{_YEAR}\b)"
    r"(?![/.-]\d|,? 1[0-8]\d\d\b)"
)
BIRTH_CUE = re.compile(
    r"(?i)(?:\bd\.?o\.?b\b\.?|date[ _]?of[ _]?birth|birth[ _]?date|\b(?:my|your) (?:\w+'s )?birthday"
    r"|(?:birthday|\bbday|(?<![a-z(])(?-i:born))(?=\W?[:=])|\b(?:i was|i'm|you were|(?:my \w+|patient) was) born)"
    r"(?: ?\([^)]{0,12}\))?[\"']?(?: is| on| as| to| the)*[\s:=|,-]{0,4}[\"']?\Z"
)
_DAY_OF_CARE = re.compile(
    r"(?i)\b(?:admitted|discharged|seen|dated|since|died|surgery|visit|follow[ -]up|on)(?: on)?:? "
    rf"((?:1[0-2]|0?[1-9])/{_DAY})(?![\w/%]|\.\d| (?:of|tab|cup|inch|tsp|strength))"
)
_TIME = re.compile(r"T\d\d:[\d:.]{2,16}(?:Z|[+-]\d\d:?\d\d)?")
_YEAR_OF_BIRTH = re.compile(r"(?i)\bborn (?:in )?(19\d\d)\b(?![/.-]\d)")
_GREAT_AGE = r"(?P<age>9\d|1[01]\d)"
AGES = (
    re.compile(rf"(?i)(?<![\w.,$-]){_GREAT_AGE}(?=[ -](?:years?|yrs?)[ -](?:old|of age)| ?y[./]?o[.mf]?\b)"),
    re.compile(rf"(?:^|(?<=[.\n] )|(?<=\n)|(?<=is a )){_GREAT_AGE}(?= ?[MF]\b)"),  # not a temperature
    re.compile(rf"\b(?:wife|husband|mother|father|patient), {_GREAT_AGE}(?=,)"),
    re.compile(
        rf"(?i)\b(?:aged?(?: of| is)?\"?[\s:=|]{{1,3}}\"?|turn(?:ed|s|ing) ){_GREAT_AGE}\b(?![.,]\d|%| deg)"
        rf"(?! (?:day|week|month))"
    ),
    re.compile(rf"(?i)\b(?:s?he(?: is|'s)|i(?: am|'m)|who is|patient is) (?:now )?{_GREAT_AGE}(?=[,.;]\s|\.?$| and\b)"),
)


def find_dates(text: str, lowered: str, *, every_date: bool) -> Iterator[Finding]:
    if every_date or any(map(lowered.__contains__, ("birth", "born", "dob", "d.o.b", "bday"))):
        for match in DATE.finditer(text):
            if BIRTH_CUE.search(before(text, match.start())):
                yield Finding.of("birth_date", match)
            elif every_date and not re.search(r"\bmay\b", match[0]) and not re.fullmatch(r"\d+\.\d+\.\d\d", match[0]):
                yield _with_article_and_time(text, *match.span())
    if every_date:
        yield from (Finding.of("date", match, 1) for match in _DAY_OF_CARE.finditer(text))
        oldest = (match for match in _YEAR_OF_BIRTH.finditer(text) if int(match[1]) < earliest_birth_year())
        yield from (Finding.of("birth_date", match, 1) for match in oldest)


def earliest_birth_year() -> int:
    return datetime.date.today().year - OLDEST - 1


def _with_article_and_time(text: str, start: int, end: int) -> Finding:
    start -= len("the ") * (text.endswith(" the ", 0, start) and text[start].isdecimal() and " of " in text[start:end])
    end = time.end() if (time := _TIME.match(text, end)) else end
    return Finding("date", text[start:end], start)


def find_great_ages(text: str) -> Iterator[Finding]:
    return (Finding.of("age", match, "age") for pattern in AGES for match in pattern.finditer(text))


def with_separators(date: str) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", date)


def date_parts(date: str) -> tuple[str, list[int]]:
    """Returns the year as written, if there is one, and the day and month in rising order, since formats differ."""
    numbers = re.findall(r"\d+", with_separators(_TIME.sub("", date)))
    months = [MONTHS[month[:3].lower()] for month in re.findall(f"(?i){MONTH}", date)]
    year = next((number for number in numbers if len(number) == 4), numbers[2] if len(numbers) == 3 else "")
    if year:
        numbers.pop(0 if len(numbers[0]) == 4 else -1)
    return year, sorted([*map(int, numbers), *months])
