"""Rows that Python code hands over: a DataFrame, a Dataset or a list. They are read as a file of them would be."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from retort.errors import InputError
from retort.io.sources import IN_MEMORY, in_memory


def is_rows(value: Any) -> bool:
    """A list of texts is a list of files."""
    if isinstance(value, list | tuple):
        return not value or any(isinstance(row, Mapping) for row in value)
    return _is_a(value, "pandas", "DataFrame") or _is_a(value, "datasets", "Dataset")


def rows_of(rows: Iterable[Any]) -> Iterator[Any]:
    """Yields each row in JSON's types. A missing value is None, and a date is the text that it prints as."""
    table: Any = rows
    for row in table.to_dict("records") if _is_a(rows, "pandas", "DataFrame") else rows:
        yield _plain(row)


@contextmanager
def as_source(key: str, rows: Any) -> Iterator[str]:
    """Yields a name under which the rows can be read. Their file is private, and goes with the block."""
    with TemporaryDirectory() as folder:
        if _is_a(rows, "datasets", "Dataset"):  # Parquet keeps its features, such as the names of its labels
            from pyarrow import parquet

            parquet.write_table(rows.with_format("arrow")[:], path := Path(folder, "rows.parquet"))
        else:
            if _is_a(rows, "pandas", "DataFrame") and not rows.columns.is_unique:
                raise InputError(f"{key}: two of the DataFrame's columns have the same name. Rename one of them.")
            with (path := Path(folder, "rows.jsonl")).open("w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows_of(rows))
        in_memory[name := IN_MEMORY + key] = path
        try:
            yield name
        finally:
            del in_memory[name]


def _is_a(value: Any, module: str, kind: str) -> bool:
    """Nobody can hold one without having imported its library, which takes seconds."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return _plain(value.tolist())
    if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and math.isnan(value)):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
