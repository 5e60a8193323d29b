"""What every reader yields, the limits they share, and how column names compare."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """Why a row can't be read. It never holds the row's text."""


class SetAside(Exception):
    """The row is readable, and not one to train on. Its argument is the reason, as rejected.jsonl gives it."""


@dataclass(frozen=True, slots=True)
class Record:
    """A row as read: JSON values by column, once they have passed `checked`. A row that can't be read is a BadRow."""

    line: int  # where the row starts; in Parquet and one-line JSON, its number
    fields: dict[str, Any] | BadRow


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Customer ID` and `customer_id` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def cell(fields: dict[str, Any], column: str, missing: Any = None) -> Any:
    """Also looks inside `meta`, where a run's own data files keep their columns."""
    nested = [fields[name] for name in ("meta", "metadata") if isinstance(fields.get(name), dict)]
    key = column_key(column)
    return next((v for place in (fields, *nested) for name, v in place.items() if column_key(name) == key), missing)


def first_of(fields: dict[str, Any], *keys: str) -> Any:
    """Returns the first of these keys' values that is there and not null."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


class WrittenNumber(float):
    """A number that was written otherwise than Python would, as 19.90 or 1e3 is."""

    written: str


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return value.written if isinstance(value, WrittenNumber) else json.dumps(value, ensure_ascii=False)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _decimal(written: str) -> float:
    if repr(plain := float(written)) == written:
        return plain
    number = WrittenNumber(written)
    number.written = written
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise BadRow("an object has the same key twice")
    return fields


# pandas writes a missing value as NaN.
JSON = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=_decimal,
    parse_constant=lambda name: None if name == "NaN" else name,
)


def parse_json(text: str, what: str = "the line") -> Any:
    try:
        value = JSON.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from error
    except RecursionError as error:
        raise BadRow(TOO_DEEP) from error
    except ValueError as error:
        raise BadRow(f"{what} holds a number too long to read") from error
    return checked(value, text)


def parse_cell(value: Any, what: str) -> Any:
    """Parses text that holds a list or an object: as JSON, or as pandas writes one. Other values pass through."""
    if not isinstance(value, str) or not value.strip():
        return None if isinstance(value, str) else value
    try:
        parsed = parse_json(value, what)
    except BadRow:
        literal = value.strip().replace("}\n {", "}, {")  # a numpy array has no commas
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes that Python doesn't know
            return parse_json(json.dumps(ast.literal_eval(literal)), what)
        raise
    is_encoded_twice = isinstance(parsed, str) and parsed.startswith(("[", "{"))
    return parse_cell(parsed, what) if is_encoded_twice else parsed


def checked(value: Any, text: str) -> Any:
    """`value`, which was parsed from the JSON `text`, if it is within the limits."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    if text.count("{") + text.count("[") > MAX_NESTING:
        level = [value] if isinstance(value, list | dict) else []
        for _ in range(MAX_NESTING):
            inner = (item for nest in level for item in (nest.values() if isinstance(nest, dict) else nest))
            level = [item for item in inner if isinstance(item, list | dict)]
        if level:
            raise BadRow(TOO_DEEP)
    if re.search(r"\\u[dD][89a-fA-F]", text) and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        raise BadRow("the text holds half of a \\u surrogate pair, as when an emoji is cut in two")
    return value
