import json

import pytest

from data_prep.readers.columns import find_columns
from data_prep.readers.formats import read_row
from data_prep.readers.records import BadRow
from retort.config.schema import DataConfig
from tests.support import tiny

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
ARGUMENTS = {"city": "Oslo"}
CALL = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}


def example(fields, **options):
    return read_row("row", fields, find_columns(list(fields), DataConfig(path="x", **options))).example


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value):
    return {"from": speaker, "value": value}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "Hi", "completion": "Hello"},
        {"Question ": "Hi", "ANSWER": "Hello"},
        {"instruction": "Hi", "input": "", "output": "Hello", "history": [], "system": None},
        {"input": "Hi", "output": "Hello"},
        {"text": "Hi", "category": "Hello"},
        {"messages": [said("user", "Hi"), said("assistant", "Hello", tool_calls=None, weight=1)]},
        {"messages": json.dumps([said("User", "Hi"), said("Assistant", "Hello")])},
        {"messages": [said("user", [{"type": "text", "text": t} for t in "Hi"]), said("assistant", "Hello")]},
        {"conversations": [shared("human", "Hi"), shared("gpt", "Hello")], "tools": "[]"},
        {"prompt": [said("user", "Hi")], "completion": [said("assistant", "Hello")]},
    ],
)
def test_every_format_gives_the_same_example(fields):
    found = example(fields | {"topic": 7})
    assert (found.messages, found.tools, found.meta) == (tiny.chat("Hi", "Hello").messages, None, {"topic": 7})


def test_alpaca_keeps_its_input_history_and_system():
    fields = {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]], "system": "Be exact."}
    assert example(fields).messages == tiny.chat("Hi", "Hello", "Add\n\n1 2", "3", system="Be exact.").messages


def test_named_columns_are_joined_and_others_go_to_meta():
    found = example(
        {"Subject": "A", "body": "B", "reply": {"ok": True}, "context": "C"},
        prompt=["subject", "body"],
        completion="reply",
    )
    assert (found.messages, found.meta) == (tiny.chat("A\n\nB", '{"ok": true}').messages, {"context": "C"})


def test_business_columns_are_not_taken_for_parts_of_the_chat():
    ticket = {"subject": "Hi", "queue": "Hello", "System": "Windows 11", "History": "Reopened", "Tools": "None used"}
    named = {"prompt": "subject", "completion": "queue"}
    with pytest.raises(BadRow, match=r"data\.system=System"):
        example(ticket, **named)
    found = example(ticket, system=False, **named)
    assert (found.messages, list(found.meta)) == (tiny.chat("Hi", "Hello").messages, ["System", "History", "Tools"])
    assert example(ticket, system="system", **named).messages[0] == said("system", "Windows 11")
    assert example({"user": "ann", "text": "Hi", "response": "Hello"}).meta == {"user": "ann"}


def test_answers_inside_a_prompt_are_not_trained():
    found = example({"prompt": tiny.chat("a", "b", "c").messages, "completion": "d"})
    assert [message.get("weight") for message in found.messages] == [None, 0, None, None]


@pytest.mark.parametrize(
    "fields",
    [
        {
            "messages": [
                {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
                said("tool", "cold"),
            ],
            "tools": [{"type": "function", "function": FUNCTION}],
        },
        {"messages": [said("assistant", None, function_call=CALL), said("function", "cold")], "functions": [FUNCTION]},
        {
            "conversations": [
                shared("function_call", json.dumps(CALL | {"arguments": ARGUMENTS})),
                shared("observation", "cold"),
            ],
            "tools": json.dumps([FUNCTION]),
        },
    ],
)
def test_every_way_of_writing_tools_gives_the_same_example(fields):
    found = example(fields)
    call = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    assert found.messages == [said("assistant", "", tool_calls=[call]), said("tool", "cold")]
    assert found.tools == [{"type": "function", "function": FUNCTION}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"subject": "a", "reply": "b"}, "columns are subject, reply.*data.prompt=COLUMN"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair.*data.completion=chosen"),
        ({"question": "a", "answer": "b", "response": "c"}, "could mean response or answer.*data.completion"),
        ({"messages": [said("narrator", "a")]}, "role"),
        ({"messages": [{"role": "user", "text": "a"}]}, "no content"),
        ({"messages": [said("user", [{"type": "image_url"}])]}, "text only"),
        ({"messages": [said("assistant", "a", weight=0.5)]}, "0 or 1"),
        (
            {"messages": [said("assistant", "", function_call={"name": "f", "arguments": "{"})]},
            "arguments is not valid",
        ),
        ({"messages": [said("user", "a")] * 1001}, "over the limit"),
        ({"messages": {"role": "user"}}, "must be a list"),
    ],
)
def test_what_cannot_be_understood_is_not_guessed(fields, cause):
    with pytest.raises(BadRow, match=cause):
        example(fields)
