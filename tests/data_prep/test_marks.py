"""Keys and columns that change what a row means."""

import datasets
import pytest

from data_prep.readers.records import BadRow
from retort.errors import InputError
from tests.data_prep.test_formats import example, said, shared
from tests.support import tiny


def all_rows(data):
    return [row for part in data.parts.values() for row in part.examples]


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"train": False},
        {"Training": "false"},
        {"masked": True},
        {"feedback": {"rating": "thumbsDown"}},
        {"label": False},
    ],
)
def test_a_turn_marked_not_to_be_trained_has_weight_0(mark):
    chat = tiny.chat("Hi", "Bad", "No", "Good").messages
    found = example({"messages": [chat[0] | mark, chat[1] | mark, chat[2], chat[3] | {"loss": True}]})
    assert found.messages == [chat[0], chat[1] | {"weight": 0}, *chat[2:]]


@pytest.mark.parametrize(
    ("column", "good", "bad", "reason"),
    [
        ("label", True, False, "thumbs_down"),
        ("label", "TRUE", "FALSE", "thumbs_down"),
        ("kto_tag", 1, 0, "thumbs_down"),
        ("Thumbs Down", False, True, "thumbs_down"),
        ("feedback", None, "👎", "thumbs_down"),
        ("rating", 1, -1, "thumbs_down"),
        ("user-feedback", [1], [0], "thumbs_down"),
        ("Thumbs up/down", "Up", "Down", "thumbs_down"),
        ("is_helpful", 1.0, 0.0, "thumbs_down"),
        ("masked", False, True, "marked_untrained"),
        ("train", True, False, "marked_untrained"),
    ],
)
def test_answers_marked_as_poor_are_set_aside_and_counted(column, good, bad, reason, prepared, capsys):
    rows = [row | {column: bad if at % 5 == 0 else good} for at, row in enumerate(tiny.colour_rows(50))]
    data = prepared(rows)
    assert [(r.line, r.reason) for r in data.rejected] == [(line, reason) for line in range(1, 51, 5)]
    assert f"data.ignore={column}" in capsys.readouterr().out
    assert not prepared(rows, ignore=column).rejected


def test_a_label_that_may_be_the_class_or_a_verdict_stops_the_run(prepared, filler):
    is_sky = [row | {"label": row["completion"] == "blue"} for row in filler]
    numbered = [row | {"completion": row["prompt"], "label": at % 2} for at, row in enumerate(filler)]
    for rows, poor, left in ((is_sky, "false", 10), (numbered, "0", 20)):
        with pytest.raises(InputError, match=f'data.exclude={{label:."{poor}".}}.*data.ignore=label'):
            prepared(rows)
        assert len(all_rows(prepared(rows, exclude={"label": poor}))) == left
    assert not prepared([row | {"label": int(row["label"])} for row in is_sky]).rejected


@pytest.mark.parametrize(
    ("column", "values"), [("helpful", (0, 3, 12)), ("Weight", (0, 3.5, 1)), ("label", ("true", "false", "half-true"))]
)
def test_a_mark_with_other_values_too_stops_the_run(column, values, prepared, filler):
    with pytest.raises(InputError, match=f"data.ignore={column}"):
        prepared([row | {column: values[at % 3]} for at, row in enumerate(filler)])


def test_a_trace_export_gives_only_its_finished_generations(prepared, filler):
    kinds = [{"type": "SPAN"}, {"level": "ERROR"}, {"finish_reason": "length"}, *[{}] * 37]
    rows = [row | {"traceId": "t", "type": "GENERATION"} | kind for row, kind in zip(filler, kinds, strict=True)]
    assert [r.reason for r in prepared(rows).rejected] == ["not_a_generation", "failed_request", "cut_off"]


def test_a_failed_formula_is_set_aside(prepared, filler):
    errors = [{"prompt": "my refund", "completion": "#N/A"}, {"prompt": "#NAME?", "completion": "blue"}]
    data = prepared([*errors, {"prompt": "Why #N/A?", "completion": "#1"}, *filler])
    assert [(r.line, r.reason) for r in data.rejected] == [(1, "spreadsheet_error"), (2, "spreadsheet_error")]


@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"conversations": [shared("human", "Hi")], "chosen": shared("gpt", "Hello"), "rejected": shared("gpt", "Go")},
        {"chosen": tiny.chat("Hi", "Hello").messages, "rejected": tiny.chat("Hi", "Go").messages},
        {"prompt": "Hi", "chosen": tiny.chat("Hi", "Hello").messages, "rejected": tiny.chat("Hi", "Go").messages},
    ],
)
def test_preferences_are_tuned_on_only_when_asked(pair):
    with pytest.raises(BadRow, match=r"data\.completion=chosen"):
        example(pair)
    assert example(pair, completion="chosen").messages == tiny.chat("Hi", "Hello").messages


def test_pictures_and_choices_that_the_model_wouldnt_see_are_refused():
    row = {"question": "Which?", "answer": "B"}
    for column, remedy in (("images", "text only"), ("choices", r"data\.prompt=\[question,choices\]")):
        with pytest.raises(BadRow, match=remedy):
            example(row | {column: ["a", "b"]})
        assert example(row | {column: ["a", "b"]}, ignore=column).meta == {column: ["a", "b"]}
    assert example(row | {"images": []}).meta == {"images": []}


def test_a_parquet_picture_is_refused_under_any_name(prepared):
    rows = datasets.Dataset.from_list([{"prompt": "What?", "answer": "A cat", "scan": {"bytes": b"x", "path": "a"}}])
    rows.cast_column("scan", datasets.Image(decode=False)).to_parquet("rows.parquet")
    with pytest.raises(InputError, match="column scan holds pictures"):
        prepared("rows.parquet")


def test_reasoning_is_trained_unless_removed(prepared, filler, base):
    rows = [row | {"Chain of thought": "Think of it."} for row in filler]
    trained = prepared(rows).train.encoded[0].sequences[0].answers()[0].tolist()
    assert base.encoder.decode(trained).startswith("<think>\nThink of it.\n</think>\n\n")
    rows[0]["completion"] = "<think>Hm.</think>" + rows[0]["completion"]
    removed = [row.messages for row in all_rows(prepared(rows, reasoning="remove"))]
    assert removed == [row.messages for row in all_rows(prepared(filler))]
    assert "reasoning_content" not in example({"prompt": "a", "completion": "b", "reasoning": "on"}).answer


def test_the_summary_names_what_goes_unused(prepared, filler, capsys):
    rows = [
        {"messages": [said("user", row["prompt"], mood="calm"), said("assistant", row["completion"])]}
        | {"hint": "Look up", "blank": None, "topic": at % 2}
        for at, row in enumerate(filler)
    ]
    assert prepared(rows, stratify="topic").report["unused_columns"] == ["hint", "messages[].mood"]
    assert "not trained on: hint, messages[].mood" in capsys.readouterr().out
