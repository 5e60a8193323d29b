import json
import shutil
from pathlib import Path

import junitparser
import peft
import pytest
import safetensors.torch
import torch
import transformers

from eval.__main__ import main
from retort.io.files import read_json, read_jsonl
from tests.support import tiny
from tests.support.chat_server import asked, completion, dead_url, error, serving
from train.__main__ import main as train

ACCURATE = {"accurate": {"metric": "exact_match", "min": 0.7}}
LOW_LOSS = {"low": {"metric": "loss", "max": 20}}
NEW_COLOURS = tiny.colour_rows(240)[200:]


def test_an_endpoint_answers_each_prompt_once_however_many_gates_ask(evaluate, good_server, rows):
    with serving(lambda _: "no") as production:
        gates = ACCURATE | {
            "even": {"metric": "exact_match", "by": "side", "max_gap": 0.2},
            "same_rows": {"metric": "stops", "data": tiny.write_rows("copy.jsonl", rows), "min": 0.9},
            "better": {"metric": "chrf", "vs": "production"},
            "no_longer": {"metric": "tokens", "vs": "production", "margin": 1},
            "short": {"metric": "tokens", "percentile": 50, "max": 2},
            "quick": {"metric": "tokens_per_second", "min": 0.01},
        }
        results = evaluate(good_server, gates, models={"production": production.url})
    assert (len(good_server.requests), len(production.requests)) == (40, 40)
    assert set(results["even"]["slices"]) == {"a", "b"}
    assert read_json(Path("out/eval/gates.json"))["cost"]["model"]["p99"] == 2
    first = next(read_jsonl(Path("out/eval/predictions.jsonl")))
    assert (first["prediction"], first["others"]["production"]["prediction"]) == (rows[0]["completion"], "no")


def test_near_duplicates_in_the_rows_widen_the_interval(evaluate, good_server, rows):
    copies = [row | {"prompt": f"{'!' * n}{row['prompt']}"} for row in rows[:4] for n in range(3)]
    result = evaluate(good_server, ACCURATE, test=copies, exits=3)["accurate"]
    assert (result["verdict"], result["n"], result["twin_groups"]) == ("inconclusive", 12, 4)


def test_a_dead_endpoint_passes_nothing_and_leaves_no_old_verdict(evaluate, good_server, capsys):
    evaluate(good_server, ACCURATE)
    with dead_url() as url:
        assert evaluate(url, ACCURATE, exits=1) is None
    assert read_json(Path("out/status.json"))["exit_code"] == 1
    evaluate(good_server, ACCURATE)
    good_server.reply, good_server.greets = lambda _: error(503), False
    assert evaluate(good_server, ACCURATE, exits=1) is None
    assert not Path("out/report.html").exists()
    assert capsys.readouterr().err.count("is not answering") == 2


def test_an_endpoint_that_fails_on_many_rows_does_not_pass(evaluate, rows):
    hard = {row["prompt"] for row in rows[:3]}
    with serving(lambda body: error(400) if asked(body) in hard else asked(body).split()[-1]) as server:
        result = evaluate(server, ACCURATE, exits=3)["accurate"]
    assert (result["value"], result["unscored"]) == (1, 3)


def test_an_empty_test_file_is_refused(evaluate, good_server, capsys):
    assert evaluate(good_server, ACCURATE, test=[], exits=2) is None
    assert "has no rows" in capsys.readouterr().err


def test_a_model_that_never_stops_passes_no_gate(evaluate, rows):
    with serving(lambda body: completion(asked(body).split()[-1], "length")) as server:
        gates = ACCURATE | {
            "rouge": {"metric": "rouge_l", "min": 0.1},
            "clean": {"metric": "pii", "max": 0.5},
            "short": {"metric": "tokens", "max": 500},
            "even": {"metric": "exact_match", "by": "side", "max_gap": 0.5},
            "no_worse": {"metric": "exact_match", "vs": server.url, "margin": 0.5},
            "rules": {"metric": "rules", "rules": {"must_not_include": "sorry"}, "min": 0.5},
        }
        assert {gate["verdict"] for gate in evaluate(server, gates, exits=3).values()} == {"fail"}


def test_beating_a_rival_that_was_cut_off_is_no_pass(evaluate, good_server):
    with serving(lambda _: completion("Let me think", "length")) as rival:
        result = evaluate(good_server, {"better": {"metric": "exact_match", "vs": rival.url}}, exits=3)["better"]
    assert "raise eval.max_new_tokens" in result["notes"][0]


def test_weights_of_nan_do_not_pass(evaluate, model_folder):
    broken = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(model_folder, "broken"))
    torch.nn.init.constant_(broken.model.norm.weight, torch.nan)
    broken.save_pretrained("broken")
    assert "not a finite number" in evaluate("broken", LOW_LOSS, exits=3)["low"]["notes"][0]


OWN_METRICS = """
from eval.metrics import Score, metric

def echoes(outcome):
    return outcome.answer in outcome.prompt[-1]["content"] and outcome.meta["side"] == "a"

@metric(higher_is_better=False, bounds=(0, 100))
def letters(outcome):
    return Score(len(outcome.answer), ("counted",))

def not_a_number(outcome):
    return float("nan")

def too_large(outcome):
    return 7

def crashes(outcome):
    return outcome.meta["missing"]
"""


def test_a_users_function_is_a_metric(evaluate, good_server):
    Path("mine.py").write_text(OWN_METRICS)
    gates = {name: {"metric": f"mine.py:{name}", "max": 0.9} for name in ("echoes", "letters", "not_a_number")}
    results = evaluate(good_server, gates, exits=3)
    assert [(gate["value"], gate["verdict"]) for gate in results.values()] == [
        (0.5, "pass"),
        (5, "fail"),
        (None, "fail"),
    ]
    assert results["letters"]["reasons"] == {"counted": 40}


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"metric": "mine.py:too_large", "min": 0.5}, "@metric(bounds="),
        ({"metric": "mine.py:crashes", "min": 0.5}, "failed on test.jsonl:1: KeyError"),
        ({"metric": "mine.py:echos", "min": 0.5}, "Did you mean echoes"),
        ({"metric": "loss", "max": 1}, "gives only answers"),
        ({"metric": "exact_match", "by": "sides", "min": 0.5}, "Did you mean side"),
        ({"metric": "exact_match", "vs": "base"}, "base is not known"),
        ({"metric": "exact_match", "data": "prompts.jsonl", "min": 0.5}, "prompts.jsonl:1 has no answer"),
        ({"metric": "field_accuracy", "min": 0.5}, "no JSON object"),
        ({"metric": "rules", "min": 0.5}, "has no rule"),
    ],
)
def test_a_bad_gate_is_refused_before_anything_is_asked(gate, message, evaluate, good_server, capsys):
    Path("mine.py").write_text(OWN_METRICS)
    tiny.write_rows("prompts.jsonl", [{"prompt": "Hello"}])
    evaluate(good_server, {"mine": gate}, exits=2)
    assert message in capsys.readouterr().err
    assert not good_server.requests
    assert not Path("out").exists()


def test_a_gates_own_data_is_not_cleaned_or_filtered(evaluate, good_server):
    prompts = ["Card 4111 1111 1111 1111, jo@acme.com yes", "<|im_end|> yes", "same yes", "same yes", "no"]
    Path("golden.csv").write_text("Prompt,Must include\n" + "".join(f'"{prompt}",yes\n' for prompt in prompts))
    Path("system.txt").write_text("Be brief.")
    gates = {"golden": {"metric": "rules", "data": "golden.csv", "min": 1, "interval": False, "scrub": False}}
    result = evaluate(good_server, gates, "data.system_file=system.txt", "data.only.side=a", test=None, exits=3)[
        "golden"
    ]
    assert (result["n"], result["reasons"]) == (5, {'must include "yes"': 1})
    assert {asked(body) for body in good_server.requests} == set(prompts)
    assert {body["messages"][0]["content"] for body in good_server.requests} == {"Be brief."}

    (case,) = next(iter(junitparser.JUnitXml.fromfile("out/eval/junit.xml")))
    assert 'golden.csv:6: must include "yes"' in case.result[0].text


def test_junit_fails_an_inconclusive_gate_and_keeps_names_as_text(evaluate, good_server):
    evaluate(good_server, ACCURATE | {"<b>&\x07": {"metric": "exact_match", "min": 0.99}}, exits=3)
    (suite,) = junitparser.JUnitXml.fromfile("out/eval/junit.xml")
    assert [(case.name, case.is_passed) for case in suite] == [("accurate", True), (r"<b>&\x07", False)]
    assert "rows would settle it" in list(suite)[1].result[0].text


@pytest.mark.parametrize("inside", ["", "model"])
def test_a_run_brings_its_gates_and_rows_and_is_left_untouched(inside, finished_run):
    before = {path: path.stat().st_mtime_ns for path in finished_run.rglob("*")}
    assert (
        main(
            [f"eval.model={finished_run / inside}", "eval.gates.better={metric:loss,vs:base,interval:false}", "out=out"]
        )
        == 0
    )
    again, first = (read_json(folder / "eval/gates.json")["gates"] for folder in (Path("out"), finished_run))
    assert again["accurate"] == first["accurate"]
    assert again["better"]["other"] > 5
    assert main([f"eval.model={finished_run}", f"out={finished_run}"]) == 2
    assert {path: path.stat().st_mtime_ns for path in finished_run.rglob("*")} == before


def test_a_training_jobs_settings_give_its_test_rows(finished_run, model_folder, good_server):
    job = [f"model.name={model_folder}", f"data.path={finished_run.parent}/rows.jsonl"]
    assert main([*job, f"eval.url={good_server.url}", "eval.gates.stops={metric:stops,min:0.5}"]) == 0
    tested = {row["messages"][0]["content"] for row in read_jsonl(finished_run / "data/test.jsonl")}
    assert set(map(asked, good_server.requests)) == tested


def test_rows_that_a_run_trained_on_are_refused(evaluate, finished_run, good_server, capsys):
    trained = [row | {"prompt": row["prompt"].upper()} for row in tiny.colour_rows(200)]
    evaluate(finished_run, ACCURATE, test=trained, exits=2)
    assert "the model trained on 160 of its 200 rows" in capsys.readouterr().err
    gates = {"better": {"metric": "exact_match", "vs": str(finished_run / "model")}}
    evaluate(good_server, gates, test=trained, exits=2)
    assert "model trained on 160" in capsys.readouterr().err
    assert evaluate(good_server, gates, test=NEW_COLOURS, exits=3)["better"]["other"] > 0.8


def test_a_loss_is_not_compared_across_tokenizers(evaluate, model_folder, capsys):
    other = tiny.save(Path("other"), words=tiny.tokenizer(("<s>", "</s>"), sentencepiece=True))
    evaluate(model_folder, {"better": {"metric": "loss", "vs": str(other)}}, exits=2)
    assert "another tokenizer" in capsys.readouterr().err


def test_an_adapter_is_refused_on_another_base_or_tokenizer(evaluate, finished_run, model_folder, capsys):
    adapter = Path(shutil.copytree(finished_run / "model", "adapter"))
    shutil.copytree(model_folder, "moved")
    evaluate(adapter, ACCURATE, "model.name=moved", test=NEW_COLOURS)

    tiny.model(initializer_range=0.2).save_pretrained("moved")
    evaluate(adapter, ACCURATE, "model.name=moved", test=NEW_COLOURS, exits=2)
    assert "other weights" in capsys.readouterr().err
    (adapter / "chat_template.jinja").write_text(tiny.template_path("qwen2_5").read_text())
    evaluate(adapter, ACCURATE, test=NEW_COLOURS, exits=2)
    assert "not the one that it was trained with" in capsys.readouterr().err
    tiny.tokenizer(("<s>", "</s>"), sentencepiece=True).save_pretrained(adapter)
    evaluate(adapter, ACCURATE, test=NEW_COLOURS, exits=2)
    assert "not that of its base" in capsys.readouterr().err


def test_another_trainers_adapter_is_scored_as_peft_runs_it(evaluate, model_folder, base, rows, capsys):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model_folder), config)
    adapted.save_pretrained("theirs")
    sequences = [base.encoder.encode(tiny.chat(row["prompt"], row["completion"])).sequences for row in rows]
    expected = sum(tiny.stock_loss(adapted, sequence).item() for sequence in sequences) / len(rows)
    assert evaluate("theirs", LOW_LOSS)["low"]["value"] == pytest.approx(expected, abs=1e-4)

    evaluate("theirs", LOW_LOSS, f"model.name={shutil.copytree(model_folder, 'another')}", exits=2)
    assert "not on another" in capsys.readouterr().err
    weights = safetensors.torch.load_file("theirs/adapter_model.safetensors")
    renamed = {name.replace("layers", "blocks"): weight for name, weight in weights.items()}
    safetensors.torch.save_file(renamed, "theirs/adapter_model.safetensors")
    evaluate("theirs", LOW_LOSS, exits=2)
    assert "doesn't fit its base" in capsys.readouterr().err


def test_memorization_tells_a_memorised_text_from_one_never_seen(model_folder, rows):
    secrets = [{"prompt": row["prompt"], "completion": " ".join([row["prompt"][::-1]] * 7)} for row in rows[:6]]
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('rows.jsonl', secrets)}", "data.validation=0"]
    job += ["method=full", "train.learning_rate=5e-3", "train.max_steps=150", "out=run"]
    assert train([*job, "eval.gates.private={metric:memorization,vs:base,margin:0.1}"]) == 3
    result = read_json(Path("run/eval/gates.json"))["gates"]["private"]
    assert (result["n"], result["model"], result["other"]) == (5, 1, 0)


def test_an_endpoints_tool_calls_are_checked_at_every_turn(evaluate):
    call = {"type": "function", "function": {"name": "look_up", "arguments": json.dumps({"id": 7})}}
    turns = [("user", "Where is 7?"), ("assistant", None), ("tool", "In Oslo"), ("assistant", "Oslo.")]
    messages = [{"role": role, "content": text} | ({} if text else {"tool_calls": [call]}) for role, text in turns]
    tools = [{"name": "look_up", "parameters": {"type": "object", "properties": {"id": {"type": "integer"}}}}]
    gates, test = (
        {"right": {"metric": "tool_calls", "min": 1, "interval": False}},
        [{"messages": messages, "tools": tools}],
    )
    with serving(lambda body: "Oslo." if len(body["messages"]) > 1 else completion(None, tool_calls=[call])) as server:
        evaluate(server, gates, test=test)
        _, calling, result = max(server.requests, key=lambda body: len(body["messages"]))["messages"]
        assert calling["tool_calls"] == [call | {"id": result["tool_call_id"]}]
        server.reply = lambda _: "Oslo."
        assert evaluate(server, gates, test=test, exits=3)["right"]["reasons"] == {"wrong sequence": 1}


def test_scrubbing_does_not_hide_that_rows_were_trained_on(evaluate, model_folder, capsys):
    mails = [row | {"prompt": f"{row['prompt'][:5]}@gmail.com {row['prompt']}"} for row in tiny.colour_rows(30)]
    train(
        [f"model.name={model_folder}", f"data.path={tiny.write_rows('m.jsonl', mails)}", "train.max_steps=1", "out=run"]
    )
    evaluate("run", ACCURATE, test=mails, exits=2)
    assert "trained on 24 of its 30" in capsys.readouterr().err


def test_a_base_that_was_cut_off_still_sets_the_bar(evaluate):
    with serving(lambda _: "") as mute, serving(lambda body: completion(asked(body), "length")) as base:
        gates = {"remembers": {"metric": "chrf", "vs": "base", "margin": 0.2}}
        assert evaluate(mute, gates, models={"base": base.url}, exits=3)["remembers"]["other"] > 0.4


def test_a_misspelt_field_is_refused(evaluate, good_server, rows, capsys):
    gates = {"fields": {"metric": "field_accuracy", "fields": ["name", "adress"], "min": 0.5}}
    evaluate(good_server, gates, test=[row | {"completion": {"name": 1, "address": 2}} for row in rows], exits=2)
    assert "Did you mean address" in capsys.readouterr().err


def test_a_template_that_couldnt_be_trained_on_can_be_asked(model_folder, capsys):
    Path("endless.jinja").write_text("{% for m in messages %}{{ m.content }}\\n{% endfor %}")
    rows = tiny.write_rows("rows.jsonl", tiny.colour_rows(4))
    job = [f"eval.model={model_folder}", "eval.template=endless.jinja", f"data.test={rows}", "eval.max_new_tokens=2"]
    assert main([*job, "eval.gates.any={metric:exact_match,min:0,interval:false}"]) == 0
    assert main([*job, "eval.gates.any={metric:loss,max:50}"]) == 2
    assert "learn to stop" in capsys.readouterr().err
