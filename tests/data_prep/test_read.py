import csv
import datetime
import gzip
import io
import json
import re
from functools import partial
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.readers.columns import names_the_columns
from data_prep.readers.files import read_records
from data_prep.readers.records import MAX_ROW_CHARACTERS, BadRow
from retort.config.schema import DataConfig
from retort.errors import InputError
from retort.io.sources import Source

ROWS = [
    {"prompt": "007", "completion": "None"},
    {"prompt": "2024-01-05", "completion": "NA"},
    {"prompt": 'Say "hi", twice; then\tstop', "completion": "    indented\n\nGrüße 1.10\u2028"},
]


def records(name, content=None):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(Source(name, Path(name)), partial(names_the_columns, data=DataConfig(path=name))))


def read(name, content=None):
    return [record.fields for record in records(name, content)]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


SAVED = {
    "clean.csv": table(),
    "excel.CSV": "\ufeff" + table().replace("\n", "\r\n"),
    "old_mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "sep_line.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Support export, March\n,\n\n" + table(),
    "blank_rows.csv": table().replace("None\n", "None\n\n,\n , \n"),
    "all_quoted.csv": table(quoting=csv.QUOTE_ALL),
    "empty_columns.csv": table().replace("completion\n", "completion,,\n").replace("None\n", "None,,\n"),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "unicode.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "big_endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "powershell.jsonl": lines().encode("utf-16"),
    "clean.jsonl": lines(),
    "windows.jsonl": "\ufeff" + lines().replace("\n", "\r\n\r\n"),
    "no_last_newline.ndjson": lines().removesuffix("\n"),
    "zipped.jsonl.gz": gzip.compress(lines().encode()),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": lines(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(name):
    assert read(name, SAVED[name]) == ROWS


CELL = st.text(st.sampled_from(" \t\n,;|\"'\\#07aé中\u2028\x85\x0c"), max_size=8)
ROW = st.fixed_dictionaries({"prompt": CELL.filter(str.strip), "completion": CELL, "note": CELL})


@given(st.lists(ROW, min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_every_format(rows, separator):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert read("rows.parquet") == rows
    assert read("rows.csv", table(rows, delimiter=separator)) == rows
    assert read("rows.jsonl", lines(rows)) == rows
    assert read("rows.json", json.dumps(rows, indent=1)) == rows


def test_a_space_after_the_comma_goes_only_if_the_header_has_one():
    assert read("typed.csv", 'prompt, completion\nHi, "Well, hello"\n') == [
        {"prompt": "Hi", "completion": "Well, hello"}
    ]
    assert read("code.csv", "prompt,completion\nHi,  pass\n") == [{"prompt": "Hi", "completion": "  pass"}]


def test_parquet_gains_no_null_keys_and_dates_stay_text():
    rows = [{"m": [{"a": 1}, {"b": 2}], "day": datetime.date(2024, 1, 5)}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    assert read("rows.parquet") == [{"m": [{"a": 1}, {"b": 2}], "day": "2024-01-05"}]


def test_a_class_label_is_read_as_its_name():
    features = datasets.Features({"label": datasets.ClassLabel(names=["spam", "ham"])})
    datasets.Dataset.from_dict({"label": [1, 0, -1]}, features).to_parquet("rows.parquet")
    assert read("rows.parquet") == [{"label": "ham"}, {"label": "spam"}, {"label": None}]


def test_datasets_own_types_are_read_as_it_reads_them():
    kinds = {"labels": datasets.List(datasets.ClassLabel(names=["joy", "fear"])), "call": {"schema": datasets.Json()}}
    rows = [{"labels": [1, 0], "call": {"schema": {"item": {"default": None}}}}]
    datasets.Dataset.from_list(rows, datasets.Features(kinds)).to_parquet("rows.parquet")
    assert read("rows.parquet") == [{"labels": ["fear", "joy"], "call": rows[0]["call"]}]


def test_a_code_page_is_named_and_a_byte_order_mark_overrules_it():
    text = "prompt,completion\nCafé,“£5”\n"
    for saved in (text.encode("cp1252"), text.encode("utf-8-sig"), text.encode("utf-16")):
        Path("a.csv").write_bytes(saved)
        (record,) = read_records(Source("a.csv", Path("a.csv")), lambda _: True, "cp1252")
        assert record.fields == {"prompt": "Café", "completion": "“£5”"}


def test_a_workbook_gives_the_rows_of_its_one_data_sheet():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Tickets")
    for row in (["Export, March"], [], list(ROWS[0]), *(list(row.values()) for row in ROWS), [], ["No answer"]):
        sheet.append(row)
    book.save("a.xlsx")
    assert read("a.xlsx") == [*ROWS, {"prompt": "No answer", "completion": ""}]
    assert [record.line for record in records("a.xlsx")] == [4, 5, 6, 8]

    sheet.merge_cells("B6:B8")
    book.save("a.xlsx")
    assert read("a.xlsx")[-1] == {"prompt": "No answer", "completion": ROWS[-1]["completion"]}

    book.copy_worksheet(sheet)
    book.save("a.xlsx")
    with pytest.raises(InputError, match="several sheets: Tickets, Tickets Copy"):
        read("a.xlsx")
    sheet["A4"] = "=1+1"
    book.save("a.xlsx")
    with pytest.raises(InputError, match="formula in A4 has no result"):
        read("a.xlsx")


def test_a_tables_code_page_leaves_json_beside_it_alone(prepared, filler):
    Path("a.csv").write_text(table([*filler, {"prompt": "Où?", "completion": "Là"}]), encoding="cp1252")
    Path("test.jsonl").write_text(lines([{"prompt": "Un café?", "completion": "Voilà"}]), encoding="utf-8")
    data = prepared("a.csv", test="test.jsonl", encoding="cp1252", validation=0)
    assert "Là" in [row.answer["content"] for row in data.train.examples]
    assert data.test.examples[0].answer["content"] == "Voilà"


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (7, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (7, "000", "007"),
        (19.9, "0.00", "19.90"),
        (0.125, "0%", "13%"),
        (1234.5, '"$"#,##0.00_);\\("$"#,##0.00\\)', "$1,234.50"),
        (-5, "0.0\\ [$€-407]", "-5.0 €"),
        (1234, '#,##0.00 "EUR"', "1,234.00 EUR"),
        (0.125, "0.0#%", "12.5%"),
        (1500000, '#,##0,"K"', "1500000"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 1, 5), "mm-dd-yy", "2024-01-05"),
        ("#N/A", "General", "#N/A"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
    ],
)
def test_a_workbooks_cell_is_read_as_it_is_shown(value, number_format, shown):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "completion"])
    book.active.append(["Hi", value])
    book.active["B2"].number_format = number_format
    book.save("a.xlsx")
    assert read("a.xlsx") == [{"prompt": "Hi", "completion": shown}]


def test_a_row_knows_the_line_it_starts_on():
    assert [record.line for record in records("a.csv", "Title\n" + table(ROWS[::-1]))] == [3, 6, 7]
    assert [record.line for record in records("a.json", json.dumps(ROWS, indent=1))] == [2, 6, 10]
    assert [record.line for record in records("a.json", json.dumps(ROWS))] == [1, 2, 3]
    assert [record.line for record in records("a.jsonl", "\n" + lines())] == [2, 3, 4]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "{'prompt': 1}", "not valid JSON"),
        ("a.jsonl", "[1]", "must be a JSON object"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "same key twice"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"a":' + "[" * 70 + "]" * 70 + "}", "nested deeper"),
        ("a.jsonl", '{"a":' + "[" * 100_000, "nested deeper"),
        ("a.csv", "prompt,completion\nHi,Well, hello", "3 cells, but the header has 2"),
        ("a.csv", "prompt,completion\nHi", "1 cells"),
        ("a.tsv", 'prompt\tcompletion\n"Hi" he said\tHello', "quote is misplaced"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_comes_with_its_cause(name, content, cause):
    (problem,) = read(name, content)
    assert isinstance(problem, BadRow)
    assert cause in str(problem)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ansi.csv", "prompt,completion\nGrüße,x".encode("cp1252"), "data.encoding=cp1252"),
        ("wide_unmarked.csv", "prompt,completion\na,b".encode("utf-16-le"), "UTF-16"),
        ("open_quote.csv", 'prompt,completion\na,"b\nc,d\ne,f\n', "open_quote.csv:2: a quote"),
        ("twice.csv", "prompt,completion,Note,note\na,b,c,d", "names 'note' twice"),
        ("stray.tsv", 'prompt\tcompletion\n"Broken\ta\nIt is 27"\tb\n', "stray.tsv:2: a cell that starts with"),
        ("pandas.json", '{"prompt": {"0": "a"}, "completion": {"0": "b"}}', 'orient="records"'),
        ("book.xls", "PK", "Retort reads .jsonl"),
        ("book.xlsx", "PK", "can't be read as a workbook"),
        ("array.jsonl", json.dumps(ROWS, indent=1), "Rename it to end in .json"),
        ("cut.json", json.dumps(ROWS, indent=1)[:-2], "cut.json:13: not valid JSON"),
        ("two.json", "[{}]\n[{}]", "two.json:2"),
        ("deep.json", "[" * 100_000, "nested deeper"),
        ("cut.jsonl.gz", gzip.compress(lines().encode(), mtime=0)[:-12], "can't be read"),
        ("fake.parquet", "prompt,completion", "can't be read"),
        ("huge.jsonl.gz", gzip.compress(b"a" * 2 * MAX_ROW_CHARACTERS, mtime=0), "over the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(name, content)
