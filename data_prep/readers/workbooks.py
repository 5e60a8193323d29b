"""Excel workbooks, with each cell as the text that it shows."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import groupby, islice
from operator import itemgetter
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import openpyxl
from openpyxl.utils.escape import unescape

from data_prep.readers.records import Record
from data_prep.readers.tables import LINES_ABOVE_HEADER, IsHeader, records_under_header
from retort.errors import InputError, first_line

MAX_UNPACKED_BYTES = 2**28  # merged cells can be read only with the whole workbook in memory
_DECORATION = re.compile(r'\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]')  # of which only a currency's sign is shown
_NUMBER_FORMAT = re.compile(r"([^#0?]*)([#,]*0(?:,?0)*)(?:\.(0*)(#*))?([^#0?,]*)")
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def workbook_records(name: str, file: IO[bytes], is_header: IsHeader) -> Iterator[Record]:
    """Reads the one visible sheet that has the wanted columns."""
    try:
        _refuse_unfit(name, zipfile.ZipFile(file))
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            book = openpyxl.load_workbook(file, data_only=True, keep_links=False)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, ParseError) as error:
        raise InputError(f"{name} can't be read as a workbook, or has a password: {first_line(error)}") from error
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    openings = [(sheet, line, row) for sheet in sheets for line, row in islice(_rows(sheet), LINES_ABOVE_HEADER)]
    headers = [opening for opening in openings if is_header(opening[2])]
    if len(titles := dict.fromkeys(sheet.title for sheet, _, _ in headers)) > 1:
        raise InputError(f"{name} has rows on several sheets: {', '.join(titles)}. Save each that you want as a file.")
    # Failing that, the likeliest header, so that the error can list its columns.
    for sheet, line, _ in (headers or sorted(openings, key=lambda opening: -min(sum(map(bool, opening[2])), 2)))[:1]:
        yield from records_under_header(name, (row for row in _rows(sheet) if row[0] >= line))


def _refuse_unfit(name: str, archive: zipfile.ZipFile) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise InputError(f"{name} unpacks to over the limit of 256 MiB for a workbook. Save it as CSV UTF-8.")
    for sheet in (member for member in archive.namelist() if member.startswith("xl/worksheets/")):
        if cell := _UNCALCULATED.search(archive.read(sheet)):
            raise InputError(f"{name}: the formula in {cell[1].decode()} has no result. Save it again from Excel.")


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that hold anything. A cell that is merged downwards belongs to each of its rows."""
    cells = {place: cell for place, cell in sheet._cells.items() if cell.value is not None}  # iter_rows fills the gaps
    for merged in sheet.merged_cells.ranges:
        cells |= dict.fromkeys(merged.left, merged.start_cell)
    for line, places in groupby(sorted(cells), key=itemgetter(0)):
        shown = {column: _shown(cells[line, column]) for _, column in places}
        yield line, [shown.get(column, "") for column in range(1, max(shown) + 1)]


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(Decimal(f"{value:.15g}" if isinstance(value, float) else value), cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else re.sub(r"\r\n?", "\n", unescape(str(value)))


def _number(value: Decimal, number_format: str) -> str:
    """Applies the formats that change what a number says: leading zeros, decimals, percent and currency."""
    if not (parts := _NUMBER_FORMAT.fullmatch(_DECORATION.sub(r"\1", number_format.partition(";")[0]))):
        return f"{value:f}"
    before, digits, decimals, optional, after = parts.groups("")
    with localcontext(rounding=ROUND_HALF_UP):
        text = (
            f"{abs(value) * (100 if '%' in before + after else 1):{',' * (',' in digits)}.{len(decimals + optional)}f}"
        )
    whole, _, fraction = text.partition(".")
    fraction = fraction[: len(decimals)] + fraction[len(decimals) :].rstrip("0")
    return (
        "-" * (value < 0) + before + whole.zfill(digits.count("0")) + "." * bool(fraction) + fraction + after
    ).strip()
