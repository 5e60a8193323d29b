import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from filelock import FileLock

from retort.io import bundled
from retort.io.files import read_json, read_jsonl
from tests.support import chat_server, tiny
from train.__main__ import main

ACCURATE = "eval.gates.accurate={metric:exact_match,min:0.6}"


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_the_printed_code_loads_the_model_that_was_gated(method, train, capsys):
    better = "eval.gates.better={metric:exact_match,vs:base}"
    run = train(
        f"method={method}", "train.max_steps=120", ACCURATE, better, "eval.gates.low={metric:loss,max:3,interval:false}"
    )
    code = capsys.readouterr().out.partition("as it was gated:")[2]
    assert code.strip() in (run / "model/README.md").read_text()
    exec(code, loaded := {})
    model, tokenizer = loaded["model"], loaded["tokenizer"]
    assert model.config.use_cache

    for row, gated in zip(read_jsonl(run / "data/test.jsonl"), read_jsonl(run / "eval/predictions.jsonl"), strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        start = prompt["input_ids"].shape[1]
        answer = model.generate(**prompt, max_new_tokens=20)[0, start:]
        assert tokenizer.decode(answer) == gated["prediction"] + "<|im_end|>"
        ids = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"][:, :-1]
        loss = model(input_ids=ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)).loss
        assert loss.item() == pytest.approx(gated["scores"]["loss"], abs=1e-4)
    assert read_json(run / "eval/gates.json")["gates"]["better"]["other"] == 0


def test_the_base_is_the_untuned_model_at_the_same_precision(train):
    def base_loss(*changes):
        return read_json(train(*changes, out=changes[-1].replace("=", "")) / "eval/gates.json")["gates"]["improved"][
            "other"
        ]

    lora, qlora = base_loss("method=lora"), base_loss("method=qlora")
    assert lora == pytest.approx(base_loss("method=full"), rel=1e-6)
    assert qlora == pytest.approx(base_loss("method=qlora", "train.max_steps=9"), rel=1e-6)
    assert 1e-4 < abs(qlora - lora) < 0.5


def test_a_changed_gate_reruns_the_gates_alone(train):
    run = train()
    finished = [run / name for name in ("data", "checkpoints")]
    before, verdict = list(map(snapshot, finished)), snapshot(run / "eval")
    train()
    assert snapshot(run / "eval") == verdict

    train(ACCURATE, exits=3)
    assert list(map(snapshot, finished)) == before
    assert read_json(run / "eval/gates.json")["verdict"] == read_json(run / "status.json")["state"] == "fail"
    assert "Verdict: fail" in (run / "model/README.md").read_text()
    train("eval.gates.unsure={metric:exact_match,min:0.01}", exits=3)
    assert read_json(run / "eval/gates.json")["verdict"] == "inconclusive"


def test_the_default_folder_follows_what_decides_the_weights(job, capsys):
    def folder(*changes):
        assert main([*job, "dry_run=true", *changes]) == 0
        return re.search(r"runs/run-\w{8}", capsys.readouterr().out)[0]

    first = folder()
    Path("moved.jsonl").write_bytes(Path("rows.jsonl").read_bytes())
    assert folder("data.path=moved.jsonl", ACCURATE, "train.pack_tokens=99", "wandb.project=x") == first
    others = {folder("seed=1"), folder("method.rank=2"), folder("model.template=plain"), folder("data.validation=0")}
    tiny.write_rows("rows.jsonl", tiny.colour_rows(100))
    assert len({first, *others, folder()}) == 6


def test_an_out_that_holds_something_else_is_left_untouched(train, capsys):
    run = train()
    before = snapshot(run)
    train("train.learning_rate=1e-4", exits=2)
    assert "differs in train.learning_rate" in capsys.readouterr().err
    assert snapshot(run) == before

    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("precious")
    train(out="mine", exits=2)
    assert list(Path("mine").iterdir()) == [Path("mine/notes.txt")]


def test_a_run_keeps_its_precision_and_its_verdict(train, capsys):
    run = train()
    before = (run / "status.json").read_text(), (run / "config.yaml").read_text()
    train("model.precision=bf16", exits=2)
    assert "model.precision=fp32" in capsys.readouterr().err
    assert ((run / "status.json").read_text(), (run / "config.yaml").read_text()) == before


def test_a_folder_in_use_is_refused(train, capsys):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        train(exits=2)
    assert "another process" in capsys.readouterr().err


def test_a_dry_run_loads_no_weights_and_shows_the_trained_tokens(train, capsys):
    tiny.save(Path("hollow"))
    Path("hollow/model.safetensors").unlink()
    tiny.write_rows("rows.jsonl", [row | {"completion": "[red]\x1b[2J"} for row in tiny.colour_rows()])
    run = train("model.name=hollow", "dry_run=true", "method.rank=2", "method.targets=q_proj")
    shown = capsys.readouterr().out
    for expected in (
        "96 train + 12 validation + 12 test",
        "median",
        "p95",
        "p99",
        "512 trainable",
        r"⟦[red]\x1b[2J<|im_end|>⟧",
    ):
        assert expected in shown
    assert not run.exists()


def test_qlora_llama7b_runs_on_a_tiny_llama():
    tiny.save(Path("llama"), words=tiny.tokenizer(("<s>", "</s>"), sentencepiece=True, add_bos=True))
    assert main(["recipe=qlora_llama7b", "model.name=llama", "train.max_steps=4", "out=run"]) == 3
    adapter = read_json(Path("run/model/adapter_config.json"))
    assert (adapter["r"], adapter["lora_alpha"], adapter["lora_dropout"]) == (8, 16, 0.1)
    assert read_json(Path("run/manifest.json"))["quantization"]["bnb_4bit_quant_type"] == "nf4"
    assert "[INST]" in Path("run/model/chat_template.jinja").read_text()


@pytest.mark.parametrize(
    "recipe",
    sorted(set(bundled.recipes()) - {"qlora_llama7b", "distill", "distill_api", "fair_support", "medical_assistant"}),
)
def test_every_other_recipe_reaches_a_verdict(recipe, model_folder):
    assert main([f"recipe={recipe}", f"model.name={model_folder}", "train.max_steps=2", "out=run"]) in (0, 3)
    assert min(gate["n"] for gate in read_json(Path("run/eval/gates.json"))["gates"].values()) >= 40


@pytest.mark.parametrize("recipe", ["distill", "distill_api"])
def test_the_distillation_recipes_reach_a_verdict(recipe, model_folder):
    with chat_server.serving(lambda _: "Thank you.") as server:
        job = [f"recipe={recipe}", f"model.name={model_folder}", f"teacher.url={server.url}", "eval.max_new_tokens=8"]
        assert main([*job, "train.max_steps=2", "out=run"]) == 3
    assert read_json(Path("run/eval/gates.json"))["gates"]["finishes"]["other"] == 1


def test_a_large_model_without_a_gpu_gets_one_message(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tiny.tokenizer(("<s>", "</s>")).save_pretrained("7b")
    transformers.LlamaConfig().save_pretrained("7b")
    assert main(["recipe=qlora_llama7b", "model.name=7b"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search("6.7 billion.*no .*GPU.*dry_run=true", line)


def test_several_visible_gpus_do_not_stop_the_trainer(train, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", property(lambda _: 4))
    assert (train() / "model").is_dir()


def test_a_run_sends_no_telemetry(train, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **what: sent.append(what))
    train()
    assert sent == []


def test_the_real_command_prints_only_its_own_lines(job):
    done = subprocess.run([sys.executable, "-m", "train", *job, "method=qlora"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not re.search(r"(?i)warning|it/s|\{'loss|\r|\x1b", done.stdout)


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["--help"], 0, "qlora_llama7b"),
        (["recipe=quickstart", "train.epoch=1"], 2, "Did you mean epochs?"),
        (["recipe=quickstart", "data.path=missing.csv"], 2, "data.path: missing.csv doesn't exist"),
    ],
)
def test_help_and_mistakes_are_answered_without_loading_torch(arguments, code, expected):
    program = f"import sys; from train.__main__ import main; print(int(main({arguments})), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith(f"{code} False\n")
    assert expected in done.stdout + done.stderr
    assert len(done.stderr.splitlines()) <= 1


def test_a_finished_run_answers_without_torch_until_anything_that_it_names_changes(job, capsys):
    Path("rules.yaml").write_text("must_not_include: sorry")
    job += ["eval.gates.kind={metric:rules,rules:rules.yaml,min:0,interval:false}", "eval.max_new_tokens=2"]
    assert main(job) == 0
    summary = capsys.readouterr().out.partition(" gate ")[2]
    program = f"import sys; from train.__main__ import main; print(int(main({job})), 'torch' in sys.modules)"
    again = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert again.partition(" gate ")[2].split() == [*summary.split(), "0", "False"]

    (run,) = Path("runs").iterdir()
    for change in (lambda: Path("rules.yaml").write_text("must_not_include: no"), (run / "report.html").unlink):
        change()
        assert main(job) == 0
        assert "nothing has changed" not in capsys.readouterr().out
