import csv
import datetime
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from data_prep import writers
from retort.inference.local import LocalGenerator
from retort.io.files import read_jsonl
from tests.support import tiny
from train.__main__ import main
from train.commands import predict


@pytest.fixture
def gated(finished_run):
    return list(read_jsonl(finished_run / "eval/predictions.jsonl"))


def read(path):
    if path.endswith(".csv"):
        with Path(path).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    return parquet.read_table(path).to_pylist() if path.endswith(".parquet") else list(read_jsonl(Path(path)))


@pytest.mark.parametrize("output", ["out.jsonl", "new/out.csv", "out.parquet"])
def test_every_row_and_column_is_kept_in_order(output, finished_run, gated, capsys):
    rows = [{"id": f"00{at}", "prompt": row["prompt"]} for at, row in enumerate([*gated, gated[0]])]
    rows += [{"id": "blank", "prompt": " "}, {"id": "long", "prompt": "x " * 5000, "late": 'é, "too"\nlate'}]
    assert main(["predict", str(finished_run), tiny.write_rows("in.jsonl", rows), output]) == 0
    written = read(output)
    assert list(written[-1]) == ["id", "prompt", "late", "prediction", "confidence"]
    assert [{key: row[key] for key in given} for row, given in zip(written, rows, strict=True)] == rows
    assert [row["prediction"] or None for row in written] == [row["prediction"] for row in [*gated, gated[0]]] + [
        None
    ] * 2
    assert all(0 < float(row["confidence"]) <= 1 for row in written[:-2])
    assert "2 rows have no whole answer" in capsys.readouterr().out
    assert not list(Path(output).parent.glob(".out*"))


def test_a_parquet_file_keeps_its_types(finished_run, gated):
    table = pyarrow.table({"prompt": [gated[0]["prompt"]], "day": [datetime.date(2026, 1, 2)], "tags": [[1, 2]]})
    parquet.write_table(table, "in.parquet")
    assert main(["predict", str(finished_run), "in.parquet", "out.parquet"]) == 0
    assert parquet.read_table("out.parquet").select(table.column_names) == table


def test_text_stays_text_in_a_spreadsheet():
    cells = ["=1+1", "@SUM(A1)", " +cmd|x", "-2+3", "-2.5", -3, "a=b"]
    writers.write_rows(({"=a": cell} for cell in cells), {"=a": {str}}, Path("out.csv"), ".csv")
    assert [row["'=a"] for row in read("out.csv")] == ["'=1+1", "'@SUM(A1)", "' +cmd|x", "'-2+3", "-2.5", "-3", "a=b"]


def test_a_stopped_command_resumes_and_never_reuses_another_prompts_answer(finished_run, monkeypatch):
    rows, asked, generate = tiny.colour_rows(30), [], LocalGenerator.generate
    command = ["predict", str(finished_run), tiny.write_rows("in.jsonl", rows), "out.jsonl"]
    monkeypatch.setattr(predict, "LOOK_AHEAD", 10)

    def stopping(self, examples, limit):
        if asked == [10, 10]:
            asked.append("stop")
            raise KeyboardInterrupt
        asked.append(len(examples))
        return generate(self, examples, limit)

    monkeypatch.setattr(LocalGenerator, "generate", stopping)
    assert main(command) == 75
    assert not Path("out.jsonl").exists()
    rows[15] = rows[0]
    tiny.write_rows("in.jsonl", rows)
    assert main(command) == main([*command[:-1], "unbroken.jsonl"]) == 0
    assert asked[3:5] == [10, 5]
    assert [row["prediction"] for row in read("out.jsonl")] == [row["prediction"] for row in read("unbroken.jsonl")]


@pytest.mark.parametrize(
    ("text", "output", "message"),
    [
        ('{"prompt": "a", "Prediction": 1}', "out.csv", "already has a column Prediction"),
        ('{"prompt": "a"}', "in.jsonl", "is the input"),
        ('{"prompt": "a"}', "out.xlsx", ".jsonl, .csv, .parquet"),
        ('{"prompt": "a"}\n{"prompt', "out.csv", "in.jsonl:2"),
        ('{"body": "a"}', "out.csv", "data.prompt"),
        ("", "out.csv", "no row"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(text, output, message, finished_run, capsys):
    Path("in.jsonl").write_text(text)
    assert main(["predict", str(finished_run), "in.jsonl", output]) == 2
    assert message in capsys.readouterr().err
    assert (Path("in.jsonl").read_text(), list(Path().glob("*out*"))) == (text, [])
