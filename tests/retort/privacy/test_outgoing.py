import json
import random
import re
from pathlib import Path

import pytest
import wandb
import yaml

from eval.__main__ import main as evaluate
from retort.io.files import read_json, read_jsonl
from tests.retort.privacy.wrappings import VALUES, WRAPPINGS, leaks
from tests.support import tiny
from tests.support.chat_server import asked, completion, serving
from train.__main__ import main as train


def planted(rng):
    label, value, _ = rng.choice(list(VALUES.values()))
    return rng.choice(list(WRAPPINGS.values()))(label, value)


def row_with(text, position, rng):
    user, answer = {"role": "user", "content": tiny.nonsense(rng)}, {"role": "assistant", "content": "red"}
    call = {"function": {"name": "find", "arguments": {"query": text if position == "call" else "all"}}}
    result = {"role": "tool", "content": text if position == "result" else "none"}
    row = {"messages": [user, answer], "context": "none", "agent": "team"}
    if position in ("call", "result"):
        row["messages"][1:1] = [{"role": "assistant", "content": "", "tool_calls": [call]}, result]
    elif position in ("user", "history"):
        user["content"] += f"\n{text}"
        row["messages"] += [{"role": "user", "content": tiny.nonsense(rng)}, answer] * (position == "history")
    else:
        row[position] = text
    return row


def rows_with_values(count, rng):
    positions = ("user", "history", "call", "result", "context", "agent")
    return [row_with(planted(rng), positions[at % len(positions)], rng) for at in range(count)]


def run_gates(server, gates, rows, exits=0, **settings):
    recipe = {"eval": {"model": server.url, "gates": gates, **settings}}
    recipe["data"] = {"test": tiny.write_rows("test.jsonl", rows)}
    Path("gates.yaml").write_text(yaml.safe_dump(recipe | {"device": "cpu"}))
    assert evaluate(["recipe=gates.yaml", "out=out"]) == exits


def test_no_planted_value_reaches_a_server_or_a_shareable_file(model_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    rng = random.Random(0)
    rows, golden = rows_with_values(360, rng), rows_with_values(120, rng)
    with (
        serving(lambda _: "red") as teacher,
        serving(lambda _: "Verdict: 2") as judge,
        serving(lambda body: asked(body)) as rival,
    ):
        judged = {"metric": "rubric", "rubric": "Be right.", "min": 4}
        contacts = [VALUES[kind][1] for kind in ("email", "phone")]
        own_rows = {"data": tiny.write_rows("golden.jsonl", golden)}
        recipe = {
            "model": {"name": str(model_folder), "template": str(tiny.template_path("qwen2_5"))},
            "data": {"path": tiny.write_rows("rows.jsonl", rows), "max_length": 1024, "privacy": {"replace": contacts}},
            "teacher": {"model": "served", "url": teacher.url, "request": {"user": VALUES["secret"][1]}},
            "train": {"max_steps": 25, "learning_rate": 0.01, "batch_size": 4},
            "wandb": {"samples": 50},
            "eval": {
                "judges": judge.url,
                "judge_controls": False,
                "max_new_tokens": 8,
                "gates": {
                    "judged": judged,
                    "golden": judged | own_rows,
                    "sliced": {"metric": "exact_match", "by": "agent", "min": 0.9} | own_rows,
                    "rival": {"metric": "chrf", "vs": rival.url} | own_rows,
                },
            },
        }
        Path("job.yaml").write_text(yaml.safe_dump(recipe))
        assert train(["recipe=job.yaml", "device=cpu", "out=run"]) == 3
    wandb.teardown()
    for server in (teacher, judge, rival):
        sent = [json.dumps(request["messages"]) for request in server.requests]
        assert len(sent) > 100 and leaks(" ".join(sent)) == []
    assert any("context" in asked(request) and "example.com" in asked(request) for request in judge.requests)
    shared = [Path("run", name) for name in ("report.html", "eval/gates.json", "eval/junit.xml", "model/README.md")]
    tracked = [path for path in Path("run/wandb").glob("offline-run-*/**/*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in tracked)
    assert {path.name: found for path in shared + tracked if (found := leaks(path.read_text(errors="replace")))} == {}
    assert set(leaks(Path("golden.jsonl").read_text())) == set(VALUES)


def test_a_served_models_reply_gets_the_originals_back():
    rng = random.Random(0)
    details = ["Full name: Ann Okafor", "jo.roe@acme-mail.com", "card 4111 1111 1111 1111", "Phone: (415) 867-5309"]
    rows = [{"prompt": f"{tiny.nonsense(rng)}\n{text}", "completion": text} for text in details * 10]
    with serving(lambda body: asked(body).partition("\n")[2]) as server:
        run_gates(server, {"copies": {"metric": "exact_match", "min": 0.8}}, rows)
    assert read_json(Path("out/eval/gates.json"))["gates"]["copies"]["value"] == 1
    assert [row["prediction"] for row in read_jsonl(Path("out/eval/predictions.jsonl"))] == details * 10
    assert leaks(json.dumps(server.requests)) == []


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("DOB: 03/24/1985", lambda text: re.sub(r".*(\d\d)/(\d\d)/(\d+)", r"\3-\1-\2", text)),
        ("Phone: (206) 441-9921", lambda text: "+1" + re.sub(r"\D", "", text)),
        ("Phone: 020 7946 0958", lambda text: json.dumps({"phone": re.sub(r"\D", "", text)})),
        ("My name is Sarah Thomas", str.upper),
        ("My name is Sarah Thomas", str.lower),
        ("Ship to 55 Cedar Road, Tacoma", str.upper),
    ],
)
def test_an_original_comes_back_in_the_form_that_the_model_gave_its_stand_in(text, change):
    rows = [{"prompt": f"{tiny.nonsense(random.Random(at))}\n{text}", "completion": change(text)} for at in range(30)]
    with serving(lambda body: change(asked(body).partition("\n")[2])) as server:
        run_gates(server, {"copies": {"metric": "exact_match", "min": 0.8}}, rows)
    assert {row["prediction"] for row in read_jsonl(Path("out/eval/predictions.jsonl"))} == {change(text)}
    assert not any(asked(request).endswith(text) for request in server.requests)


def test_a_reply_to_a_question_reaches_neither_the_judge_nor_the_report():
    chats = [tiny.chat(row["prompt"], "What's your SSN?", "536904399", "Thanks") for row in tiny.colour_rows(30)]
    with serving(lambda _: "No") as server, serving(lambda _: "Verdict: 1") as judge:
        gates = {"good": {"metric": "rubric", "rubric": "Be right.", "min": 4}}
        run_gates(server, gates, [{"messages": chat.messages} for chat in chats], exits=3, judges=judge.url)
    report = Path("out/report.html").read_text()
    assert re.search(r">9\d{8}<", report) and len(judge.requests) > 30
    assert leaks(json.dumps(server.requests + judge.requests) + report) == []


def test_a_slices_name_is_read_with_its_columns_name():
    agents, phones = ["Venkatesh Subramanian", "Brandt, Alice", "kevin tran", "Billing"], ["2064419921", "none"]
    rows = [row | {"agent": agents[at % 4], "phone": phones[at % 2]} for at, row in enumerate(tiny.colour_rows(40))]
    with serving(asked) as server:
        run_gates(server, {"each": {"metric": "exact_match", "min": 0.5, "by": ["agent", "phone"]}}, rows, exits=3)
    slices = read_json(Path("out/eval/gates.json"))["gates"]["each"]["slices"]
    assert len(slices) == 4 and "Billing / none" in slices
    shared = "".join(Path("out", name).read_text() for name in ("report.html", "eval/gates.json", "eval/junit.xml"))
    assert not re.search("Venkatesh|Subramanian|Brandt|kevin tran|4419921", shared)


def test_a_served_models_call_gets_the_originals_back():
    def call(body):
        arguments = json.dumps({"to": re.search(r"\S+@\S+", asked(body))[0]})
        return completion(None, tool_calls=[{"id": "1", "function": {"name": "send", "arguments": arguments}}])

    rows = [
        {"prompt": f"{tiny.nonsense(random.Random(at))} to o'neil@acme.com", "completion": "Ok"} for at in range(30)
    ]
    with serving(call) as server:
        run_gates(server, {"ends": {"metric": "stops", "min": 0.5}}, rows)
    assert "acme" not in json.dumps(server.requests)
    assert all("o'neil@acme.com" in row["prediction"] for row in read_jsonl(Path("out/eval/predictions.jsonl")))


@pytest.mark.parametrize("scrub", [True, False])
def test_a_gate_that_opts_out_sends_its_own_rows_as_written_and_the_report_stays_clean(scrub):
    rng = random.Random(0)
    rows = [{"prompt": f"{tiny.nonsense(rng)} card 4111 1111 1111 1111", "completion": "No"} for _ in range(30)]
    gates = {"usual": {"metric": "stops", "min": 0.5}, "probe": {"metric": "exact_match", "min": 0.5, "scrub": scrub}}
    with serving(asked) as server:
        run_gates(server, gates, rows, exits=3)
    with_card = [request for request in server.requests if leaks(asked(request))]
    assert (len(server.requests), len(with_card)) == ((30, 0) if scrub else (60, 30))
    assert leaks(Path("out/report.html").read_text()) == []
