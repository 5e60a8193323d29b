"""CSV and TSV, as spreadsheets and people save them."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, zip_longest

from data_prep.readers.records import MAX_ROW_CHARACTERS, BadRow, Record, column_key
from retort.errors import InputError

IsHeader = Callable[[Sequence[str]], bool]
SEPARATORS = ",\t;|"
LINES_ABOVE_HEADER = 20


def table_records(name: str, lines: Iterator[str], is_header: IsHeader) -> Iterator[Record]:
    opening = list(islice(lines, LINES_ABOVE_HEADER))
    if not any(text.strip() for text in opening):
        opening += lines
    if not any(text.strip() for text in opening):
        return
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top, separator = _find_header(opening, is_header)
    # "a, b" in the header means that the space belongs to the separator. Elsewhere it is the cell's indentation.
    spaced = all(cell.startswith(" ") for cell in opening[top].rstrip().rstrip(separator).split(separator)[1:])
    yield from records_under_header(name, _rows(name, chain(opening[top:], lines), top, separator, spaced), separator)


def records_under_header(
    name: str, rows: Iterator[tuple[int, list[str] | BadRow]], separator: str | None = None
) -> Iterator[Record]:
    """Takes numbered rows, the header first. With no separator they are a sheet's, which end at their last cell."""
    line, header = next(rows)
    if isinstance(header, BadRow):
        raise InputError(f"{name}:{line}: {header}.")
    header = _named(name, line, header)
    for line, cells in rows:
        if isinstance(cells, BadRow):
            yield Record(line, cells)
        elif not any(cell.strip() for cell in cells) or _is_repeat(cells, header):
            continue
        elif separator is None:
            beyond = {f"column {n}": cell for n, cell in enumerate(cells, 1) if n > len(header) and cell.strip()}
            yield Record(line, dict(zip_longest(header, cells[: len(header)], fillvalue="")) | beyond)
        elif separator == "\t" and _is_several_rows(cells):
            raise InputError(f'{name}:{line}: a cell that starts with " runs over the next rows. Quote it as CSV does.')
        elif len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
            hint = f"; text that holds {separator!r} or a line break needs quotes around it"
            yield Record(line, BadRow(f"the row has {len(cells)} cells, but the header has {len(header)}{hint}"))
        else:
            yield Record(line, dict(zip(header, cells, strict=False)))


def _find_header(opening: list[str], is_header: IsHeader) -> tuple[int, str]:
    """The first line that names the wanted columns under some separator; above it may be a title."""
    readings = [
        (index, separator, next(csv.reader([text], delimiter=separator, skipinitialspace=True)))
        for index, text in enumerate(opening)
        if text.strip()
        for separator in SEPARATORS
    ]
    found = next((reading for reading in readings if is_header(reading[2])), None)
    # Failing that, the likeliest one, so that the error can list its columns.
    index, separator, _ = found or max(readings, key=lambda reading: min(len([c for c in reading[2] if c]), 2))
    return index, separator


def _rows(
    name: str, lines: Iterator[str], top: int, separator: str, spaced: bool
) -> Iterator[tuple[int, list[str] | BadRow]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        line = top + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f'a quote is misplaced ({error}); inside a quoted cell, write " as ""'
            if top + reader.line_num > line:  # it may have swallowed any number of rows, so it can't be skipped
                raise InputError(f"{name}:{line}: {cause}.") from error
            yield line, BadRow(cause)


def _named(name: str, line: int, cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    header = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    if repeated := [key for key, count in Counter(map(column_key, header)).items() if count > 1]:
        raise InputError(f"{name}:{line}: the header names {repeated[0]!r} twice. Rename one of them.")
    return header


def _is_repeat(cells: list[str], header: list[str]) -> bool:
    """Exports joined end to end repeat their header."""
    return [cell.lstrip("\ufeff").strip() for cell in cells[: len(header)]] == header


def _is_several_rows(cells: list[str]) -> bool:
    """Many programs write TSV with no quoting, so two stray quotes can enclose whole rows."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)
