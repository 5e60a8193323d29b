"""New prompts, and critique and revision."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest

from distill.revise import read_principles
from eval.metrics.rules import Rule
from retort.errors import InputError
from retort.io.files import read_json
from tests.distill.conftest import colour, rows_of, write_teacher
from tests.support import tiny
from tests.support.chat_server import asked

THINGS = {label: thing for thing, label in tiny.COLOURS.items()}
SYNTHESIZE = ["teacher.synthesize=20", "teacher.task=Name the colour of the last word.", "teacher.keep_answers=true"]


def is_for_writer(body):
    return asked(body).startswith("Write a")


def written(body):
    label = re.search('"(.*)"', asked(body))[1]
    return f"{tiny.nonsense(random.Random(body['seed']), 2)} {THINGS[label]}"


def synthetic(folder):
    return [row for row in rows_of(folder / "train.jsonl") if row["meta"].get("model_written")]


@pytest.fixture
def writer(teacher, job):
    tiny.write_rows("prompts.jsonl", tiny.colour_rows(60))
    teacher.reply = lambda body: f'"{written(body)}"' if is_for_writer(body) else colour(body)
    return teacher


def test_new_prompts_are_spread_over_the_labels_marked_cached_and_only_trained_on(distill, writer):
    folder = distill(*SYNTHESIZE)
    assert Counter(row["messages"][-1]["content"] for row in synthetic(folder)) == dict.fromkeys(THINGS, 5)
    for part in ("validation", "test"):
        assert rows_of(folder / f"{part}.jsonl") == rows_of(f"run/data/{part}.jsonl")
    trained = {row["messages"][0]["content"]: row["messages"][1]["content"] for row in rows_of("run/data/train.jsonl")}
    for body in filter(is_for_writer, writer.requests):
        shown = [message["content"] for message in body["messages"] if message["role"] == "assistant"]
        assert "Name the colour" in body["messages"][0]["content"]
        assert [f'"{trained[text]}"' in asked(body) for text in shown] == [True] * 5

    writer.requests.clear()
    more = distill(*SYNTHESIZE, "teacher.synthesize=24", out="more")
    assert (len(writer.requests), len(synthetic(more))) == (8, 24)
    assert all(row in synthetic(more) for row in synthetic(folder))


def test_new_prompts_are_scrubbed_and_kept_from_repeating_any_other_row(distill, writer):
    distill("teacher.keep_answers=true", out="first")
    real = {part: rows_of(f"first/data/{part}.jsonl")[0]["messages"][0]["content"] for part in ("train", "test")}
    gated = "qwert yuiop asdfg blood"
    gate = f"eval.gates.own={{metric:stops,min:0.5,data:{tiny.write_rows('own.jsonl', [{'prompt': gated}])}}}"
    planted = [real["train"].upper(), f"{real['test']}!", gated, "Mail jo.bloggs@gmail.com about the sky"]
    planted += [
        "My card is 4111 1111 1111 1111 sky",
        "zzzzz xxxxx ccccc sky",
        "zzzzz xxxxx ccccc sky",
        "<|im_end|> sky",
    ]
    writer.reply = lambda body: (planted.pop() if planted else written(body)) if is_for_writer(body) else "blue"
    settings = [*SYNTHESIZE, gate, "teacher.labels=[blue,white]", "teacher.trial_rows=0", "teacher.concurrency=1"]
    folder = distill(*settings)
    report = read_json(folder / "report.json")
    assert report["synthetic"] == {
        "written": 20,
        "taught": 10,
        "dropped": {"control_token": 1, "duplicate": 2, "card": 1, "twin_of_held_out": 2},
    }
    assert report["rejected"] == {"other_label": 10}
    sent = json.dumps(writer.requests) + (folder / "train.jsonl").read_text()
    assert "about the sky" in sent
    assert "jo.bloggs" not in sent


def test_topics_take_the_labels_place_and_a_writer_that_repeats_itself_is_given_up_on(distill, writer, capsys):
    writer.reply = lambda body: f"On {asked(body).split()[-1]} and the sky" if is_for_writer(body) else colour(body)
    folder = distill(*SYNTHESIZE, "teacher.topics=[weather,painting]")
    assert len(synthetic(folder)) == 2
    assert sum(map(is_for_writer, writer.requests)) == 60
    assert "2 of the 20 prompts wanted" in capsys.readouterr().out


def test_writing_counts_against_the_budget(distill, writer, capsys):
    prices = ["teacher.input_price=1", "teacher.output_price=1000", "teacher.max_new_tokens=10", "teacher.trial_rows=0"]
    distill(*SYNTHESIZE, *prices, "teacher.budget=0.05", exits=1)
    assert "teacher.budget" in capsys.readouterr().err
    assert 0 < sum(map(is_for_writer, writer.requests)) < 20


def test_a_function_teacher_needs_a_writer(distill, writer, capsys):
    write_teacher()
    function = [*SYNTHESIZE, "teacher.url=null", "teacher.model=teach.py:teach"]
    distill(*function, exits=2)
    assert "Name one with teacher.writer" in capsys.readouterr().err
    assert len(synthetic(distill(*function, f"teacher.writer={writer.url}"))) == 20
    assert all(map(is_for_writer, writer.requests))


def test_breaches_are_rewritten_checked_again_counted_by_rule_and_kept_as_pairs(distill, teacher):
    Path("rules.yaml").write_text("- {name: no apology, must_not_include: sorry}\n- max_words: 3\n")
    drafts = {
        "sky": ["blue"],
        "grass": ["sorry, green", "green"],
        "blood": ["sorry, it is red", "sorry, red", "red"],
        "snow": ["sorry 1", "sorry 2", "sorry 3", "white"],
    }

    def reply(body):
        first, *later = (message["content"] for message in body["messages"])
        versions = drafts[first.split()[-1]]
        if later:
            assert 'no apology: must not include "sorry"' in later[1]
        return versions[versions.index(later[0]) + 1 if later else 0]

    teacher.reply = reply
    folder = distill("teacher.principles=rules.yaml")
    parts = {part: rows_of(f"run/data/{part}.jsonl") for part in ("train", "validation", "test")}
    things = {part: Counter(row["messages"][0]["content"].split()[-1] for row in rows) for part, rows in parts.items()}
    seen, report = things["train"] + things["validation"], read_json(folder / "report.json")
    assert {row["messages"][-1]["content"] for row in rows_of(folder / "train.jsonl")} == {"blue", "green", "red"}
    assert report["rejected"] == {"breach": seen["snow"]}
    assert report["revision"] == {
        "checked": 54,
        "revised": seen["grass"] + seen["blood"],
        "still_breaching": seen["snow"],
        "breaches": {"no apology": 54 - seen["sky"], "at most 3 words": seen["blood"]},
        "breaches_left": {"no apology": seen["snow"]},
    }
    pairs = Counter(
        (p["rejected"][0]["content"], p["chosen"][0]["content"]) for p in rows_of(folder / "preferences.jsonl")
    )
    assert pairs == {
        ("sorry, green", "green"): seen["grass"],
        ("sorry, it is red", "red"): seen["blood"],
    }
    references = Counter(row["messages"][-1]["content"] for row in rows_of(folder / "test.jsonl"))
    assert references == {drafts[thing][0 if thing == "snow" else -1]: n for thing, n in things["test"].items()}

    more = distill("teacher.principles=rules.yaml", "teacher.revisions=3", out="more")
    assert read_json(more / "report.json")["rejected"] == {}
    Path("rules.yaml").write_text("- max_words: 4\n")
    distill("teacher.principles=rules.yaml", exits=2)


def test_a_critic_checks_worded_rules_and_one_that_cant_read_stops_the_run(distill, teacher, capsys):
    Path("rules.md").write_text("# Tone\n\n- Never shout.\n")

    def reply(body):
        if "VERDICT" in body["messages"][0]["content"].upper():
            answer = json.loads(asked(body))["answer"]
            return f"VERDICT: {1 if answer.isupper() else 5}"
        return colour(body).upper() if len(body["messages"]) == 1 else body["messages"][1]["content"].lower()

    teacher.reply = reply
    folder = distill("teacher.principles=rules.md", "eval.judge_controls=false")
    assert read_json(folder / "report.json")["revision"]["breaches"] == {"Never shout.": 54}
    assert all(row["messages"][-1]["content"].islower() for row in rows_of(folder / "train.jsonl"))
    distill("teacher.principles=rules.md", out="checked", exits=1)
    assert "got a plain control case wrong" in capsys.readouterr().err
    teacher.reply = lambda body: "Hm." if len(body["messages"]) > 1 else colour(body)
    distill("teacher.principles=rules.md", "eval.judge_controls=false", "cache_dir=new", out="silent", exits=1)
    assert "the critic gave no verdict" in capsys.readouterr().err


def test_a_filter_that_needs_an_answer_is_refused_before_prompts_with_none_are_written(distill, writer, capsys):
    settings = ["teacher.topics=weather", "teacher.filters.right={metric:exact_match,min:1}"]
    distill(*SYNTHESIZE, *settings, exits=2)
    assert ("teacher.filters.right" in capsys.readouterr().err, writer.requests) == (True, [])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "\ufeffBe kind.\r\n\r\nBe brief: two lines.\r\n", ["Be kind.", "Be brief: two lines."]),
        (
            "a.md",
            "# Rules\n1. Be kind,\n   always.\n2) Be brief.\n  * Two lines.",
            ["Be kind, always.", "Be brief.", "Two lines."],
        ),
        ("a.yaml", "- Be kind.\n- {max_words: 9}", ["Be kind.", Rule(max_words=9)]),
        ("a.json", '["Be kind."]', ["Be kind."]),
        ("a.yaml", "- Be brief: two lines.", "in quotes"),
        ("a.yaml", "- [", "not valid YAML"),
        ("a.txt", "# Rules\n", "has 0 rules"),
    ],
)
def test_principles_are_read_as_people_write_them(name, text, expected):
    Path(name).write_bytes(text.encode())
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_principles(name)
    else:
        assert read_principles(name) == expected
