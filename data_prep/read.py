"""Files to records. Nothing here knows what a column means, and no text is retyped."""

import csv
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from retort.errors import InputError

MAX_FIELD_CHARACTERS = 2**24


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    fields: dict[str, Any]


class BadRow(Exception):
    """Why a row can't be read. Never holds the row's text."""


def read_records(path: Path) -> Iterator[Record]:
    readers = {".jsonl": _jsonl, ".ndjson": _jsonl, ".csv": _csv}
    if (reader := readers.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: Retort reads {', '.join(readers)} files. Save the data as one of those.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from reader(path, file)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel: CSV UTF-8).") from error


def _jsonl(path: Path, file: TextIO) -> Iterator[Record]:
    for line, text in enumerate(file, 1):
        if not text.strip():
            continue
        try:
            fields = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}:{line}: not valid JSON at column {error.colno}: {error.msg}.") from error
        if not isinstance(fields, dict):
            raise InputError(f"{path}:{line}: each line must be one JSON object.")
        yield Record(line, fields)


def _csv(path: Path, file: TextIO) -> Iterator[Record]:
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    rows = csv.reader(file, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells):
                if not header:
                    header = [cell.strip() for cell in cells]
                    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                        raise InputError(f"{path}:{line}: the header names {repeated[0]!r} twice.")
                elif len(cells) != len(header):
                    raise InputError(f"{path}:{line}: {len(cells)} cells, but the header has {len(header)}.")
                else:
                    yield Record(line, dict(zip(header, cells, strict=True)))
            line = rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV ({error}). Check the quotes.") from error
