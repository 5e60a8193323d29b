import json
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from retort.inference import openai_batch
from retort.io.files import read_json
from tests.distill.conftest import PROMPTS, colour, rows_of
from tests.support import tiny
from tests.support.chat_server import asked, completion, dead_url, error

PRICES = ("teacher.input_price=100", "teacher.output_price=1000", "teacher.max_new_tokens=10")


def test_answers_are_reused_after_new_settings_and_added_prompts(distill, teacher):
    distill()
    assert len(teacher.requests) == 60
    distill("train.learning_rate=1e-5", "seed=3", "teacher.max_new_tokens=50", out="other")
    assert len(teacher.requests) == 60
    tiny.write_rows("prompts.jsonl", [{"prompt": row["prompt"]} for row in tiny.colour_rows(70)])
    distill(out="more")
    assert len(teacher.requests) == 70


@pytest.mark.parametrize(
    "change",
    ["teacher.model=other", "teacher.system_file=rules.txt", "teacher.request.top_k=3", "teacher.max_new_tokens=1"],
)
def test_whatever_decides_an_answer_is_in_its_key(change, distill, teacher):
    Path("rules.txt").write_text("Name the colour.")
    distill()
    distill(change, exits=2)
    distill(change, out="other")
    assert len(teacher.requests) == 120


def test_the_teacher_alone_gets_its_system_prompt(distill, teacher):
    Path("long.txt").write_text("Name the colour. Else write to help@acme.com.")
    Path("short.txt").write_text("Be brief.")
    teacher.reply = lambda _: "Write to help@acme.com or jo.smith@gmail.com"
    folder = distill("teacher.system_file=long.txt", "data.system_file=short.txt", "data.privacy.replace=@gmail.com")
    assert {body["messages"][0]["content"] for body in teacher.requests} == {
        Path("long.txt").read_text() + "\n\nBe brief."
    }
    for row in rows_of(folder / "train.jsonl") + rows_of(folder / "test.jsonl"):
        assert row["messages"][0]["content"] == "Be brief."
        assert "help@acme.com" in row["messages"][-1]["content"]
        assert "gmail" not in row["messages"][-1]["content"]


def test_a_dead_server_or_a_wrong_key_leaves_no_smaller_data_set(distill, teacher, monkeypatch, tmp_path):
    monkeypatch.setenv("TEACHER_KEY", "sk-very-secret")
    with dead_url() as url:
        assert not distill(f"teacher.url={url}", out="dead", exits=1).exists()

    def dying(body):
        teacher.greets = len(teacher.requests) < 58
        return colour(body) if teacher.greets else error(503)

    teacher.reply = dying
    assert not distill("teacher.key_env=TEACHER_KEY", "teacher.concurrency=1", exits=1).exists()
    teacher.reply = lambda _: error(401, "sk-very-secret is wrong")
    assert not distill("teacher.key_env=TEACHER_KEY", exits=2).exists()
    teacher.reply, teacher.requests[:] = colour, []
    assert len(rows_of(distill("teacher.key_env=TEACHER_KEY") / "train.jsonl")) == 48
    assert len(teacher.requests) == 3
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"very-secret" in path.read_bytes()]


def test_faults_and_a_kill_lose_no_prompt_and_repeat_only_what_was_in_flight(job, teacher):
    prompts = [row["prompt"] for row in PROMPTS]
    lasting = {prompts[0]: completion("bl", "length"), prompts[1]: b"{broken", prompts[2]: error(500)}
    passing = dict(zip(prompts[3:23], [error(429), error(500), b"<html>", "stall"] * 5, strict=True))
    tries, answered, halfway = Counter(), [], threading.Event()

    def reply(body):
        prompt = asked(body)
        tries[prompt] += 1
        fault = lasting.get(prompt) or (passing.get(prompt) if tries[prompt] == 1 else None)
        if fault == "stall":
            time.sleep(3)
        elif not fault:
            answered.append(prompt)
            time.sleep(0.05)
            if len(answered) >= 30:
                halfway.set()
        return fault or colour(body)

    teacher.reply = reply
    command = [sys.executable, "-m", "distill", *job, "out=run", "teacher.timeout=2", "teacher.concurrency=4"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        assert halfway.wait(300)
        process.send_signal(signal.SIGKILL)
    assert not Path("run/teacher").exists()
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0

    assert len(answered) - len(set(answered)) <= 4
    kept = [row for part in ("train", "validation", "test") for row in rows_of(f"run/teacher/{part}.jsonl")]
    assert {row["messages"][0]["content"]: row["messages"][1]["content"] for row in kept} == {
        prompt: tiny.COLOURS[prompt.split()[-1]] for prompt in prompts[3:]
    }
    assert [(row["line"], row["reason"]) for row in rows_of("run/teacher/rejected.jsonl")] == [
        (1, "cut_off"),
        (2, "no_answer: the reply is not a chat completion"),
        (3, "no_answer: HTTP 500: failed"),
    ]


def test_a_dry_run_estimates_the_cost_and_asks_nothing(distill, teacher, base, capsys):
    distill(*PRICES, "dry_run=true", "teacher.key_env=NOT_SET")
    read = sum(len(base.encoder.prompt_ids(tiny.chat(row["prompt"], ""))) for row in PROMPTS)
    shown = capsys.readouterr().out
    assert f"about {read:,} tokens read and at most 600 written" in shown
    assert f"at most about {read / 1e4 + 0.6:.2f}" in shown
    assert (teacher.headers, list(Path().glob("run"))) == ([], [])


def test_a_budget_stops_the_spending_and_counts_across_commands(distill, teacher, capsys):
    each = (10 * 100 + 2 * 1000) / 1e6
    for _ in range(2):
        assert not distill(*PRICES, "teacher.budget=0.1", exits=1).exists()
        assert 0.08 < len(teacher.requests) * each <= 0.1
    assert "raise the budget" in capsys.readouterr().err
    assert read_json(distill(*PRICES, "teacher.budget=1") / "report.json")["cost"] == pytest.approx(60 * each)
    assert len(teacher.requests) == 60


def test_batch_files_are_read_back_in_any_order_with_failed_lines(distill, teacher, monkeypatch):
    monkeypatch.setattr(openai_batch, "MOST_REQUESTS", 40)

    def requests():
        return [row for path in sorted(Path("batch").glob("requests-*")) for row in rows_of(path)]

    def result(request, status=200):
        body = completion(colour(request["body"])) if status == 200 else {"error": {"message": "no"}}
        return {
            "id": f"r{random.random()}",
            "custom_id": request["custom_id"],
            "response": {"status_code": status, "body": body},
            "error": None,
        }

    distill("teacher.batch=batch", exits=2)
    first = requests()
    assert (len(first), len(list(Path("batch").iterdir()))) == (60, 2)
    assert {(row["method"], row["url"], row["body"]["model"]) for row in first} == {
        ("POST", "/v1/chat/completions", "served")
    }

    *done, refused, failed, expired, lost = first
    tiny.write_rows("batch/output.jsonl", [*map(result, reversed(done)), result(done[0])])
    gone = {"id": "x", "custom_id": expired["custom_id"], "response": None, "error": {"code": "batch_expired"}}
    tiny.write_rows("batch/errors.jsonl", [result(refused, 400), result(failed, 500), gone])
    distill("teacher.batch=batch", "teacher.max_new_tokens=2000", "cache_dir=empty", out="roomier", exits=2)
    assert len(requests()) == 4
    distill("teacher.batch=batch", exits=2)
    assert requests() == [failed, expired, lost]

    Path("batch/second.jsonl").write_text(json.dumps(result(lost))[:-9])
    distill("teacher.batch=batch", exits=2)
    tiny.write_rows("batch/second.jsonl", [result(failed, 500), result(expired), result(lost)])
    folder = distill("teacher.batch=batch")
    assert sorted(row["reason"] for row in rows_of(folder / "rejected.jsonl")) == [
        "no_answer: HTTP 400: no",
        "no_answer: HTTP 500: no",
    ]
    for row in rows_of(folder / "train.jsonl"):
        assert row["messages"][1]["content"] == colour({"messages": row["messages"][:1]})
    assert (requests(), teacher.headers) == ([], [])


def test_a_served_teacher_gets_its_template_arguments_and_may_only_close_its_think_block(distill, teacher):
    teacher.reply = lambda body: f"Let me see.\n</think>\n\n{colour(body)}"
    rows = rows_of(distill("teacher.template_args.enable_thinking=true") / "train.jsonl")
    assert {row["messages"][-1]["content"] for row in rows} == set(tiny.COLOURS.values())
    assert all(request["chat_template_kwargs"] == {"enable_thinking": True} for request in teacher.requests)


def test_a_student_that_cant_write_reasoning_is_refused_before_the_teacher_is_paid(distill, teacher, capsys):
    student = [f"model.template={tiny.template_path('qwen3')}", "model.template_args.enable_thinking=false"]
    distill(*student, "teacher.reasoning=keep", exits=2)
    assert "model.template_args.enable_thinking=true" in capsys.readouterr().err
    assert not teacher.requests


def test_empty_replies_and_server_errors_are_asked_again_once_the_server_recovers(distill, teacher, capsys):
    clean = distill("cache_dir=other", out="clean")
    faults = dict(zip((row["prompt"] for row in PROMPTS), [error(500), "", error(400, "Too long")] * 3, strict=False))
    teacher.reply = lambda body: faults.get(asked(body), colour(body))
    assert len(rows_of(distill() / "rejected.jsonl")) == 9
    assert "the server said: failed" in capsys.readouterr().out

    teacher.reply, teacher.greets = lambda _: error(503), False
    assert len(rows_of(distill() / "rejected.jsonl")) == 9
    teacher.reply, teacher.greets, teacher.requests[:] = colour, True, []
    assert {row["reason"] for row in rows_of(distill() / "rejected.jsonl")} == {"no_answer: HTTP 400: Too long"}
    assert len(teacher.requests) == 6
    for part in ("train", "validation", "test"):
        expected = [
            row
            for row in rows_of(clean / f"{part}.jsonl")
            if row["id"] not in {f"prompts.jsonl:{n}" for n in (3, 6, 9)}
        ]
        assert rows_of(f"run/teacher/{part}.jsonl") == expected


def test_an_empty_reply_in_a_stored_cache_is_not_an_answer(distill, teacher):
    distill()
    for path in Path(".cache").rglob("*.jsonl"):
        path.write_text(path.read_text().replace('"text": "blue"', '"text": ""'))
    assert not rows_of(distill(out="again") / "rejected.jsonl")
    assert len(teacher.requests) == 75


def test_a_batch_leaves_out_a_temperature_that_is_refused(distill):
    distill("teacher.batch=openai", "teacher.url=null", out="other", exits=2)
    assert "temperature" not in rows_of("openai/requests-1.jsonl")[0]["body"]
    distill("teacher.batch=batch", exits=2)
    refusal = {"status_code": 400, "body": {"error": {"message": "'temperature' is not supported"}}}
    first = rows_of("batch/requests-1.jsonl")
    tiny.write_rows("batch/errors.jsonl", [{"custom_id": row["custom_id"], "response": refusal} for row in first])
    distill("teacher.batch=batch", exits=2)
    assert ["temperature" in row["body"] for row in [*first, *rows_of("batch/requests-1.jsonl")]] == [True] * 60 + [
        False
    ] * 60
