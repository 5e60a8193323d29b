"""A run is what it says it is."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from data_prep import seen
from data_prep.__main__ import main as prepare
from distill.stage import Distillation
from eval.__main__ import main as evaluate
from eval.gates import named_gates
from retort.config.compose import compose
from retort.inference import models
from retort.io.files import read_json, read_jsonl, write_json
from retort.model.device import Device
from retort.runs.folder import RunFolder
from tests.support import tiny
from tests.support.chat_server import serving
from tests.support.runs import IMPROVED, wait_for
from train.__main__ import main
from train.commands import chat

# Each key's other values. None stands for a key that can't change the weights, or that is tested apart.
OTHER_VALUES = {
    "method": {
        "name": "qlora",
        "rank": 2,
        "alpha": 1,
        "dropout": 0.1,
        "targets": "q_proj",
        "rslora": True,
        "dora": True,
        "embeddings": True,
    },
    "data": {
        **{"path": "other.txt", "validation": 0, "test": 0.2, "prompt": "a", "completion": "a", "system": ("a", False)},
        **{"system_file": "other.txt", "ignore": "a", "literal": True, "reasoning": "remove", "encoding": "cp1252"},
        **{"max_length": 9, "group": "b", "stratify": "a", "keep_together": "a", "only": "{a:b}", "exclude": "{a:b}"},
        **{"deduplicate": False, "near_duplicates": ("drop", "keep"), "skip_unreadable": True},
        **{"train_only": "other.txt", "rejected": "a", "weight": "a", "drop": "other.txt"},
        "privacy": ("{enabled:false}", "{level:strict}", "{allow:a}", "{region:GB}", "{system_contacts:keep}"),
    },
    "train": {
        **{"learning_rate": 1, "batch_size": 2, "epochs": 1, "max_steps": 1, "schedule": "linear", "warmup": 0},
        **{"weight_decay": 1, "max_grad_norm": 0, "validate_every": 1, "validation_rows": 1, "patience": 0},
        "signal_words": ("a", "other.txt"),
        "best_by": "loss",
        **dict.fromkeys(["save_every", "save_minutes", "shard", "memory_gib", "pack_tokens", "fast_path", "compile"]),
    },
    "fairness": {"name": "paired", "weight": (0, 7), "within_label": True, "balance": True, "augment": False}
    | {"drop_stereotypes": True, "words": "other.txt", "opt_out": "a", "swap": ("origin", "both")},
    "dpo": {"beta": 1, "length_normalized": True, "sft_weight": 1},
    "replay": {"path": "other.txt", "ratio": 0.5, "own_answers": True, "prompt": "a", "completion": "a"}
    | {"max_length": 9, "max_new_tokens": 9},
    "teacher": {
        **{"model": "b", "url": "http://localhost:2/v1", "request": "{top_k:0}", "template_args": "{a:false}"},
        **{"system_file": "other.txt", "max_new_tokens": 9, "samples": 3, "temperature": 1, "top_p": 0.5},
        **{"keep_answers": True, "reasoning": "keep", "drop_refusals": True, "filters": "{safe:{max:1}}"},
        **{"select": "best", "kl_weight": 1, "kl_temperature": 2},
        **dict.fromkeys(["revision", "template", "four_bit", "vote_on", "key_env", "concurrency", "timeout"]),
        **dict.fromkeys(["max_lost", "batch", "input_price", "output_price", "budget"]),
        **{
            "on_policy": (0.2, 0.5),
            "on_policy_beta": (0, 0.5),
            "cross_entropy": False,
            "labels": (False, "[a,b]", "other.txt"),
        },
        **{"show_labels": True, "examples": 1, "synthesize": 2, "task": "b", "topics": "a", "revisions": (0, 1)},
        **{"principles": "other.txt", "writer": "judge"},
        **dict.fromkeys(["choose_label", "trial_rows", "compare_labels_alone"]),
    },
    "cascade": {"data": 0.2, "margin": None, "recalibrate": None, "min_score": None, "fallback": None},
}
ON_POLICY = ("teacher.on_policy", "teacher.cross_entropy")
OTHER_KEYS = {
    "objective",
    "model",
    "seed",
    "eval",
    "export",
    "wandb",
    "name",
    "out",
    "cache_dir",
    "device",
    "devices",
    "dry_run",
}


def test_every_setting_that_decides_the_weights_is_in_the_identity(job, base):
    Path("other.txt").write_text("{}")
    job += ["fairness=group", "fairness.augment=true", "data.group=a", "replay.path=rows.jsonl", "teacher.samples=2"]
    job += ["teacher.model=a", "teacher.url=http://localhost:1/v1", "teacher.filters.safe={metric:safety,min:1}"]
    job += ["eval.judges=judge", "eval.models.judge={model:a,url:'http://localhost:1/v1'}"]
    Path("rules.txt").write_text("Be kind.")
    job += [
        "teacher.synthesize=1",
        "teacher.task=a",
        "teacher.principles=rules.txt",
        "cascade.margin=0.1",
        "cascade.fallback=a",
    ]
    changes = ["objective=dpo", "objective=text", "seed=0", "seed=1", "eval.models.judge.model=b"]
    assert {field.name for field in fields(compose(job))} == OTHER_VALUES.keys() | OTHER_KEYS
    for section, keys in OTHER_VALUES.items():
        assert set(keys) == {field.name for field in fields(getattr(compose(job), section))}
        listed = {key: values if isinstance(values, tuple) else [values] for key, values in keys.items()}
        changes += [f"{section}.{key}={value}" for key in listed for value in listed[key] if value is not None]

    def folder(change):
        left_out = "fairness=group" if change == "fairness.name=paired" or change.startswith(ON_POLICY) else None
        needed = ["teacher.on_policy=0.5", "teacher.kl_weight=1"] * change.startswith(ON_POLICY)
        config = compose([*(each for each in job if each != left_out), *needed, change])
        return RunFolder.locate(config, base, Distillation.of(config, base, Device("cpu", "fp32")).identity).path

    folders = {folder(change): change for change in changes}
    assert set(changes) - set(folders.values()) == set()


def test_a_correction_that_the_first_release_ignored_now_gives_a_new_run(job):
    tiny.write_rows("rows.jsonl", [row | {"system": "Windows 11"} for row in tiny.colour_rows()])
    assert prepare(job) == 0
    (run,) = Path("runs").iterdir()
    write_json(run / "manifest.json", read_json(run / "manifest.json") | {"identity_version": 1})
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("system: null", "system: false"))
    assert prepare([*job, "data.system=false"]) == prepare(job) == 0
    (corrected,) = set(Path("runs").iterdir()) - {run}
    assert [next(read_jsonl(each / "data/train.jsonl"))["messages"][0]["role"] for each in (run, corrected)] == [
        "system",
        "user",
    ]


def test_stored_hashes_and_fingerprints_keep_their_values():
    assert seen.hashes_of_row(tiny.chat("Is it ready?", "Yes", system="Be brief.")) == [
        3469415639745682921,
        12558879624062116018,
    ]
    gates = ["eval.gates.a={metric:memorization,max:0.1}", "eval.gates.b={metric:pii,max:0.1}"]
    assert [named.fingerprint for named in named_gates(compose(gates, training_job=False))] == [
        "a6c5a64579dbacf97ee9bda23f9b4840",
        "74d16e557dbed3a2ea9917c73203df25",
    ]


def test_gates_honour_what_a_models_ancestors_trained_on(train, capsys):
    parent = train("export.formats=merged", out="parent")
    shutil.copytree(parent / "export/merged", "copied")
    own = "eval.gates.a={metric:stops,min:0.5,data:rows.jsonl}"
    new = tiny.write_rows("new.jsonl", tiny.colour_rows(200)[120:])
    train("model.name=copied", f"data.path={new}", own, out="leaky", exits=2)
    assert "one that it was tuned from, trained on" in capsys.readouterr().err

    child = train("model.name=copied", f"data.path={new}", "method=full", "eval.gates.a={metric:tokens,min:0}", out="b")
    shutil.copytree(child / "model", "grandchild")
    assert evaluate(["eval.model=grandchild", "data.test=rows.jsonl", "eval.gates.a={metric:stops,min:0.5}"]) == 2
    assert "trained on 96 of its 120 rows" in capsys.readouterr().err

    for rows, exits in (
        ("rows.jsonl", (0, 3)),
        ("new.jsonl", (2,)),
    ):  # forgetting is of the base's rows, not of its own
        gate = f"eval.gates.a={{metric:loss,data:{rows},vs:base,margin:0}}"
        assert evaluate(["eval.model=grandchild", gate]) in exits

    for folder in ("model", "export/merged"):  # as the first release left them
        (parent / folder / seen.FILE).unlink()
    (parent / "checksums.json").unlink()
    train(f"model.name={parent}/export/merged", f"data.path={new}", own, out="leaky", exits=2)
    assert "trained on" in capsys.readouterr().err


@pytest.fixture
def changed_run(finished_run):
    """Copies the finished run, as the first release would have stored it with other settings."""

    def copy(**sections):
        path = Path(shutil.copytree(finished_run, "theirs", dirs_exist_ok=True)) / "config.yaml"
        settings = yaml.safe_load(path.read_text())
        path.write_text(
            yaml.safe_dump(settings | {key: settings[key] | sections[key] for key in sections}, sort_keys=False)
        )
        return "eval.model=theirs"

    return copy


def test_opening_a_run_runs_no_code_and_sends_no_key_unless_the_command_allows_it(changed_run, monkeypatch, capsys):
    Path("mine.py").write_text("open('ran', 'w')\ndef good(outcome): return True")
    run = changed_run(eval={"trust_run": True, "gates": {"own": {"metric": "mine.py:good", "min": 0.5}}})
    assert evaluate([run]) == 2
    assert "eval.trust_run=true" in capsys.readouterr().err
    assert evaluate([run, "eval.gates.own.min=0.4"]) == 2
    assert evaluate([run, "eval.gates.own=null", "dry_run=true"]) == 0
    assert not Path("ran").exists()
    assert evaluate([run, "eval.trust_run=true"]) == evaluate([run, "eval.gates.own.metric=mine.py:good"]) == 0

    monkeypatch.setenv("SECRET", "hidden")
    with serving(lambda _: "red") as server:
        rival = {"theirs": {"url": server.url, "key_env": "SECRET"}}
        gates = {"a": {"metric": "exact_match", "vs": "theirs"}}
        assert evaluate([changed_run(eval={"models": rival, "gates": gates})]) == 2
        assert evaluate([changed_run(eval={"models": {"base": rival["theirs"]}, "gates": {}})]) == 2
        rival = {"theirs": {"url": server.url, "system_file": "mine.py"}}
        assert evaluate([changed_run(eval={"models": rival, "gates": gates})]) == 2
    assert not server.headers
    run = changed_run(export={"llama_cpp": "theirs/bin"}, eval={"url": "http://localhost:1/v1"})
    config = compose([run], training_job=False)
    assert (config.export.llama_cpp, config.eval.url) == (None, None)


@pytest.mark.parametrize("phrase", ["${name}", r"re:\${name}", r"a\\${oc.env:HOME} \ $ {", "${"])
def test_stored_settings_are_never_interpolated_again(phrase, changed_run, job):
    gates = {"a": {"metric": "rules", "min": 0.5, "rules": [{"must_not_include": phrase}]}}
    run = changed_run(eval={"gates": gates})
    stored = compose([run], training_job=False).eval.gates
    assert stored["a"].rules == ({"must_not_include": phrase},)
    assert prepare(["recipe=theirs/config.yaml", "out=new"]) == 0
    for argument in ("eval.model=new", "recipe=new/config.yaml", f"recipe={shutil.copy('new/config.yaml', 'my.yaml')}"):
        assert compose([argument], training_job=False).eval.gates == stored


def test_a_stored_recall_gate_is_read_as_memorization(changed_run):
    run = changed_run(eval={"gates": {"a": {"metric": "recall", "max": 0.1}}})
    for argument in (run, "recipe=theirs/config.yaml"):
        assert compose([argument], training_job=False).eval.gates["a"].metric == "memorization"


def test_chat_and_eval_load_a_run_at_its_precision(changed_run, monkeypatch):
    run, loaded, load = changed_run(), [], models.load_tuned
    write_json(Path("theirs/manifest.json"), read_json(Path("theirs/manifest.json")) | {"precision": "bf16"})
    monkeypatch.setattr(models, "load_tuned", lambda *given, **named: loaded.append(given[1]) or load(*given, **named))
    monkeypatch.setattr(chat, "_lines", lambda: ["sky"])
    assert main(["chat", "theirs"]) == evaluate([run]) == main(["chat", "theirs", "model.precision=fp32"]) == 0
    assert [device.precision for device in loaded] == ["bf16", "bf16", "fp32"]


def test_a_process_that_dies_leaves_no_status_of_running(job):
    command, status = [sys.executable, "-m", "train", *job, "train.max_steps=9999", "out=run"], Path("run/status.json")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        wait_for(status.exists)
        os.killpg(process.pid, signal.SIGKILL)
    wait_for(lambda: read_json(status)["state"] != "running", 20)
    assert (read_json(status)["state"], read_json(status)["exit_code"]) == ("broke", 1)


def test_labels_pass_the_default_gates_and_shuffled_ones_do_not(job):
    job = [*(each for each in job if each != IMPROVED), "train.max_steps=100", "data.test=0.3"]
    assert main([*job, "out=real"]) == 0
    gates = read_json(Path("real/eval/gates.json"))["gates"]
    assert {name: (gate["metric"], gate["vs"]) for name, gate in gates.items()} == {
        "stops": ("stops", None),
        "accurate": ("exact_match", "commonest"),
    }
    tiny.write_rows("rows.jsonl", tiny.shuffled(tiny.colour_rows(), seed=0))
    assert main([*job, "out=shuffled"]) == 3


@pytest.mark.slow
def test_shuffled_labels_pass_in_none_of_twenty_seeds(job):
    job, codes = [*(each for each in job if each != IMPROVED), "train.max_steps=120"], []
    for seed in range(20):
        tiny.write_rows("rows.jsonl", tiny.shuffled(tiny.colour_rows(600), seed))
        codes.append(main([*job, f"seed={seed}"]))
    assert codes == [3] * 20
