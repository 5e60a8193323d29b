"""Values whose label stands apart from them: in a table's header, in markup, or in the question before."""

import re
from collections.abc import Iterator

from retort.privacy.findings import before

LONGEST_VALUE = 120  # characters
# The labels that say something of a value. Others aren't worth a second look.
FIELD = re.compile(
    r"(?i)(?<![a-z])(?:(?:(?:first|last|full|given|family|middle|patient|customer)[ _]?|sur)?name|given|family"
    r"|ssn|social security|pass(?:word|code|port)|api[ _]?key|(?:tele)?phone"
    r"|mobile|dob|date[ _]?of[ _]?birth|birth[ _]?(?:date|day)|mrn|(?<!mail )(?<!mail_)address|card"
    r"|(?:account|member(?:ship)?|record|policy|patient|customer)[ _]?(?:number|no|id))(?:[ _]?number)?(?![a-z])"
)
PERSON_COLUMN = re.compile(
    r"(?i)(?<![a-z])(?:name|agent|user|author|owner|assignee|rep|employee|customer|client|patient|doctor|reviewer)s?\b"
)
_ELEMENT = re.compile(
    r"""<(?P<label>\w{2,24})(?:>(?P<text>[^<>\n]{1,120})</| value="(?P<value>[^"]{1,120})")"""
    r"""|name="(?P<input>\w{2,24})"[^<>]{0,80}? value="(?P<typed>[^"]{1,120})\""""
)
_HTML_ROW = re.compile(r"<tr\b(?:(?!</?tr\b).)*", re.DOTALL)
_HTML_CELL = re.compile(r"<t[hd]\b[^<>]{0,200}>\s*([^<]*)")
_CELLS = {
    gap: re.compile(rf'(?:^|(?<={re.escape(gap)})) *(?:"([^"]*)"|([^{gap}\n]*))', re.MULTILINE) for gap in "|\t,;"
}
# In a transcript, also as JSON. It starts at the colon, which the regex engine skips to quickly.
_USERS_TURN = re.compile(r""":(?i:(?<=user:)|(?<=user":)|(?<=customer:)|(?<=caller:)|(?<=patient:)) *"?([^"\n]+)""")
_OPENING = re.compile(r"(?i)\s*(?:(?:sure|yes|yeah|ok|okay|of course|it is|it['’]?s|that['’]?s)\b[\s,.:!]*)*")

Labelled = tuple[str, int, int]  # a label, and where its value starts and ends


def labelled_values(text: str) -> Iterator[Labelled]:
    if "<" in text:
        for match in _ELEMENT.finditer(text):
            if field := FIELD.search(match["label"] or match["input"]):
                yield _in_full(field[0]), *match.span(match.lastgroup or 0)
        yield from _under_headers(list(_HTML_CELL.finditer(text, *row.span())) for row in _HTML_ROW.finditer(text))
    for turn in _USERS_TURN.finditer(text) if ":" in text else ():
        for label, start, end in answer_to(before(text, turn.start(), LONGEST_VALUE), turn[1]):
            yield label, turn.start(1) + start, turn.start(1) + end
    for gap, cell in _CELLS.items() if "\n" in text else ():
        if gap in text and _has_header(text, gap):
            yield from _under_headers(list(cell.finditer(text, *line.span())) for line in re.finditer(".+", text))


def answer_to(question: str, reply: str) -> Iterator[Labelled]:
    """Labels a short reply with each thing that the end of the question asks the user for."""
    if len(reply) <= LONGEST_VALUE and (asked := re.findall(r"(?i)\byour\b[^.?!\n]*", question[-LONGEST_VALUE:])):
        start = len(opening[0]) if (opening := _OPENING.match(reply)) else 0
        for field in FIELD.finditer(asked[-1]):
            yield "full name" if field[0].lower() == "name" else field[0], start, len(reply)


def _has_header(text: str, gap: str) -> bool:
    return any(_is_header(line.split(gap)) for line in text.split("\n")[:-1] if len(line) < 1000 and gap in line)


def _is_header(cells: list[str]) -> bool:
    is_terse = len(cells) > 1 and max(map(len, map(str.strip, cells))) <= 32
    return is_terse and any(FIELD.fullmatch(cell.strip(' "\r')) for cell in cells)


def _under_headers(rows: Iterator[list[re.Match[str]]]) -> Iterator[Labelled]:
    header: list[str] = []
    for row in rows:
        cells = [cell[cell.lastindex or 0].strip() for cell in row]
        if len(cells) != len(header):
            has_details = any(FIELD.search(cell) and cell.lower() != "name" for cell in cells)
            header = [_in_full(cell, has_details) for cell in cells] if _is_header(cells) else []
            continue
        for label, cell, match in zip(header, cells, row, strict=True):
            if 0 < len(cell) <= LONGEST_VALUE and FIELD.search(label):
                yield label, match.start(match.lastindex or 0), match.start(match.lastindex or 0) + len(cell)


def _in_full(label: str, has_details: bool = False) -> str:
    """A bare "name" is a person's beside their details. Otherwise it is read as a JSON key, which things have too."""
    if label.lower() == "name":
        return "full name" if has_details else '"name"'
    return f"{label} name" if label.lower() in ("given", "family") else label
