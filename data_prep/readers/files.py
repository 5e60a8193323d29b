"""Files to records. No text is retyped here, and nothing here knows what a column means."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow

from data_prep.readers.records import JSON, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Record, checked, parse_json
from data_prep.readers.tables import IsHeader, table_records
from retort.errors import InputError, first_line
from retort.io.files import decoded
from retort.io.sources import DOCUMENTS, SUFFIXES, TABLES, Source, data_suffix

MAX_JSON_FILE_CHARACTERS = 2**30
_SPACE = re.compile(r"[ \t\n\r]*")


def read_records(
    source: Source, is_header: IsHeader, encoding: str | None = None, txt_is_document: bool = False
) -> Iterator[Record]:
    """Text is in `encoding`, or else UTF-8, unless the file starts with a byte-order mark."""
    name, suffix = source.name, data_suffix(source.path)
    if suffix not in (*SUFFIXES, *DOCUMENTS):
        raise InputError(f"{name}: Retort reads {', '.join(SUFFIXES)} and .md, plain or gzipped. Save it as one.")
    opener: Any = gzip.open if source.path.suffix.lower() == ".gz" else open
    try:
        with opener(source.path, "rb") as file:
            if suffix == ".parquet":
                from data_prep.readers.parquet import parquet_records  # these two are slow to import

                yield from parquet_records(name, file)
            elif suffix == ".xlsx":
                from data_prep.readers.workbooks import workbook_records

                yield from workbook_records(name, file, is_header)
            elif suffix in DOCUMENTS and (suffix != ".txt" or txt_is_document):
                yield _document(name, _lines(name, decoded(file, encoding)))
            elif suffix == ".json":
                yield from _json(name, decoded(file, encoding))
            elif suffix in (".jsonl", ".ndjson"):
                yield from _jsonl(name, _lines(name, decoded(file, encoding)))
            else:
                assert suffix in TABLES, f"{suffix} has no reader"
                yield from table_records(name, _lines(name, decoded(file, encoding)), is_header)
    except UnicodeError as error:
        raise InputError(
            f"{name} is not {encoding or 'UTF-8'} text. Save it again as UTF-8 (in Excel: CSV UTF-8). Or, for "
            "data.path, data.validation and data.test, name its code page, as in data.encoding=cp1252."
        ) from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"{name} can't be read: {first_line(error)}") from error


def _lines(name: str, chunks: Iterator[str]) -> Iterator[str]:
    count, pending = 0, ""
    for chunk in chunks:
        *lines, pending = (pending + chunk).split("\n")
        for line, text in enumerate([*lines, pending], count + 1):
            if len(text) > MAX_ROW_CHARACTERS:
                raise InputError(f"{name}:{line}: {TOO_LARGE}.")
            if "\0" in text:
                raise InputError(f"{name}:{line}: it holds NUL bytes, as UTF-16 does. Save it again as UTF-8 text.")
        count += len(lines)
        yield from (text + "\n" for text in lines)
    if pending:
        yield pending


def _document(name: str, lines: Iterator[str]) -> Record:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > MAX_ROW_CHARACTERS:
            raise InputError(f"{name} is over a document's limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")
    return Record(1, {"text": text.getvalue()})


def _jsonl(name: str, lines: Iterator[str]) -> Iterator[Record]:
    for line, text in enumerate(lines, 1):
        text = text.removeprefix("\ufeff").strip()  # files joined with cat keep each one's mark
        if line == 1 and (text in ("[", "{") or (text.startswith("[{") and '"choices"' not in text)):
            raise InputError(f"{name} is a JSON document, not one object a line. Rename it to end in .json.")
        if text:
            try:
                yield _record(line, parse_json(text))
            except BadRow as problem:
                yield Record(line, problem)


def _json(name: str, chunks: Iterator[str]) -> Iterator[Record]:
    """An array of objects, or objects one after another. They are parsed one by one, to know their lines."""
    text = ""
    for chunk in chunks:
        text += chunk
        if len(text) > MAX_JSON_FILE_CHARACTERS:
            raise InputError(f"{name} is over the limit of 1 GiB for a .json file. Save it as .jsonl, which has none.")

    def skip_space(place: int) -> int:
        return _SPACE.match(text, place).end()  # type: ignore[union-attr]

    line, newlines, counted, place = 0, 0, 0, skip_space(0)
    closing = "]" if text.startswith("[", place) else ""
    place = skip_space(place + len(closing))
    try:
        while text[place : place + 1] != closing:
            newlines, counted = newlines + text.count("\n", counted, place), place
            line = max(newlines, line) + 1  # rows that share a line are numbered on, since this names them
            value, end = JSON.raw_decode(text, place)
            if not closing and isinstance(value, dict) and value and all(_is_column(v) for v in value.values()):
                raise InputError(f'{name} holds whole columns, not rows. In pandas, save with orient="records".')
            try:
                yield _record(line, checked(value, text[place:end]))
            except BadRow as problem:
                yield Record(line, problem)
            place = skip_space(end)
            if text.startswith(",", place):
                place = skip_space(place + 1)
        if skip_space(place + 1) < len(text):
            raise json.JSONDecodeError("Text follows the array", text, skip_space(place + 1))
    except json.JSONDecodeError as error:
        raise InputError(f"{name}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno}).") from error
    except (BadRow, RecursionError, ValueError) as error:
        raise InputError(f"{name}:{line}: {TOO_DEEP if isinstance(error, RecursionError) else error}.") from error


def _is_column(value: Any) -> bool:
    """pandas' {index: cell}, or a plain list of cells."""
    if isinstance(value, dict):
        return all(map(str.isdecimal, value))
    return isinstance(value, list) and len(value) > 1 and not any(isinstance(cell, dict) for cell in value)


def _record(line: int, value: Any) -> Record:
    if isinstance(value, list) and len(value) in (2, 3) and isinstance(value[0], dict) and "messages" in value[0]:
        value = dict(zip(("request", "response", "metadata"), value, strict=False))  # as OpenAI's cookbook logs them
    return Record(line, value if isinstance(value, dict) else BadRow("a row must be a JSON object"))
