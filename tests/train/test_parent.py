"""Going on from a run or an adapter."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

import retort
from eval.__main__ import main as evaluate
from retort.example import Example
from retort.io.files import read_json, read_jsonl, write_json
from tests.support import engines, tiny
from tests.support.runs import at_step, metrics, same, weights

ANY = "eval.gates.any={metric:loss,vs:base,margin:20,interval:false}"


def rows_of(run, part):
    return list(read_jsonl(run / f"data/{part}.jsonl"))


def as_the_card_loads(run):
    code = re.search(r"```python\n(.*?)\n\nmessages", (run / "model/README.md").read_text(), re.DOTALL)[1]
    exec(code, found := {})
    return found["model"]


@torch.no_grad()
def losses(model, encoder, rows):
    return [tiny.stock_loss(model, encoder.encode(Example(**row)).sequences).item() for row in rows]


def gated(folder, side=None):
    rows = read_jsonl(Path(folder, "eval/predictions.jsonl"))
    return [(row[side] if side else row)["scores"]["loss"] for row in rows if row["data"] == "test"]


@pytest.fixture
def refresh():
    """Next month's file, which has this month's rows too."""
    return f"data.path={tiny.write_rows('more.jsonl', tiny.colour_rows(200))}"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["method.rank=4", "method.targets=[q_proj,down_proj]", "method.dora=true"], []),
        (["method=qlora"], []),
        (["method=qlora"], ["method=full"]),
        (["method=full"], []),
        (["method.embeddings=true"], []),
        ([], ["method.embeddings=true"]),
    ],
)
def test_a_child_starts_as_its_parent_and_outlives_it(first, second, train, refresh, base):
    parent = train(*first, "train.learning_rate=1e-3", "eval.gates.a={metric:loss,max:0.01}", out="parent", exits=3)
    trained = {row["messages"][0]["content"] for row in rows_of(parent, "train")}
    job = ["model.name=parent", refresh, "train.max_steps=2", "train.learning_rate=1e-3", "train.batch_size=500", ANY]
    child = train(*job, *second, "export.formats=merged", "seed=1", out="child")
    held_out = {row["messages"][0]["content"] for part in ("test", "validation") for row in rows_of(child, part)}
    assert (len(held_out), held_out & trained) == (40, set())

    model, test = as_the_card_loads(parent), rows_of(child, "test")
    sequences = [each for row in rows_of(child, "train") for each in base.encoder.encode(Example(**row)).sequences]
    assert metrics(child)[0]["loss"] == pytest.approx(tiny.stock_loss(model, sequences).item(), rel=1e-4)
    assert gated(child, "base") == pytest.approx(losses(model, base.encoder, test), rel=1e-4)

    shutil.rmtree(parent)
    for loaded in (
        as_the_card_loads(child),
        transformers.AutoModelForCausalLM.from_pretrained(child / "export/merged"),
    ):
        assert losses(loaded, base.encoder, test) == pytest.approx(gated(child), rel=1e-4)
    moved = child.rename("moved")
    assert evaluate(["eval.model=moved", "out=verdict"]) == 0
    assert gated("verdict", "base") == pytest.approx(gated(moved, "base"), rel=1e-4)
    assert gated("verdict") == pytest.approx(gated(moved), rel=1e-4)


def test_text_then_tuning_then_dpo_from_a_model_that_cannot_chat(train, monkeypatch):
    tiny.save(Path("plain"), words=tiny.tokenizer(("<s>", "</s>")), tie_word_embeddings=True)
    documents = tiny.write_rows("docs.jsonl", tiny.documents())
    text = train(
        "model.name=plain",
        f"data.path={documents}",
        "method=full",
        "train.learning_rate=1e-3",
        "name=words",
        out="text",
    )
    tuned = train("model.name=text", "model.template=chatml", "replay.path=text", "name=colours", out="tuned")
    assert all(len(row["messages"]) == 1 for row in read_jsonl(tuned / "replay/train.jsonl"))
    shutil.rmtree(text)

    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in tiny.colour_rows(200)]
    job = ["model.name=tuned", f"data.path={tiny.write_rows('pairs.jsonl', pairs)}", "replay.path=tuned"]
    job += ["export.formats=merged", "eval.max_new_tokens=2", "eval.gates.a={metric:reward_accuracy,min:0.5}"]
    unbroken = train(*job, out="unbroken")
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        train(*job, out="last", exits=75)
    last = train(*job, out="last")
    assert same(weights(last / "model"), weights(unbroken / "model"))
    assert metrics(last)[0]["reward_margin"] == pytest.approx(0, abs=1e-5)
    asked = [
        {row["messages"][0]["content"] for row in rows_of(run, part)}
        for run, part in ((tuned, "train"), (last, "test"))
    ]
    assert asked[1] and not asked[0] & asked[1]

    shutil.rmtree(tuned)
    card = (last / "model/README.md").read_text()
    assert re.search(
        r"1\. words \(text, full, run \w+\)\n2\. colours \(sft, lora, run \w+\)\n3\. run \(dpo, lora\)", card
    )
    ids = torch.tensor([[5, tiny.VOCABULARY + 1, 7, tiny.VOCABULARY]])
    merged = transformers.AutoModelForCausalLM.from_pretrained(last / "export/merged")
    torch.testing.assert_close(
        AutoPeftModelForCausalLM.from_pretrained(last / "model")(ids).logits, merged(ids).logits, atol=1e-4, rtol=0
    )
    assert retort.load_run(last, {"eval.max_new_tokens": 2}).predict(["sky"])[0].error is None


def test_an_adapter_that_holds_some_tokens_can_gain_others(train, refresh):
    train("model.new_tokens=grass", out="parent")
    child = train("model.name=parent", "model.new_tokens=blood", refresh, "train.max_steps=1", ANY, out="child")
    tokens = read_json(child / "model/adapter_config.json")["trainable_token_indices"]
    assert list(tokens.values()) == [[tiny.VOCABULARY, tiny.VOCABULARY + 1]] * 2
    before, after = (weights(Path(run, "model")) for run in ("parent", "child"))
    for name in (name for name in before if "trainable_tokens" in name):
        assert 0 < (after[name][0] - before[name][0]).abs().max() <= 3.01e-3  # one update, at the usual rate


def test_an_adapter_from_elsewhere_is_trained_further(train, model_folder, base):
    config = LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=7, target_modules=["v_proj"], rank_pattern={"1.self_attn.v_proj": 3}
    )
    model = engines.with_trained_adapters(
        get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model_folder), config)
    )
    model.save_pretrained("theirs")
    run = train("model.name=theirs")
    assert gated(run, "base") == pytest.approx(losses(model, base.encoder, rows_of(run, "test")), rel=1e-4)
    assert {name: each.shape for name, each in weights(run / "model").items()} == {
        name: each.shape for name, each in weights(Path("theirs")).items()
    }


def test_a_parents_rows_leave_a_given_test_file_and_a_changed_parent_is_another_run(train, refresh, capsys):
    train(out="parent")
    other = tiny.write_rows("other.jsonl", tiny.colour_rows(260)[200:])
    job = ["model.name=parent", f"data.path={other}", "data.test=more.jsonl", ANY]
    assert read_json(train(*job, out="child") / "data/report.json")["rejected"] == {"trained_on_by_parent": 96}
    shutil.rmtree("parent")
    train("seed=1", out="parent")
    train(*job, out="child", exits=2)
    assert "differs in model.adapter" in capsys.readouterr().err


def test_what_cannot_go_on_is_refused(train, refresh, capsys):
    parent = train("data.validation=0", "method.embeddings=true", out="parent")
    seen = tiny.write_rows("seen.jsonl", rows_of(parent, "train"))
    for settings, message in (
        (["method.rank=8"], "method.rank differs"),
        (["method.targets=q_proj"], "method.targets differs"),
        (["model.new_tokens=grass"], "no token can be added"),
        ([f"data.path={seen}"], "were trained on 108 of them"),
    ):
        train("model.name=parent", refresh, *settings, exits=2)
        assert message in " ".join(capsys.readouterr().err.split())
    shutil.rmtree(parent / "model")
    train("model.name=parent", refresh, exits=2)
    assert "has no finished model" in capsys.readouterr().err


def test_a_document_that_was_edited_or_cut_otherwise_is_still_known(train):
    parent = train(f"data.path={tiny.write_rows('may.jsonl', tiny.documents(40))}", "data.max_length=150", out="parent")
    edited = [{"text": f"{row['text']} Updated in June."} for row in tiny.documents(80)]
    child = train("model.name=parent", f"data.path={tiny.write_rows('june.jsonl', edited)}", ANY, out="child")
    trained, tested = (
        {re.search(r":(\d+)", row["id"])[1] for row in rows_of(*part)} for part in ((parent, "train"), (child, "test"))
    )
    assert (len(tested), tested & trained) == (8, set())


def test_a_copy_of_an_adapter_is_never_set_beside_the_wrong_base(train, refresh, capsys):
    train(out="parent")
    child = train("model.name=parent", refresh, ANY, out="child")
    job = [f"eval.model={shutil.copytree(child / 'model', 'copy')}", "data.test=child", ANY]
    assert evaluate(job) == 2
    assert "base is not known" in capsys.readouterr().err
    assert evaluate([*job, "model.name=parent", "out=verdict"]) == 0
    assert gated("verdict", "base") == pytest.approx(gated(child, "base"), rel=1e-4)


def test_weights_that_were_stored_with_no_lineage_keep_their_files(train, refresh):
    train("method=full", "train.learning_rate=1e-4", out="parent")
    job = ["model.name=parent/model", refresh, "method=full", "train.learning_rate=1e-4", ANY]
    path = train(*job, out="child") / "model/retort.json"
    write_json(path, {key: value for key, value in read_json(path).items() if key != "lineage"})
    stored = path.read_bytes()
    train(*job, out="child")
    assert path.read_bytes() == stored
