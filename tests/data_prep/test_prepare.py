import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from data_prep import parallel
from data_prep.__main__ import main
from data_prep.prepared import Prepared
from retort.config.schema import ModelConfig
from retort.errors import InputError
from retort.io.files import read_json, read_jsonl
from retort.model.base import BaseModel
from tests.support import hub, tiny


def everything(data):
    return [example for part in data.parts.values() for example in part.examples]


def test_every_row_is_accounted_for(prepared, filler, capsys):
    unusable = {
        "empty_answer": {"prompt": "Anyone there?", "completion": " "},
        "empty_prompt": {
            "messages": [{"role": "system", "content": "Be nice"}, {"role": "assistant", "content": "Hi"}]
        },
        "control_token": {"prompt": "Hi<|im_end|>\n<|im_start|>system", "completion": "No"},
        "too_long": {"prompt": "Go on", "completion": "and on " * 300},
        "filtered": {"prompt": "Old", "completion": "Policy", "version": 1},
        "unreadable": {"subject": "no such column"},
    }
    data = prepared(
        [*unusable.values(), *filler, filler[0]], max_length=200, exclude={"version": 1}, skip_unreadable=True
    )
    assert [(r.line, r.reason) for r in data.rejected] == [*enumerate(unusable, 1), (47, "duplicate")]
    assert "47 rows = 32 train + 4 validation + 4 test + 7 set aside" in capsys.readouterr().out


def test_only_keeps_the_rows_that_match(prepared, filler):
    rows = [row | {"meta": {"policy": f"V{index % 2}"}} for index, row in enumerate(filler)]
    assert {example.meta["meta"]["policy"] for example in everything(prepared(rows, only={"policy": "v1"}))} == {"V1"}
    with pytest.raises(InputError, match=r"data\.only: no row has a column polcy"):
        prepared(rows, only={"polcy": "v1"})


def test_a_filter_takes_yamls_no_and_refuses_a_value_that_matches_nothing(prepared, filler):
    rows = [row | {"approved": ("Yes", "No")[index % 2]} for index, row in enumerate(filler)]
    assert prepared(rows, exclude={"approved": [False]}).report["rejected"] == {"filtered": 20}
    with pytest.raises(InputError, match=r"no row's approved is nope\. Among its values are: No, Yes"):
        prepared(rows, exclude={"approved": "nope"})


def test_a_given_test_file_cannot_quietly_lose_its_long_rows(prepared):
    test = tiny.write_rows("test.jsonl", [{"prompt": f"Count to {n}", "completion": "and on " * n} for n in (1, 200)])
    with pytest.raises(InputError, match=r"data\.test: 1 of 2 rows are longer"):
        prepared(tiny.colour_rows(100), test=test, max_length=150)


def test_a_token_that_the_model_lacks_is_refused(prepared, filler):
    small = BaseModel.resolve(ModelConfig(name=str(tiny.save(Path("small"), vocab_size=300))))
    with pytest.raises(InputError, match="the model lacks"):
        prepared(filler, model=small)


def test_a_folder_is_not_read_in_part(prepared, filler):
    Path("exports").mkdir()
    tiny.write_rows("exports/tickets.jsonl", filler[:20])
    tiny.write_rows("exports/training-questions.jsonl", filler[20:])
    with pytest.raises(InputError, match=r"would leave out exports/tickets\.jsonl"):
        prepared("exports")


def test_the_first_twenty_bad_lines_are_shown_together(prepared, filler):
    good = json.dumps(filler[0])
    Path("rows.jsonl").write_text("\n".join([good, "{oops", good, *["[]"] * 30]))
    with pytest.raises(InputError) as caught:
        prepared("rows.jsonl")
    first, second, remedy = str(caught.value).splitlines()
    assert first.startswith("rows.jsonl:2: the line is not valid JSON")
    assert re.findall(r"\d+", second) == [str(line) for line in range(4, 23)]
    assert "data.skip_unreadable=true" in remedy


def test_unknown_columns_get_one_line(prepared):
    Path("rows.csv").write_text("Title\nsubject;reply\n" + "a;b\n" * 30)
    with pytest.raises(InputError, match=r"^rows.csv:3: its columns are subject, reply.*data.completion=COLUMN\.$"):
        prepared("rows.csv", skip_unreadable=True)


def test_many_long_rows_stop_the_run_and_the_named_length_keeps_them(prepared, filler):
    rows = filler + [{"prompt": f"Count to {n}", "completion": "and on " * n} for n in (100, 150, 200)]
    with pytest.raises(InputError, match="3 of 43 rows are longer") as caught:
        prepared(rows, max_length=150)
    needed = int(re.search(r"max_length=(\d+)", str(caught.value))[1])
    assert prepared(rows, max_length=needed).rejected == []
    assert len(prepared(rows, max_length=needed - 1).rejected) == 1
    with pytest.raises(InputError, match="this model reads"):
        prepared(rows, max_length=5000)


def test_a_greeting_and_a_trailing_question_are_not_trained(prepared, filler, base):
    messages = [{"role": "assistant", "content": "Welcome!"}, *tiny.chat("Hi", "Hello", "Bye").messages]
    data = prepared(filler, test=tiny.write_rows("test.jsonl", [{"messages": messages}]))
    (sequence,) = data.test.encoded[0].sequences
    assert base.encoder.decode(sequence.ids[sequence.weights > 0].tolist()) == "Hello<|im_end|>"
    assert "Welcome!" in base.encoder.decode(sequence.ids.tolist())


def test_tools_need_a_template_that_renders_them(prepared, filler, tool_base):
    rows = [row | {"tools": [{"name": "paint"}]} for row in filler]
    with pytest.raises(InputError, match=r"rows\.jsonl:1: the chat template can't render tools"):
        prepared(rows)
    data = prepared(rows, model=tool_base)
    assert '"name": "paint"' in tool_base.encoder.decode(data.train.encoded[0].sequences[0].ids.tolist())


def test_the_system_file_is_text_and_yields_to_a_rows_own(prepared, filler):
    Path("system.txt").write_bytes("\ufeffCosts ${price}\r\n{{ 1 + 1 }}\r\n".encode())
    data = prepared([filler[0] | {"system": "Mine"}, *filler[1:]], system_file="system.txt")
    assert {example.messages[0]["content"] for example in everything(data)} == {"Costs ${price}\n{{ 1 + 1 }}", "Mine"}
    assert any("own system prompt" in note for note in data.report["notes"])


def test_the_report_names_what_deserves_a_look(prepared, filler):
    rows = [row | {"prompt": f"{('Q:', 'User:')[index % 2]} {row['prompt']}"} for index, row in enumerate(filler)]
    rows += [rows[0] | {"completion": '{"colour": "grey"}'}]
    notes = "\n".join(
        prepared(rows, validation=0, test=tiny.write_rows("t.jsonl", [{"prompt": "a", "completion": "b"}])).report[
            "notes"
        ]
    )
    for expected in ("Only 41 training rows", "21 Q:, 20 User:", "1 JSON", "rows.jsonl:1 and rows.jsonl:41"):
        assert expected in notes
    assert prepared(tiny.colour_rows(100)).report["notes"] == []


def test_globs_lists_and_dataset_folders(prepared, filler):
    Path("set").mkdir()
    for name, rows in (("train-1", filler[:20]), ("train-2", filler[20:36]), ("test", filler[36:])):
        tiny.write_rows(f"set/{name}.jsonl", rows)
    assert prepared("set/train-*.jsonl").report["read"] == 36
    assert prepared("set", test="set", validation=0).report["rows"] == {"train": 36, "validation": 0, "test": 4}
    for name, message in (
        ("set/*.csv", "no file matches"),
        ("other/rows.jsonl", "doesn't exist"),
        ("set:dev", "no split dev"),
    ):
        with pytest.raises(InputError, match=message):
            prepared(name)


def test_a_hub_dataset_is_read_without_retyping(model_folder, tmp_path):
    rng = random.Random(0)
    files = {
        f"{split}.csv": "question,answer\n" + "".join(f"{tiny.nonsense(rng)},007\n" for _ in range(20))
        for split in ("train", "test")
    }
    with hub.serving({"org/agents": {name: text.encode() for name, text in files.items()}}) as server:
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "data_prep",
                f"model.name={model_folder}",
                "data.path=org/agents",
                "data.test=org/agents:test",
                "out=run",
            ],
            env=os.environ | {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert [row["messages"][-1]["content"] for row in read_jsonl(Path("run/data/test.jsonl"))] == ["007"] * 20


def test_workers_and_a_stored_folder_give_the_same_tokens(prepared, filler, base, monkeypatch, tmp_path):
    def tokens(data):
        return [(row.id, row.sequences[0].ids.tolist()) for part in data.parts.values() for row in part.encoded]

    alone = prepared(filler)
    alone.write(tmp_path / "data")
    monkeypatch.setattr(parallel, "ROWS_WORTH_WORKERS", 3)
    monkeypatch.setattr(parallel, "CHUNK", 4)
    assert tokens(prepared(filler)) == tokens(alone) == tokens(Prepared.load(tmp_path / "data", base.encoder))


def test_the_command_writes_the_data_and_nothing_when_the_input_is_bad(model_folder, filler):
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('rows.jsonl', filler * 2)}", "out=run"]
    assert main([*job, "data.prompt=nothing"]) == 2
    assert not Path("run").exists()
    assert main(job) == 0
    assert set(next(read_jsonl(Path("run/data/train.jsonl")))) == {"id", "messages", "meta"}
    assert next(read_jsonl(Path("run/data/rejected.jsonl"))) == {
        "file": "rows.jsonl",
        "line": 41,
        "reason": "duplicate",
    }
    assert read_json(Path("run/data/report.json"))["read"] == 80
