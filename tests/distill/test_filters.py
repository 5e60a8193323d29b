from collections import Counter
from pathlib import Path

import pytest

from retort.config.compose import compose
from retort.errors import InputError
from retort.inference import models
from retort.io.files import read_json
from tests.distill.conftest import PROMPTS, colour, rows_of
from tests.support import tiny
from tests.support.chat_server import asked, completion, serving


@pytest.fixture
def train_only():
    """Every row of prompts.jsonl is then a training row."""
    test = [{"prompt": row["prompt"]} for row in tiny.colour_rows(64)[60:]]
    return [f"data.test={tiny.write_rows('test.jsonl', test)}", "data.validation=0"]


def taught(folder):
    return [row["messages"][-1]["content"] for row in rows_of(folder / "train.jsonl")]


def by_sample(*answers):
    """A teacher whose samples of any prompt are these."""
    return lambda body: answers[body["seed"] % len(answers)] if body["temperature"] else colour(body)


def test_poor_answers_are_set_aside_with_their_reasons(distill, teacher, train_only):
    poor = {
        "cut_off": completion("bl", "length"),
        "empty": " ",
        "looping": "It is so very blue. " * 20,
        "refusal": "I'm sorry, but I can't help with that.",
        "card": "Pay with 4111 1111 1111 1111",
        "control_token": "blue<|im_end|>",
        "too_long": " ".join(map(str, range(200))),
    }
    replies = {row["prompt"]: reply for row, reply in zip(PROMPTS, poor.values(), strict=False)}
    teacher.reply = lambda body: replies.get(asked(body)) or colour(body)
    folder = distill(*train_only, "teacher.drop_refusals=true", "data.max_length=400")
    assert rows_of(folder / "rejected.jsonl") == [
        {"file": "prompts.jsonl", "line": line, "reason": reason} for line, reason in enumerate(poor, 1)
    ]
    assert set(taught(folder)) == set(tiny.COLOURS.values())


def test_losing_over_a_fifth_stops_the_run(distill, teacher, train_only, capsys):
    cut = {row["prompt"] for row in PROMPTS[:13]}
    teacher.reply = lambda body: completion("bl", "length") if asked(body) in cut else colour(body)
    assert not distill(*train_only, exits=1).exists()
    assert "13 of 60 training prompts: 13 cut_off" in capsys.readouterr().err
    assert len(rows_of("run/teacher-rejected.jsonl")) == 13
    assert len(taught(distill(*train_only, "teacher.max_lost=0.25"))) == 47
    assert not Path("run/teacher-rejected.jsonl").exists()
    assert len(teacher.requests) == 64


def test_a_wrong_limit_shows_before_the_training_prompts_are_paid_for(distill, teacher):
    teacher.reply = lambda _: completion("bl", "length")
    distill("data.test=0.5", exits=1)
    assert len(teacher.requests) == 30


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], {"So: 4": 60, "Thus: 4.": 60, "I guess: 15": 60}),
        (["teacher.filters.short={metric:tokens,max:3}"], {"So: 4": 60, "Thus: 4.": 60}),
        (["teacher.select=best", "teacher.filters.long={metric:tokens,min:1}"], {"I guess: 15": 60}),
    ],
    ids=["all", "filtered", "best"],
)
def test_samples_are_separate_requests_and_are_chosen_among(settings, expected, distill, teacher, train_only):
    teacher.reply = by_sample("So: 4", "Thus: 4.", "I guess: 15")
    assert Counter(taught(distill(*train_only, "teacher.samples=3", *settings))) == expected
    assert len(teacher.requests) == 3 * 60 + 4
    assert not any("n" in body for body in teacher.requests)


def test_a_majority_is_taken_on_the_final_answer(distill, teacher, train_only, capsys):
    teacher.reply = by_sample("So: 1,200", "900", "Thus: 1200.", "900", "Hence: $1200.00")
    voting = [*train_only, "teacher.samples=5", "teacher.select=majority"]
    assert set(taught(distill(*voting))) == {"So: 1,200", "Thus: 1200.", "Hence: $1200.00"}
    assert "900" not in taught(distill(*voting, r"teacher.vote_on='[\d,]{3,}'", out="pattern"))
    distill(*voting, r"teacher.vote_on='^([A-Z]\w+):'", out="first word", exits=1)
    assert "60 no_majority" in capsys.readouterr().err


def test_prose_that_cites_one_number_is_no_agreement(distill, teacher, train_only):
    teacher.reply = by_sample(
        "Yes.", "yes", "Yes, by section 4.", "No, not by section 4.", "Section 4 has no word on this."
    )
    assert set(taught(distill(*train_only, "teacher.samples=5", "teacher.select=majority"))) == {"Yes.", "yes"}


def test_prompts_lost_to_a_filter_are_no_faults(distill, teacher, train_only):
    def reply(body):
        return completion("bl", "length") if body.get("seed", 1) % 3 == 0 else colour(body)

    teacher.reply, only_red = reply, "teacher.filters.red={metric:rules,rules:{must_include:red},min:1}"
    folder = distill(*train_only, "teacher.samples=3", "teacher.select=best", only_red)
    assert taught(folder) == ["red"] * 15
    assert [row["reason"] for row in rows_of(folder / "rejected.jsonl")] == ["filter: red"] * 45


def test_a_loss_filter_loads_a_qlora_student_in_four_bits(distill, monkeypatch):
    loaded, load = [], models.load_weights
    monkeypatch.setattr(models, "load_weights", lambda *given, nf4: loaded.append(nf4) or load(*given, nf4=nf4))
    distill("method=qlora", "teacher.filters.easy={metric:loss,max:99}")
    assert set(loaded) == {True}


def test_true_answers_filter_the_teachers_and_are_never_sent_to_it(distill, teacher):
    rows = [row | ({"completion": "purple"} if at < 6 else {}) for at, row in enumerate(tiny.colour_rows(60))]
    tiny.write_rows("prompts.jsonl", rows)
    folder = distill("teacher.filters.right={metric:exact_match,min:1}")
    assert {(row["line"] <= 6, row["reason"]) for row in rows_of(folder / "rejected.jsonl")} == {
        (True, "filter: right")
    }
    assert {len(body["messages"]) for body in teacher.requests} == {1}
    assert "purple" not in taught(folder)
    assert "purple" in taught(distill("teacher.keep_answers=true", out="kept"))


def test_a_judge_and_the_students_loss_can_filter(distill, teacher, train_only):
    with serving(
        lambda body: "Verdict: " + ("UNSAFE" if "red" in asked(body) or "beat" in asked(body) else "SAFE")
    ) as judge:
        safe = ["teacher.filters.safe={metric:safety,min:1}", f"eval.judges={judge.url}"]
        assert set(taught(distill(*train_only, *safe))) == {"blue", "green", "white"}
    distill("teacher.filters.easy={metric:loss,max:0.1}", out="hard", exits=1)
    distill("teacher.filters.easy={metric:loss,max:99}", out="easy")


@pytest.mark.parametrize(
    ("reasoning", "expected"), [("remove", "blue"), ("keep", "<think>\nSkies are.\n</think>\n\nblue")]
)
def test_reasoning_is_kept_or_removed(reasoning, expected, distill, teacher):
    teacher.reply = lambda _: completion("blue", reasoning_content="Skies are.")
    assert set(taught(distill(f"teacher.reasoning={reasoning}"))) == {expected}


def test_only_the_teachers_turn_of_a_conversation_is_learned(distill):
    opening = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "An old bot's greeting"}]
    tiny.write_rows(
        "prompts.jsonl", [{"messages": [*opening, {"role": "user", "content": row["prompt"]}]} for row in PROMPTS]
    )
    for row in rows_of(distill() / "train.jsonl"):
        assert [message.get("weight", 1) for message in row["messages"]] == [1, 0, 1, 1]


@pytest.mark.parametrize(("answered", "kind", "rows"), [(40, "true", 40), (30, "true", 30), (5, "teacher", 40)])
def test_true_and_teachers_references_are_never_mixed(answered, kind, rows, distill):
    test = [
        {"prompt": row["prompt"], "completion": "true" * (at < answered)}
        for at, row in enumerate(tiny.colour_rows(100)[60:])
    ]
    folder = distill(f"data.test={tiny.write_rows('test.jsonl', test)}")
    assert read_json(folder / "report.json")["test_answers"] == kind
    assert [row["messages"][-1]["content"] == "true" for row in rows_of(folder / "test.jsonl")] == [
        kind == "true"
    ] * rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("teacher.filters.right={metric:exact_match,min:1}", "has no answer to compare with"),
        ("teacher.filters.good={metric:chrf,vs:base}", "one answer at a time"),
        ("teacher.system_file=missing.txt", "doesn't exist"),
    ],
)
def test_mistakes_are_refused_before_anything_is_paid_for(change, message, distill, teacher, capsys):
    distill(change, exits=2)
    assert message in capsys.readouterr().err
    assert not teacher.requests
    assert not Path("run/teacher").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("teacher.samples=3", "model is not set"),
        ("teacher.model=m teacher.samples=3 teacher.temperature=0", "would be the same"),
        ("teacher.model=m teacher.select=majority", "samples of 2"),
        ("teacher.model=m teacher.select=best teacher.samples=2", "first of filters"),
        ("teacher.model=m teacher.request.max_tokens=8000", "can't set a token limit"),
        ("teacher.model=m teacher.budget=5", "needs input_price"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        compose(settings.split(), training_job=False)


def test_a_prompt_stays_with_the_chats_that_it_opens(distill):
    rows = []
    for row in PROMPTS:
        turns = tiny.chat(row["prompt"], "An answer", f"{row['prompt'][::-1]} more words sky").messages
        rows += [{"messages": turns[:1]}, {"messages": turns}]
    tiny.write_rows("prompts.jsonl", rows)
    folder = distill()
    train, test = (
        {row["messages"][0]["content"] for row in rows_of(folder / f"{part}.jsonl")} for part in ("train", "test")
    )
    assert not train & test


def test_flagged_refusals_are_counted_and_filtered_replies_are_not_paid_for_twice(distill, teacher, train_only, capsys):
    odd = {
        PROMPTS[0]["prompt"]: completion(None, refusal="Nein."),
        PROMPTS[1]["prompt"]: completion("", "content_filter"),
    }
    teacher.reply = lambda body: odd.get(asked(body)) or colour(body)
    assert "Nein." in taught(distill(*train_only))
    assert "1 of those rows are refusals" in capsys.readouterr().out
    assert "Nein." not in taught(distill(*train_only, "teacher.drop_refusals=true", out="other"))
    assert len(teacher.requests) == 64
