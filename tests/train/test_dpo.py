import copy
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from trl import DPOConfig, DPOTrainer

from eval.__main__ import main as evaluate
from retort.config.schema import DpoConfig
from retort.engine import head
from retort.engine.packing import packs_for_rank
from retort.engine.padded import PaddedEngine
from retort.engine.step import Step
from retort.inference.local import LocalGenerator
from retort.io.files import read_json, read_jsonl
from retort.tokenization.encoder import TokenSequence
from tests.support import engines, tiny
from tests.support.runs import at_step, metrics, same, steps_taken, wait_for, weights
from train import reference
from train.__main__ import main
from train.dpo import Dpo
from train.reference import ReferenceLogProbs, entries_of

ASKED = [
    (["Sky?"], "It is blue.", "It is not blue at all, you know."),
    (["Sky?"], "It is blue.", "Red"),
    (["Grass?", "Green", "And snow?"], "White, as a rule", "Black"),
    (["A"], "b", "c"),
]
PAIRS = [
    replace(tiny.chat(*prompt, chosen).last_turn(), rejected={"role": "assistant", "content": rejected})
    for prompt, chosen, rejected in ASKED
]
QUICK = ["device=cpu", "train.learning_rate=3e-3", "eval.max_new_tokens=40"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * tiny.VOCABULARY)


def policy_and_reference(method):
    if method == "lora":
        return engines.adapted("llama"), tiny.model()
    policy = tiny.model()
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return policy, tiny.model()


def take_step(engine, start, encoder, config, examples, pairs=None):
    """Returns the logged loss, the figures, the gradients, and the validation loss of the same examples."""
    count = len(examples) if pairs is None else pairs
    start.generation_config.eos_token_id = [1]
    table = ReferenceLogProbs.of_entries(entries_of(examples[:count], LocalGenerator(engines.engine(start), encoder)))
    with Dpo(config, table).loaded() as objective:
        step = objective.prepare(Step(examples, list(range(count)), 0), engine)
        weight = objective.normalizer(step)
        passes = engine.forward_backward(step.sequences, objective.loss(), lambda total: (total / weight).backward())
        loss, figures = objective.logged_loss(passes, engine).item() / weight, objective.figures()
        return (
            loss,
            figures,
            tiny.take_gradients(engine.model),
            objective.validate(examples[:count], engine)["validation_loss"],
        )


def trl_step(policy, start, base, **settings):
    """TRL tokenizes the pairs itself. It also trains the line break after the stop token, so that is cut."""
    rows = [
        {"prompt": [{key: turn[key] for key in ("role", "content")} for turn in pair.prompt]}
        | {"chosen": [pair.answer], "rejected": [pair.rejected]}
        for pair in PAIRS
    ]
    arguments = DPOConfig("trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **settings)
    policy, tokenizer = copy.deepcopy(policy), copy.deepcopy(base.encoder.tokenizer)
    trainer = DPOTrainer(policy, start, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    rows = [row | {key: row[key][:-1] for key in ("chosen_ids", "rejected_ids")} for row in trainer.train_dataset]
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(rows))
    loss.backward()
    return (
        loss.item(),
        {key: values[0] for key, values in trainer._metrics["train"].items()},
        tiny.take_gradients(policy),
    )


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (DpoConfig(), {}),
        (DpoConfig(beta=2, length_normalized=True), {"beta": 2, "loss_type": ["sigmoid_norm"]}),
        (DpoConfig(sft_weight=0.3), {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ],
)
def test_the_loss_and_gradients_equal_trls_for_any_pack_size(method, config, settings, base):
    policy, start = policy_and_reference(method)
    expected, logged, gradients = trl_step(policy, copy.deepcopy(start), base, **settings)
    examples = list(map(base.encoder.encode, PAIRS))
    ways = [engines.engine(policy, pack_tokens=size) for size in (1, 120, 10_000)]
    for engine in [*ways, engines.engine(policy, fast=False), PaddedEngine.like(ways[1])]:
        loss, figures, ours, validation_loss = take_step(engine, start, base.encoder, config, examples)
        assert [loss, validation_loss] == pytest.approx([expected, expected], rel=1e-4)
        assert_same_gradients(ours, gradients)
        if not config.length_normalized:  # TRL logs the rewards undivided
            names = ["chosen", "rejected", "margins", "accuracies"]
            assert list(figures.values()) == pytest.approx([logged[f"rewards/{name}"] for name in names], abs=1e-4)


def test_a_weight_is_a_repeat_and_a_replayed_row_counts_as_one_pair(base):
    (policy, start), config = policy_and_reference("lora"), DpoConfig(sft_weight=0.3)
    engine, (first, *rest) = engines.engine(policy, pack_tokens=100), map(base.encoder.encode, PAIRS)
    loss, _, gradients, _ = take_step(engine, start, base.encoder, config, [first] * 3 + rest)
    weighted = take_step(engine, start, base.encoder, config, [first.scaled(3), *rest])
    assert weighted[0] == pytest.approx(loss, rel=1e-5)
    assert_same_gradients(weighted[2], gradients)

    general = base.encoder.encode(tiny.chat("Hello there", "Good morning to you"))
    mixed = take_step(engine, start, base.encoder, config, [first] * 3 + [*rest, general.scaled(5)], pairs=6)
    assert mixed[0] == pytest.approx((6 * loss + tiny.stock_loss(policy, general.sequences).item()) / 7, rel=1e-5)


@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=3, max_size=3), min_size=1, max_size=9
    ),
    st.integers(1, 40),
    st.integers(1, 3),
)
def test_a_pair_is_never_parted_and_its_prompt_is_computed_once(pairs, size, ranks):
    sequences = [
        replace(TokenSequence.answered(prompt, [*answer, 9, 9]), joins_previous=bool(side))
        for prompt, *answers in pairs
        for side, answer in enumerate(answers)
    ]
    packs = [pack for rank in range(ranks) for pack in packs_for_rank(sequences, size, rank, ranks) if pack.members]
    assert sorted(member for pack in packs for member in pack.members) == list(range(len(sequences)))
    for pack in packs:
        assert {member ^ 1 for member in pack.members} == set(pack.members)
        prefixes = {tuple(each.ids[:end]) for each in pack.sequences for end in range(1, len(each))}
        assert len(pack.tree) == len(prefixes)
        assert len(pack.tree) <= size or len(pack.members) == 2


@pytest.fixture(scope="module")
def dpo_run(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    rows = tiny.write_rows(folder / "pairs.jsonl", tiny.pair_rows(300))
    job = [f"model.name={model_folder}", f"data.path={rows}", *QUICK, "train.max_steps=20", "export.formats=merged"]
    assert main([*job, f"out={folder}/run"]) == 0
    return folder / "run"


def test_pairs_choose_dpo_with_its_gates_figures_and_report(dpo_run):
    rows, results = metrics(dpo_run), read_json(dpo_run / "eval/gates.json")
    assert [rows[0]["loss"], rows[0]["base_validation_loss"]] == pytest.approx([np.log(2)] * 2, abs=1e-4)
    assert rows[-1]["validation_loss"] < 0.3
    assert rows[-1]["reward_margin"] == pytest.approx(rows[-1]["chosen_reward"] - rows[-1]["rejected_reward"], abs=1e-5)
    assert rows[0]["computed_tokens"] < 0.5 * rows[0]["tokens"]
    assert {name: gate["metric"] for name, gate in results["gates"].items()} == {
        "preferred": "reward_accuracy",
        "stops": "stops",
    }
    assert results["gates"]["preferred"]["value"] >= 0.9
    for page in ("report.html", "model/README.md"):
        assert "Mean tokens in an answer" in (dpo_run / page).read_text()
    assert (dpo_run / "export/merged/model.safetensors").exists()


def test_the_gate_scores_each_pair_as_stock_code_does_even_on_a_file_of_its_own(dpo_run, model_folder, base):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pair_rows(310)[300:305]]
    rows = [*flipped, *tiny.pair_rows(310)[305:]]
    gate = f"eval.gates={{preferred:{{metric:reward_accuracy,min:0.5,data:{tiny.write_rows('new.jsonl', rows)}}}}}"
    assert evaluate([f"eval.model={dpo_run}", gate, "out=verdict"]) == 3
    model = PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model_folder), dpo_run / "model"
    )

    @torch.no_grad()
    def reward(prompt, answer):
        (sequence,) = base.encoder.encode(tiny.chat(prompt, answer)).sequences
        with model.disable_adapter():
            before = tiny.stock_loss(model, [sequence])
        return (before - tiny.stock_loss(model, [sequence])) * sequence.supervised_tokens

    expected = [float(reward(row["prompt"], row["chosen"]) > reward(row["prompt"], row["rejected"])) for row in rows]
    scores = [row["scores"]["reward_accuracy"] for row in read_jsonl(Path("verdict/eval/predictions.jsonl"))]
    assert scores == expected
    assert 0 < sum(expected) < len(expected)


@pytest.mark.parametrize("method", ["method.dropout=0.1", "method=full"])
def test_a_stopped_run_resumes_bit_identical_without_scoring_again(method, train, monkeypatch):
    monkeypatch.setattr(reference, "PAIRS_A_PART", 40)
    job = [f"data.path={tiny.write_rows('pairs.jsonl', tiny.pair_rows())}", "replay.path=rows.jsonl", method]
    job += ["train.learning_rate=1e-4", "eval.max_new_tokens=2", "eval.gates.a={metric:loss,max:20,interval:false}"]
    unbroken = train(*job, out="unbroken")
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        run = train(*job, exits=75)
    (run / "reference/part-1/logprobs.npy").write_bytes(b"damaged")
    scored = []
    monkeypatch.setattr(
        reference, "entries_of", lambda pairs, *rest: scored.append(len(pairs)) or entries_of(pairs, *rest)
    )
    assert same(weights(train(*job) / "model"), weights(unbroken / "model"))
    assert scored == [40]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("fairness=paired", "fairness=paired goes with objective=sft"),
        ("objective=sft", "set data.completion=chosen"),
        ("data.path=[pairs.jsonl,rows.jsonl]", "rows.jsonl:1: it has no rejected answer"),
        ("data.path=[rows.jsonl,pairs.jsonl]", "pairs.jsonl:1: its column rejected makes it a preference pair"),
        ("eval.gates.a={metric:reward_accuracy,vs:base}", "give min, not vs"),
        ("eval.gates.a={metric:reward_accuracy,min:0.5,data:rows.jsonl,interval:false}", "has no rejected answer"),
    ],
)
def test_what_does_not_go_with_pairs_is_refused(setting, message, train, capsys):
    train(f"data.path={tiny.write_rows('pairs.jsonl', tiny.pair_rows())}", setting, exits=2)
    assert message in " ".join(capsys.readouterr().err.split())
    assert not Path("run").exists()


def test_dpo_settings_are_refused_on_other_rows(train, capsys):
    train("dpo.beta=0.5", exits=2)
    assert "dpo.beta goes with objective=dpo" in capsys.readouterr().err


def test_balanced_groups_have_their_reference_in_every_epoch(train):
    rows = [row | {"team": "ab"[at % 5 == 0]} for at, row in enumerate(tiny.pair_rows(60))]
    job = [f"data.path={tiny.write_rows('pairs.jsonl', rows)}", "data.group=team", "fairness.balance=true"]
    run = train(*job, "train.max_steps=9", "eval.max_new_tokens=2", "eval.gates.a={metric:tokens,min:0,interval:false}")
    assert metrics(run)[-1]["epoch"] == 3


@pytest.mark.parametrize(
    ("columns", "settings"),
    [({"completion": "yes", "rejected": False}, []), ({"chosen": "yes", "rejected": "no"}, ["data.completion=chosen"])],
)
def test_eval_takes_for_pairs_only_what_training_would(columns, settings, model_folder):
    rows = tiny.write_rows("rows.jsonl", [{"prompt": row["prompt"]} | columns for row in tiny.pair_rows(4)])
    job = [f"eval.model={model_folder}", f"model.name={model_folder}", f"data.test={rows}", "eval.max_new_tokens=2"]
    assert evaluate([*job, *settings, "out=verdict"]) == 3
    assert read_json(Path("verdict/eval/gates.json"))["gates"].keys() == {"stops", "improved"}


def test_a_killed_run_resumes_bit_identical(job):
    job += [f"data.path={tiny.write_rows('pairs.jsonl', tiny.pair_rows())}", "train.max_steps=40", "train.save_every=3"]
    job += ["train.learning_rate=1e-4", "eval.max_new_tokens=2", "eval.gates.improved={metric:loss,margin:20}"]
    with subprocess.Popen([sys.executable, "-m", "train", *job, "out=run"], stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: steps_taken("run") >= 5)
        process.kill()
    assert not Path("run/model").exists()
    assert main([*job, "out=run"]) == main([*job, "out=unbroken"]) == 0
    assert same(weights(Path("run/model")), weights(Path("unbroken/model")))
