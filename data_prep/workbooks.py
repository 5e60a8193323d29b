"""Excel workbooks, with each cell as the text that it shows."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import openpyxl
from openpyxl.utils.escape import unescape

from data_prep.records import Record
from data_prep.tables import LINES_ABOVE_HEADER, IsHeader, records_under_header
from retort.errors import InputError, first_line

MAX_UNPACKED_BYTES = 2**30
_DECORATION = re.compile(r'\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]')  # of which only a currency's sign is shown
_NUMBER_FORMAT = re.compile(r"([^#0?]*)([#,]*0[0,]*)(?:\.(0+))?([^#0?E/]*)")


def workbook_records(name: str, file: IO[bytes], is_header: IsHeader) -> Iterator[Record]:
    """Reads the one visible sheet that has the wanted columns."""
    try:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{name} unpacks to over the limit of 1 GiB for a workbook. Save it as CSV UTF-8.")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        openings = {sheet: list(islice(_rows(sheet), LINES_ABOVE_HEADER)) for sheet in sheets}
        headers = {
            sheet: found[0] for sheet, rows in openings.items() if (found := [n for n, r in rows if is_header(r)])
        }
        if len(headers) > 1:
            titles = ", ".join(sheet.title for sheet in headers)
            raise InputError(f"{name} has rows on several sheets: {titles}. Save each one that you want as a file.")
        # Failing that, the likeliest header, so that the error can list its columns.
        filled = [(sheet, line, sum(map(bool, row))) for sheet, rows in openings.items() for line, row in rows]
        likeliest = max(filled, key=lambda found: min(found[2], 2), default=None)
        if chosen := next(iter(headers.items()), likeliest):
            yield from records_under_header(name, islice(_rows(chosen[0]), chosen[1] - 1, None))
    except (zipfile.BadZipFile, KeyError, ValueError, ParseError) as error:
        raise InputError(f"{name} can't be read as a workbook, or has a password: {first_line(error)}") from error


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs record too small a size
    return enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)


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
    before, digits, decimals, after = parts.groups("")
    with localcontext(rounding=ROUND_HALF_UP):
        text = f"{abs(value) * (100 if '%' in before + after else 1):{',' * (',' in digits)}.{len(decimals)}f}"
    whole, point, fraction = text.partition(".")
    return ("-" * (value < 0) + before + whole.zfill(digits.count("0")) + point + fraction + after).strip()
