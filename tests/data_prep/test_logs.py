import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.readers.records import BadRow, SetAside
from retort.errors import InputError
from tests.data_prep import shapes
from tests.data_prep.test_formats import example, said
from tests.support import tiny

TEXT = st.text(st.sampled_from("ab 1:\n,é中'\"\\{}[]"), max_size=8).map("x{}".format)
RESULT = TEXT.map(lambda text: json.dumps({"count": text}, ensure_ascii=False))
CHAT = st.builds(shapes.Chat, TEXT, TEXT, st.none() | TEXT, RESULT, st.none() | TEXT, TEXT)
ASKED = [said("user", "Hi")]


def expected(chat, **earlier):
    call = {"id": shapes.CALL_ID, "type": "function", "function": {"name": "stock", "arguments": {"item": chat.item}}}
    messages = [
        said("system", chat.system),
        said("user", chat.question),
        *chat.when_calling(
            said("assistant", "", tool_calls=[call], **earlier), said("tool", chat.result, tool_call_id=shapes.CALL_ID)
        ),
        said("assistant", chat.answer) | ({"reasoning_content": chat.reasoning} if chat.reasoning else {}),
    ]
    return messages, chat.when_calling({"type": "function", "function": shapes.FUNCTION}) or None


def in_cells(row, write):
    return {name: write(value) if isinstance(value, list | dict) else value or "" for name, value in row.items()}


@given(CHAT, st.sampled_from([None, json.dumps, repr, lambda value: json.dumps(json.dumps(value))]))
def test_one_chat_in_every_shape_gives_the_same_example(chat, write):
    for rows, wanted in ((shapes.datasets(chat), expected(chat)), (shapes.logs(chat), expected(chat, weight=0))):
        for row in rows:
            found = example(in_cells(row, write) if write else row)
            assert (found.messages, found.tools) == wanted, row


@pytest.mark.parametrize(
    "value",
    [
        {"role": "admin", "content": "all"},
        {"role": "user", "name": "Ann"},
        {"text": "Paris"},
        {"type": "text", "text": "Paris"},
        [{"text": "Paris", "label": "city"}],
        [{"text": "Paris", "type": "city"}],
        [{"type": "model", "value": "X5"}],
        [{"type": "file", "name": "a.txt"}],
        [{"text": "Buy milk"}, {"text": "Call Bob"}],
        {"type": "doc", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "model", "value": "Kate"},
        {"type": "ai", "content": "A poem", "confidence": 0.9},
        [{"document": {"id": 3}}],
        {"parts": ["bolt", "nut"]},
        {"choices": ["a", "b"], "status": "failed"},
        {"message": "Done", "output": {"rows": 2}},
        {"error": "no date given"},
        {"name": "stock", "arguments": {"item": "bolt"}},
        [],
    ],
    ids=json.dumps,
)
def test_real_json_stays_json(value):
    text = json.dumps(value)
    for written in (value, text):
        assert example({"prompt": written, "completion": written}).messages == tiny.chat(text, text).messages
        assert example({"input": ASKED, "output": written}).answer["content"] == text
    assert example({"messages": [*ASKED, said("assistant", text)]}).answer["content"] == text


@pytest.mark.parametrize(
    "fields",
    [
        {"request": {"model": "m", "prompt": "Hi"}, "response": {"model": "m", "response": "Hello", "done": True}},
        {"request": {"model": "m", "contents": ["Hi"]}, "response": "Hello"},
        {"input": {"args": [ASKED], "kwargs": {}}, "output": "Hello"},
        {"input": '"Hi"', "output": '"Hello"', "traceId": "t"},
        {"prompt": [{"text": "Hi"}], "completion": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]},
        {"inputs": {"prompts": ["Hi"]}, "outputs": {"generations": [[{"text": "Hello", "generation_info": None}]]}},
        {
            "input": [{"lc": 1, "id": ["messages", "HumanMessage"], "kwargs": {"content": "Hi"}}],
            "output": {"type": "AIMessageChunk", "content": "Hello"},
        },
        {"messages": "[{'role': 'user', 'content': 'Hi'}\n {'role': 'assistant', 'content': 'Hello'}]"},
        {"messages": {"messages": ASKED}, "response": {"choices": [{"message": {"content": "Hello"}}]}},
        {"inputs": {"messages": ASKED}, "outputs": {"output": "Hello"}},
        {"messages": None, "response": tiny.chat("Hi", "Hello").messages},
        {"conversation": "\n\nHuman: Hi\n\nAssistant: Hello"},
    ],
)
def test_other_tools_logs_are_read(fields):
    assert example(fields).messages == tiny.chat("Hi", "Hello").messages


def test_other_json_among_logged_answers_stops_the_run(prepared, filler):
    rows = [{"input": row["prompt"], "output": said("assistant", row["completion"])} for row in filler]
    rows[3]["output"] = {"detail": "Bad gateway"}
    with pytest.raises(InputError, match=r"rows.jsonl:4: output holds JSON that is not a message.*data.literal=true"):
        prepared(rows)
    assert [(r.line, r.reason) for r in prepared(rows, skip_unreadable=True).rejected] == [(4, "unreadable")]
    assert all(row.answer["content"].startswith("{") for row in prepared(rows, literal=True).train.examples)


def test_an_exports_quoted_answer_is_unquoted_and_a_users_is_not():
    assert example({"input": json.dumps(ASKED), "output": '"A\\nB"'}).answer["content"] == "A\nB"
    assert example({"input": "Hi", "output": '"A"'}).answer["content"] == '"A"'


def test_an_answer_that_the_request_began_is_trained_whole():
    row = {"request": {"messages": [*ASKED, said("assistant", "{")]}, "response": said("assistant", '"a": 1}')}
    assert example(row).messages == tiny.chat("Hi", '{"a": 1}').messages


def test_a_column_that_repeats_a_chats_answer_is_not_another_turn():
    chat = tiny.chat("Sum?", "It is 4.").messages
    found = example({"messages": chat, "answer": "4"})
    assert (found.messages, found.meta) == (chat, {"answer": "4"})


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ({"choices": [{"message": said("assistant", "Hel"), "finish_reason": "length"}]}, "cut_off"),
        (said("assistant", "Hel", stop_reason="max_tokens"), "cut_off"),
        ({"object": "response", "status": "incomplete", "output": []}, "cut_off"),
        ({"candidates": [{"finishReason": "SAFETY", "index": 0}]}, "failed_request"),
        ({"promptFeedback": {"blockReason": "OTHER"}}, "failed_request"),
        ({"error": {"type": "rate_limit", "message": "Slow down"}}, "failed_request"),
        ({"error": "timeout"}, "failed_request"),
        ({"type": "errored", "error": {}}, "failed_request"),
        ({"object": "error", "message": "Too long"}, "failed_request"),
        ("null", "failed_request"),
        ({"status_code": 500, "body": {}}, "failed_request"),
    ],
)
def test_a_response_that_didnt_finish_is_set_aside(response, reason):
    with pytest.raises(SetAside, match=reason):
        example({"request": {"messages": ASKED}, "response": response})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": json.dumps(ASKED)[:-3], "completion": "a"}, "starts as messages do"),
        ({"input": {"input": ASKED, "previous_response_id": "r"}, "output": "a"}, "lacks its earlier turns"),
        ({"input": ASKED, "output": [{"object": "chat.completion.chunk"}]}, "streamed"),
        ({"input": ASKED, "output": {"choices": [{"message": said("assistant", "a")}] * 2}}, "2 answers"),
        ({"input": ASKED, "output": {"outputBodyJson": {"generation": "a"}}}, "doesn't know"),
        ({"input": ASKED, "output": tiny.chat("Other", "a").messages}, "doesn't start with the prompt"),
        ({"messages": tiny.chat("Hi", "a").messages, "response": "b"}, "holds another.*data.ignore=response"),
        ({"messages": tiny.chat("Hi", "a", system="A").messages, "system": "B"}, "two different system prompts"),
        ({"prompt": [{"type": "text", "text": "What?"}, {"type": "image"}], "completion": "a"}, "text only"),
        ({"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a.png"}}]}]}, "text only"),
        ({"messages": [said("user", [{"text": "What?"}, {"hologram": {}}])]}, "text only"),
        ({"messages": [said("user", "What?", images=["a.png"])]}, "text only"),
        ({"input": ASKED, "output": {"role": "assistant"}}, "no content"),
        ({"modelInput": {"prompt": "[INST] Hi", "max_gen_len": 9}, "modelOutput": {}}, "no messages that Retort"),
        ({"input": ASKED, "output": 'data: {"object":"chat.completion.chunk"}'}, "streamed"),
        ({"input": ASKED, "output": [{"candidates": []}] * 2}, "streamed"),
        ({"input": [{"role": "user", "text": "Hi"}], "output": "a"}, "no content"),
        ({"prompt": "<image>\nWhat is it?", "completion": "a"}, "text only"),
        ({"messages": ASKED, "question": "And then?", "answer": "a"}, "question is not among its messages"),
        ({"prompt": "Hi", "response": "ChatCompletionMessage(content='a')"}, "Python object"),
        ({"body": "Hi", "response": "Hello"}, "data.prompt=COLUMN"),
    ],
)
def test_what_a_log_leaves_in_doubt_is_refused(fields, cause):
    with pytest.raises(BadRow, match=cause):
        example(fields)
