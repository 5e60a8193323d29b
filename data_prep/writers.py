"""Writing a user's rows back out with further columns, as JSONL, CSV or Parquet."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from data_prep.readers.records import as_text

SUFFIXES = (".jsonl", ".csv", ".parquet")
BATCH_ROWS = 4096
Row = dict[str, Any]
Columns = Mapping[str, set[type]]  # each column, in order, with the types of its values
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?%?")


def note_types(row: Row, columns: dict[str, set[type]]) -> None:
    """Adds a row's columns to `columns`. A whole number that Parquet can't hold counts as text."""
    for name, value in row.items():
        kind = str if type(value) is int and abs(value) >= 2**63 else float if isinstance(value, float) else type(value)
        columns.setdefault(name, set()).update(() if value is None else [kind])


def write_rows(rows: Iterable[Row], columns: Columns, path: Path, suffix: str) -> None:
    if suffix == ".parquet":
        _write_parquet(iter(rows), columns, path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == ".jsonl":
            file.writelines(as_text(row) + "\n" for row in rows)
            return
        writer = csv.writer(file)
        writer.writerow(map(_as_spreadsheet_text, columns))
        writer.writerows([_as_spreadsheet_text(row.get(name)) for name in columns] for row in rows)


def extend_parquet(source: Path, added: Iterator[Row], columns: Columns, path: Path) -> None:
    """Copies a Parquet file with further columns. Its own keep their types and their features."""
    table, schema = parquet.ParquetFile(source), _schema(columns)
    whole = pyarrow.schema([*table.schema_arrow, *schema], table.schema_arrow.metadata)
    with parquet.ParquetWriter(path, whole) as writer:
        for batch in table.iter_batches(BATCH_ROWS):
            more = pyarrow.RecordBatch.from_pylist(list(islice(added, len(batch))), schema)
            writer.write_batch(pyarrow.RecordBatch.from_arrays([*batch.columns, *more.columns], schema=whole))


def _as_spreadsheet_text(value: Any) -> str:
    """A spreadsheet would run a cell that starts as a formula does, and shows one with an apostrophe as text."""
    text = as_text(value)
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _schema(columns: Columns) -> Any:
    """A column of lists, of objects or of mixed types holds JSON text."""
    kinds: Sequence[tuple[set[type], Any]] = [
        ({bool}, pyarrow.bool_()),
        ({int}, pyarrow.int64()),
        ({float}, pyarrow.float64()),
        ({int, float}, pyarrow.float64()),
    ]
    return pyarrow.schema(
        (name, next((kind for types, kind in kinds if types == found), pyarrow.string()))
        for name, found in columns.items()
    )


def _write_parquet(rows: Iterator[Row], columns: Columns, path: Path) -> None:
    schema = _schema(columns)
    change = {field.name: {pyarrow.string(): as_text, pyarrow.float64(): float}.get(field.type) for field in schema}
    with parquet.ParquetWriter(path, schema) as writer:
        while batch := list(islice(rows, BATCH_ROWS)):
            cells = [
                {
                    name: to(value) if value is not None and (to := change[name]) else value
                    for name, value in row.items()
                }
                for row in batch
            ]
            writer.write_batch(pyarrow.RecordBatch.from_pylist(cells, schema))
