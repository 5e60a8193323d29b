"""Parquet files, with the types that the datasets library records in them."""

import json
from collections.abc import Iterator
from typing import IO, Any

import datasets
import pyarrow.parquet

from data_prep.readers.marks import MEDIA_CELL
from data_prep.readers.records import BadRow, Record, parse_json
from retort.errors import InputError, first_line


def parquet_records(name: str, file: IO[bytes]) -> Iterator[Record]:
    table = pyarrow.parquet.ParquetFile(file)
    features: dict[str, Any] = {}
    for column in table.schema_arrow:
        try:
            features |= datasets.Features.from_arrow_schema(pyarrow.schema([column], table.schema_arrow.metadata))
        except (ValueError, TypeError, KeyError) as error:
            if b"huggingface" in (table.schema_arrow.metadata or {}):  # else it is a plain type that datasets lacks
                raise InputError(
                    f"{name}: the datasets library can't read its features: {first_line(error)}"
                ) from error
    batches = table.iter_batches(batch_size=1024)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        try:
            fields = {column: _decoded(value, features.get(column)) for column, value in row.items()}
            # Through JSON, so that dates and decimals become the text that they print as.
            yield Record(number, parse_json(json.dumps(fields, ensure_ascii=False, default=_printed)))
        except BadRow as problem:
            yield Record(number, problem)
        except ValueError:
            yield Record(number, BadRow("a cell doesn't hold what its column's feature says"))


def _decoded(value: Any, feature: Any) -> Any:
    if value is None:
        return None
    if isinstance(feature, datasets.ClassLabel):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(feature, datasets.Json):
        return feature.decode_example(value)
    if hasattr(feature, "decode_example"):  # a picture, a sound, a video or a document
        return MEDIA_CELL
    if isinstance(value, dict):  # Arrow gives every object in a column the keys of all the others
        inner = feature if isinstance(feature, dict) else {}
        return {key: _decoded(item, inner.get(key)) for key, item in value.items() if item is not None}
    return [_decoded(item, getattr(feature, "feature", None)) for item in value] if isinstance(value, list) else value


def _printed(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
