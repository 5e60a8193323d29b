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

PAIRS = "pairs"  # as an objective to read by: `auto`, but a `text` column is a prompt


@dataclass(frozen=True)
class AsIs:
    examples: list[Example]
    answer_columns: set[str]


def read_as_is(
    key: str, names: Sequence[str], data: DataConfig, *, with_system: bool = True, objective: str = "sft"
) -> AsIs:
    """A row may be a prompt alone. Any row that can't be read stops the run.

    With any objective but `sft` a row may be a pair, and with `text` or `auto` a document.
    """
    system = read_users_text("data.system_file", data.system_file).strip() if with_system and data.system_file else ""
    found = AsIs([], set())
    encoding = data.encoding if key.startswith("data.") else None
    for place, fields in records_as_is(key, resolve_sources(key, names, "test"), data, encoding, objective):
        try:
            found.examples.append(example_of(place, fields, data, system, objective))
            found.answer_columns.update(_columns(list(fields), data, objective).completion)
        except BadRow as problem:
            raise InputError(f"{key}: {place}: {problem}.") from problem
        except SetAside as reason:
            raise InputError(f"{key}: {place}: it can't be tested on ({reason}). Remove the row.") from reason
    if not found.examples:
        raise InputError(f"{key}: {', '.join(names)} has no rows.")
    return found


def records_as_is(
    key: str, sources: Sequence[Source], data: DataConfig, encoding: str | None, objective: str = "sft"
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row's place and its columns. A line that is no row stops the command."""
    for source in sources:
        for record in read_records(
            source, lambda header: _is_header(header, data, objective), encoding, objective == "text"
        ):
            if isinstance(record.fields, BadRow):
                raise InputError(f"{key}: {source.name}:{record.line}: {record.fields}.")
            yield f"{source.name}:{record.line}", record.fields


def _columns(names: Sequence[str], data: DataConfig, objective: str) -> Columns:
    """Such a file may name its columns as the training file does, or in the usual way."""
    if objective != "sft" and (found := _columns_of_any_kind(names, data, objective)):
        return found
    with suppress(BadRow):
        return find_columns(names, replace(data, rejected=None) if data.rejected else data, needs_answer=False)
    with suppress(BadRow):
        return find_columns(names, replace(data, completion=(), rejected=None, system=None), needs_answer=False)
    return find_columns(names, data.with_usual_columns(), needs_answer=False)


def _columns_of_any_kind(names: Sequence[str], data: DataConfig, objective: str) -> Columns | None:
    """Under the usual names, only a pair or a document counts here."""
    takes_documents = objective in ("auto", "text")
    kind = "auto" if objective == PAIRS or (objective == "text" and "messages" in names) else objective
    with suppress(BadRow):
        found = find_columns(names, data, needs_answer=kind == "auto", objective=kind)
        if takes_documents or not found.is_document:
            return found
    with suppress(BadRow):
        found = find_columns(names, data.with_usual_columns(), objective="auto")
        if found.rejected or (found.is_document and takes_documents):
            return found
    return None


def _is_header(names: Sequence[str], data: DataConfig, objective: str) -> bool:
    with suppress(BadRow):
        return bool(_columns(names, data, objective))
    return False


def example_of(place: str, fields: dict[str, Any], data: DataConfig, system: str, objective: str = "sft") -> Example:
    """Raises BadRow or SetAside. `system` goes to a row that has no system prompt."""
    reading = read_row(place, fields, _columns(list(fields), data, objective))
    if (example := reading.example).is_text and reading.columns.is_document and objective != "sft":
        if not example.has_answer:
            raise BadRow("its text is empty")
        return example
    if not any(message["role"] == "user" and message["content"].strip() for message in example.messages):
        raise BadRow("it is a document, with no prompt" if reading.columns.is_document else "its prompt is empty")
    example = example.awaiting_answer().with_greeting_untrained().with_system(system)
    answer = {key: value for key, value in example.answer.items() if key != "weight"}
    return replace(example, messages=[*example.prompt, answer])
