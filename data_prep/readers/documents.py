"""A row of raw text."""

from typing import Any

from data_prep.readers.columns import Columns
from data_prep.readers.records import BadRow, as_text, is_blank
from retort.example import CONTINUES, Example


def read_document(row_id: str, fields: dict[str, Any], columns: Columns) -> Example:
    meta, values = {name: fields[name] for name in columns.spare}, [fields[name] for name in columns.completion]
    match values:
        case [[{"role": "assistant", "content": str(text)} as stored]]:  # a window, as a run stores it
            continues = {CONTINUES: True} if stored.get(CONTINUES) else {}
            return Example(row_id, [{"role": "assistant", "content": text} | continues], meta=meta)
    if name := next((name for name in columns.completion if isinstance(fields[name], list | dict)), None):
        raise BadRow(f"{name} holds a list or an object, and the objective is text, which takes plain text")
    return Example.of_text(row_id, "\n\n".join(as_text(value) for value in values if not is_blank(value)), meta)
