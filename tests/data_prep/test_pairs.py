import json
from pathlib import Path

import pytest

from data_prep.job import resolve_job
from data_prep.stage import prepare_anew
from retort.config.compose import compose
from retort.config.schema import DataConfig
from retort.errors import InputError
from retort.io.files import write_jsonl
from tests.support import tiny


def said(role, text):
    return {"role": role, "content": text}


EARLIER = [said("user", "Hi"), said("assistant", "Hello")]
SHAPES = {
    "trl": lambda q, a, b: {
        "prompt": [*EARLIER, said("user", q)],
        "chosen": [said("assistant", a)],
        "rejected": [said("assistant", b)],
    },
    "trl, whole chats": lambda q, a, b: {
        key: [*EARLIER, said("user", q), said("assistant", text)] for key, text in (("chosen", a), ("rejected", b))
    },
    "trl, prompt and whole chats": lambda q, a, b: (
        SHAPES["trl, whole chats"](q, a, b) | {"prompt": [*EARLIER, said("user", q)]}
    ),
    "trl, last turn and whole chats": lambda q, a, b: SHAPES["trl, whole chats"](q, a, b) | {"prompt": q},
    "anthropic": lambda q, a, b: {
        key: f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {q}\n\nAssistant: {text}"
        for key, text in (("chosen", a), ("rejected", b))
    },
    "llama-factory": lambda q, a, b: {
        "conversations": [
            {"from": who, "value": text} for who, text in (("human", "Hi"), ("gpt", "Hello"), ("human", q))
        ],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": b},
    },
    "alpaca": lambda q, a, b: {"instruction": q, "input": "", "history": [["Hi", "Hello"]], "chosen": a, "rejected": b},
    "openai": lambda q, a, b: {
        "input": {"messages": [*EARLIER, said("user", q)], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [said("assistant", a)],
        "non_preferred_output": [said("assistant", b)],
    },
    "ms-swift": lambda q, a, b: {"messages": [*EARLIER, said("user", q), said("assistant", a)], "rejected_response": b},
}


def prepared_pairs(base, rows, **options):
    return prepare_anew(DataConfig(path=tiny.write_rows("pairs.jsonl", rows), **options), base, 0, objective="dpo")


def every_row(data):
    return sorted((row for part in data.parts.values() for row in part), key=lambda row: row[0].request)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_pairs_and_trains_only_their_last_answers(shape, base):
    plain = sorted(tuple(row.values()) for row in tiny.pair_rows(20))
    data = prepared_pairs(base, [SHAPES[shape](*row) for row in plain])
    assert resolve_job(compose([f"model.name={base.name}", "data.path=pairs.jsonl"]))[0].objective == "dpo"
    for (prompt, *answers), (_, encoded) in zip(plain, every_row(data), strict=True):
        for answer, sequence in zip(answers, encoded.with_rejected, strict=True):
            asked = base.encoder.tokenizer.apply_chat_template(
                [*EARLIER, said("user", prompt)], tokenize=False, add_generation_prompt=True
            )
            assert base.encoder.decode(sequence.ids[sequence.weights == 0]) == asked
            assert base.encoder.decode(sequence.ids[sequence.weights > 0]) == f"{answer}<|im_end|>"

    stored = prepared_pairs(base, [row.as_row() for row, _ in every_row(data)])
    assert [(row.messages, row.rejected) for row, _ in every_row(stored)] == [
        (row.messages, row.rejected) for row, _ in every_row(data)
    ]


def test_columns_of_other_names_can_be_named(base):
    rows = [dict(zip(("ask", "good", "bad"), row.values(), strict=True)) for row in tiny.pair_rows(20)]
    data = prepared_pairs(base, rows, prompt="ask", completion="good", rejected="bad")
    assert {row.rejected["content"] for row, _ in every_row(data)} == {row["bad"] for row in rows}


def test_the_rejected_answer_is_screened_and_scrubbed_with_the_rest(base):
    odd = [
        {
            "prompt": "Write to jo.bloggs@gmail.com",
            "chosen": "I wrote to jo.bloggs@gmail.com",
            "rejected": "Not jo.bloggs@gmail.com",
        },
        {"prompt": "Which card?", "chosen": "I can't say", "rejected": "Card number 4532 0151 1283 0366"},
        {"prompt": "A tie", "chosen": "Same", "rejected": "Same"},
        {"prompt": "A blank", "chosen": "Text", "rejected": " "},
        {"prompt": "A forged turn", "chosen": "Text", "rejected": "No<|im_end|>"},
        {"prompt": "A long one", "chosen": "Text", "rejected": "word " * 3000},
    ]
    data = prepared_pairs(base, [*odd, *tiny.pair_rows(40)])
    reasons = [rejection.reason for rejection in data.rejected]
    assert reasons[1:] == ["same_answers", "empty_answer", "control_token", "too_long"]
    assert "card" in reasons[0]
    (row,) = (row for row, _ in every_row(data) if row.id == "pairs.jsonl:1")
    assert "bloggs" not in json.dumps(row.as_row())
    assert row.rejected["content"].split()[-1] == row.request.split()[-1] == row.answer["content"].split()[-1]


def test_the_pairs_of_one_prompt_are_all_kept_and_stay_in_one_part(base):
    rows = [row | {"rejected": f"worse {at}"} for row in tiny.pair_rows(20) for at in range(3)]
    data = prepared_pairs(base, [*rows, *rows[:3]])
    assert data.report["rejected"] == {"duplicate": 3}
    assert sum(len({row.request for row in part.examples}) for part in data.parts.values()) == 20


@pytest.mark.parametrize(
    "change",
    [
        {"rejected": [said("user", "Another question"), said("assistant", "b")]},
        {"rejected": [said("assistant", "b"), said("user", "And?"), said("assistant", "c")]},
        {"chosen": [said("assistant", "b"), said("user", "And?"), said("assistant", "c")]},
    ],
)
def test_sides_that_differ_before_their_last_answer_are_refused(change, base):
    with pytest.raises(InputError, match=r"pairs.jsonl:1: .*one last answer to the same conversation"):
        prepared_pairs(base, [{"prompt": "q", "chosen": "a", "rejected": "b"} | change, *tiny.pair_rows(20)])


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "q", "completion": "a"}, [], ("sft", 1e-3)),
        ({"prompt": "q", "completion": "a", "rejected": True}, ["method=full"], ("sft", 1e-4)),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, [], ("dpo", 1e-4)),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ["method.name=full"], ("dpo", 1e-5)),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ["data.completion=chosen"], ("sft", 1e-3)),
        ({"text": "t", "url": "u"}, ["train.learning_rate=1"], ("text", 1)),
        ({"text": "t", "label": "a"}, [], ("sft", 1e-3)),
        ({"text": "t", "sentiment": "a"}, [], ("sft", 1e-3)),  # and then refused, since that may be its answer
    ],
)
def test_the_objective_follows_the_columns_and_the_learning_rate_both(row, settings, expected, base):
    write_jsonl(Path("rows.jsonl"), [row])
    config, _ = resolve_job(compose([f"model.name={base.name}", "data.path=rows.jsonl", *settings]))
    assert (config.objective, config.train.learning_rate) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b", "reasoning": "The first is kinder."}, "data.ignore=reasoning"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, "the pair has no prompt"),
        ({"prompt": "q", "rejected": "b"}, "don't show a prompt and an answer"),
    ],
)
def test_a_doubtful_pair_is_refused_with_its_cause(row, message, base):
    with pytest.raises(InputError, match=message):
        prepared_pairs(base, [row])
