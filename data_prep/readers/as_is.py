"""Rows that are the test itself: read as they stand, never scrubbed, deduplicated or set aside."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from data_prep.readers.columns import Columns, find_columns
from data_prep.readers.files import read_records
from data_prep.readers.formats import read_row
from data_prep.readers.records import BadRow, SetAside
from retort.config.schema import DataConfig
from retort.errors import InputError
from retort.example import Example
from retort.io.files import read_users_text
from retort.io.sources import Source, resolve_sources


@dataclass(frozen=True)
class AsIs:
    examples: list[Example]
    answer_columns: set[str]


def read_as_is(key: str, names: Sequence[str], data: DataConfig, *, with_system: bool = True) -> AsIs:
    """A row may be a prompt alone. Any row that can't be read stops the run."""
    system = read_users_text("data.system_file", data.system_file).strip() if with_system and data.system_file else ""
    found = AsIs([], set())
    encoding = data.encoding if key.startswith("data.") else None
    for place, fields in records_as_is(key, resolve_sources(key, names, "test"), data, encoding):
        try:
            found.examples.append(example_of(place, fields, data, system))
            found.answer_columns.update(_columns(list(fields), data).completion)
        except BadRow as problem:
            raise InputError(f"{key}: {place}: {problem}.") from problem
        except SetAside as reason:
            raise InputError(f"{key}: {place}: it can't be tested on ({reason}). Remove the row.") from reason
    if not found.examples:
        raise InputError(f"{key}: {', '.join(names)} has no rows.")
    return found


def records_as_is(
    key: str, sources: Sequence[Source], data: DataConfig, encoding: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row's place and its columns. A line that is no row stops the command."""
    for source in sources:
        for record in read_records(source, lambda header: _is_header(header, data), encoding):
            if isinstance(record.fields, BadRow):
                raise InputError(f"{key}: {source.name}:{record.line}: {record.fields}.")
            yield f"{source.name}:{record.line}", record.fields


def _columns(names: Sequence[str], data: DataConfig) -> Columns:
    """Such a file may name its columns as the training file does, or in the usual way."""
    for tried in (data, replace(data, completion=(), system=None)):
        with suppress(BadRow):
            return find_columns(names, tried, needs_answer=False)
    return find_columns(names, replace(data, prompt=(), completion=(), system=None), needs_answer=False)


def _is_header(names: Sequence[str], data: DataConfig) -> bool:
    with suppress(BadRow):
        return bool(_columns(names, data))
    return False


def example_of(place: str, fields: dict[str, Any], data: DataConfig, system: str) -> Example:
    """Raises BadRow or SetAside. `system` goes to a row that has no system prompt."""
    example = read_row(place, fields, _columns(list(fields), data)).example
    if not any(message["role"] == "user" and message["content"].strip() for message in example.messages):
        raise BadRow("its prompt is empty")
    example = example.awaiting_answer().with_greeting_untrained().with_system(system)
    answer = {key: value for key, value in example.answer.items() if key != "weight"}
    return replace(example, messages=[*example.prompt, answer])
