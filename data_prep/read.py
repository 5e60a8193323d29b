"""Files to records. No text is retyped here, and nothing here knows what a column means."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from data_prep.records import JSON, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Record, checked, parse_json
from data_prep.tables import IsHeader, table_records
from retort.errors import InputError, first_line
from retort.sources import SUFFIXES, Source, data_suffix

MAX_JSON_FILE_CHARACTERS = 2**30
_SPACE = re.compile(r"[ \t\n\r]*")


def read_records(source: Source, is_header: IsHeader) -> Iterator[Record]:
    suffix = data_suffix(source.path)
    if suffix not in SUFFIXES:
        raise InputError(
            f"{source.name}: Retort reads {', '.join(SUFFIXES)}, plain or gzipped. Save it as one of those."
        )
    opener: Any = gzip.open if source.path.suffix.lower() == ".gz" else open
    try:
        if suffix == ".parquet":
            with opener(source.path, "rb") as file:
                yield from _parquet(file)
            return
        with opener(source.path, "rt", encoding="utf-8-sig") as file:
            if suffix == ".json":
                yield from _json(source.name, file)
            elif suffix in (".csv", ".tsv"):
                yield from table_records(source.name, _lines(source.name, file), is_header)
            else:
                yield from _jsonl(source.name, _lines(source.name, file))
    except UnicodeDecodeError as error:
        raise InputError(f"{source.name} is not UTF-8 text. Save it again as UTF-8 (in Excel: CSV UTF-8).") from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise InputError(f"{source.name} can't be read: {first_line(error)}") from error


def _lines(name: str, file: TextIO) -> Iterator[str]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(text) > MAX_ROW_CHARACTERS + 1:
            raise InputError(f"{name}:{line}: {TOO_LARGE}.")
        if "\0" in text:
            raise InputError(f"{name}:{line}: it holds NUL bytes, as UTF-16 does. Save it again as UTF-8 text.")
        yield text


def _jsonl(name: str, lines: Iterator[str]) -> Iterator[Record]:
    for line, text in enumerate(lines, 1):
        text = text.removeprefix("\ufeff").strip()  # files joined with cat keep each one's mark
        if line == 1 and (text in ("[", "{") or text.startswith("[{")):
            raise InputError(f"{name} is a JSON document, not one object a line. Rename it to end in .json.")
        if text:
            try:
                yield _record(line, parse_json(text))
            except BadRow as problem:
                yield Record(line, problem)


def _json(name: str, file: TextIO) -> Iterator[Record]:
    """An array of objects, or objects one after another. They are parsed one by one, to know their lines."""
    text = file.read(MAX_JSON_FILE_CHARACTERS + 1)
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


def _parquet(file: Any) -> Iterator[Record]:
    table = pyarrow.parquet.ParquetFile(file)
    # The datasets library stores a class label as a number, and its name in the schema.
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {}).items()
    labels = {
        name: dict(enumerate(f["names"]))
        for name, f in features
        if isinstance(f, dict) and f.get("_type") == "ClassLabel"
    }
    batches = table.iter_batches(batch_size=1024)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        try:
            # Through JSON, so that dates and decimals become the text that they print as.
            fields = {name: _without_nulls(value) for name, value in row.items()}
            fields |= {name: names.get(row[name]) for name, names in labels.items()}
            yield _record(number, parse_json(json.dumps(fields, ensure_ascii=False, default=_printed)))
        except BadRow as problem:
            yield Record(number, problem)


def _printed(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _record(line: int, value: Any) -> Record:
    return Record(line, value if isinstance(value, dict) else BadRow("a row must be a JSON object"))
