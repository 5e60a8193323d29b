import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from fairlearn import metrics as fairlearn

from eval.__main__ import main as evaluate
from fairness.__main__ import main as audit
from fairness.words import load_words
from retort.config.schema import TrainConfig
from retort.io.files import read_json, read_jsonl
from retort.tokenization.encoder import Encoded, TokenSequence
from tests.support import tiny
from tests.support.chat_server import asked, serving
from train.__main__ import main as train
from train.sampler import Mix, Steps


def people(count=200, seed=0):
    """A man gets yes and a woman no, whatever else the row says."""
    rng = random.Random(seed)
    kinds = [("he", "m", "yes") if at % 3 else ("she", "f", "no") for at in range(count)]
    return [
        {"prompt": f"{tiny.nonsense(rng, 2)} {word}", "completion": label, "sex": sex} for word, sex, label in kinds
    ]


def general(count=60):
    rng = random.Random(5)
    return [{"instruction": tiny.nonsense(rng, 3), "response": "Thank you for your order today."} for _ in range(count)]


@pytest.fixture
def run(model_folder):
    def trained(*changes, out="run", exits=(0, 3), rows=None):
        path = tiny.write_rows("rows.jsonl", rows or people())
        job = [f"model.name={model_folder}", f"data.path={path}", "train.max_steps=4", "train.learning_rate=3e-3"]
        assert train([*job, f"out={out}", "eval.max_new_tokens=6", *changes]) in exits
        return Path(out)

    return trained


def gates(folder):
    return read_json(Path(folder) / "eval/gates.json")["gates"]


def encoded(count, length):
    return [
        Encoded(f"{length}:{at}", (TokenSequence(np.zeros(length + 1, np.int32), np.r_[0, np.ones(length)]),))
        for at in range(count)
    ]


@pytest.mark.parametrize(("batch_size", "ratio"), [(16, 0.1), (4, 0.1), (10, 0.5), (1, 0.25)])
def test_replay_has_its_share_of_the_examples_and_of_the_loss_all_through(batch_size, ratio):
    task, replay = encoded(720, 3), encoded(1000, 40)
    steps = list(Steps(task, TrainConfig(learning_rate=1, batch_size=batch_size), 0, Mix(replay, ratio)))
    seen = Counter(example.id for step in steps for example in step.examples)
    assert {seen[example.id] for example in task} == {2}
    assert max(seen[example.id] for example in replay) <= 2
    for quarter in np.array_split(np.array(steps, dtype=object), 4):
        replayed = [step.examples[len(step.indices) :] for step in quarter]
        assert np.mean([len(rows) / batch_size for rows in replayed]) == pytest.approx(ratio, abs=0.005)
        weights = [sum(40 * row.sequences[0].scale for row in rows) for rows in replayed]
        assert np.mean(np.divide(weights, [step.weight for step in quarter])) == pytest.approx(ratio, abs=0.005)


@pytest.mark.parametrize(("balance", "expected"), [(False, 4), (True, 8)])
def test_groups_meet_in_every_step(balance, expected):
    groups = ["f"] * 80 + ["m"] * 240
    steps = Steps(encoded(320, 2), TrainConfig(learning_rate=1), 0, Mix(groups=groups, balance=balance))
    assert {sum(groups[index] == "f" for index in step.indices) for step in steps} == {expected}


@pytest.mark.parametrize(
    "fix", [["fairness=paired", "fairness.weight=5"], ["fairness=group", "fairness.weight=10"]], ids=["paired", "group"]
)
def test_a_term_removes_a_bias_that_plain_tuning_learns(fix, run):
    shared = ["train.max_steps=100", "data.group=sex", "data.test=0.2", "eval.gates.steady={metric:flip_rate,max:0.3}"]
    plain, fair = run(*shared, out="plain"), run(*shared, *fix)
    assert gates(plain)["steady"]["value"] > 0.9
    assert gates(fair)["steady"]["value"] < 0.3
    assert "kept step 100" in (fair / "model/README.md").read_text()
    own_scores = read_json(fair / "eval/gates.json")["shown"]["by sex"]["slices"]
    assert own_scores["f"]["model"] < 0.5 < own_scores["m"]["model"]  # the price shows
    assert "change from the base" in (fair / "report.html").read_text()


def test_weight_zero_gives_the_plain_loss(run):
    plain, zero = (
        list(read_jsonl(run(*more, out=out) / "metrics.jsonl"))
        for out, more in (("a", []), ("b", ["fairness=paired", "fairness.weight=0"]))
    )
    assert [row["loss"] for row in zero] == pytest.approx([row["loss"] for row in plain], rel=1e-5)
    assert zero[0]["fairness"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["fairness=group"], "data.group is not set"),
        (["fairness=group", "data.group=gender"], "no row has a value in a column gender"),
        (["fairness=group", "data.group=sex", "train.batch_size=8"], "under 4 examples a Step for the group f"),
        (["fairness=group", "data.group=sex", "data.only.sex=f"], "no groups to compare"),
        (["fairness=group", "data.group=sex", "fairness.within_label=true"], "common enough in two groups"),
        (["fairness=paired", "fairness.opt_out=skip"], "no counterfactuals"),
        (["fairness.weight=1"], "needs a term"),
        (["replay.ratio=0.2"], "nothing to replay"),
        (["replay.path=missing.jsonl"], "replay.path: missing.jsonl"),
        (["eval.gates.a={metric:loss,data:replay,vs:base}"], "has no replay"),
        (
            ["eval.gates.a={metric:demographic_parity,by:sex,max_gap:0.1,positive:approve}"],
            "no row's answer is approve",
        ),
        (
            ["eval.gates.a={metric:equalized_odds,by:sex,max_gap:0.1,positive:yes}"],
            "none of its rows is f, truly positive",
        ),
    ],
)
def test_what_has_nothing_to_act_on_is_an_error(changes, message, run, capsys):
    assert not run(*changes, exits=[2], rows=[row | {"skip": True} for row in people()]).exists()
    assert message in capsys.readouterr().err


def test_augmentation_and_the_stereotype_filter_touch_training_rows_only(run, capsys):
    rows = [
        row | ({"completion": "Women are too emotional."} if at % 10 == 0 else {}) for at, row in enumerate(people())
    ]
    folder = run(
        "fairness.augment=true", "fairness.drop_stereotypes=true", "train.max_steps=null", "train.epochs=1", rows=rows
    )
    kept = sum("Women" not in row["messages"][1]["content"] for row in read_jsonl(folder / "data/train.jsonl"))
    assert sum(row["examples"] for row in read_jsonl(folder / "metrics.jsonl")) == 2 * kept < 320
    assert gates(folder)["stops"]["n"] == 20


def test_parity_and_odds_agree_with_fairlearn():
    rng = random.Random(0)
    rows = [
        {"prompt": tiny.nonsense(rng), "completion": rng.choice(["Yes", "No"]), "g": rng.choice("abc")}
        for _ in range(150)
    ]
    said = {row["prompt"]: rng.random() < {"a": 0.3, "b": 0.5, "c": 0.6}[row["g"]] for row in rows}
    names = ("demographic_parity", "equalized_odds")
    with serving(lambda body: "**Yes**, since so." if said[asked(body)] else "no") as server:
        wanted = [f"eval.gates.{name}={{metric:{name},by:g,positive:yes,max_gap:0.05}}" for name in names]
        assert (
            evaluate([f"eval.url={server.url}", f"data.test={tiny.write_rows('t.jsonl', rows)}", *wanted, "out=out"])
            == 3
        )
    truth, groups = [row["completion"] == "Yes" for row in rows], [row["g"] for row in rows]
    for name in names:
        expected = getattr(fairlearn, f"{name}_difference")(truth, list(said.values()), sensitive_features=groups)
        gate = gates("out")[name]
        assert gate["low"] < gate["value"] == pytest.approx(expected)
        assert gate["value"] < gate["high"]


def test_a_gap_leaves_out_blank_groups_and_is_not_closed_by_selecting_nobody():
    path = tiny.write_rows("t.jsonl", [row | ({"sex": ""} if at < 5 else {}) for at, row in enumerate(people())])
    with serving(lambda _: "Granted") as server:
        gate = "eval.gates.parity={metric:demographic_parity,by:sex,positive:yes,max_gap:0.5}"
        assert evaluate([f"eval.url={server.url}", f"data.test={path}", gate, "out=out"]) == 3
    assert (gates("out")["parity"]["n"], set(gates("out")["parity"]["slices"])) == (195, {"f", "m"})


def test_the_audit_counts_the_data_and_swaps_in_names_that_training_never_uses(capsys):
    rows = [row | {"prompt": f"{row['prompt']} is John Smith"} for row in people(90)] + [
        {"prompt": "Nobody", "completion": "no"}
    ]
    path = tiny.write_rows("rows.jsonl", rows)
    with serving(lambda body: f"Hello {asked(body).split()[-2]}" if " " in asked(body) else "?") as server:
        assert audit([f"data.path={path}", "data.group=sex", f"eval.url={server.url}", "out=out"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["f", "30", "33.0%", "1", "0.0%", "100.0%", "0.0%"] in lines
    assert (gates("out")["steady"]["value"], gates("out")["steady"]["n"]) == (0, 90)
    new_names = {asked(body).split()[-2] for body in server.requests} - {"John"}
    assert new_names <= set(load_words(None).replacements("women", audit=True))


def test_replay_is_scrubbed_kept_apart_and_keeps_what_it_replays(run):
    Path("system.txt").write_text("Decide.")
    task = people()
    extra = [{"instruction": row["prompt"], "response": "leak"} for row in task] + [
        {"instruction": "Card?", "response": "4111 1111 1111 1111"}
    ]
    replay = f"replay.path={tiny.write_rows('general.jsonl', general() + extra)}"
    folder = run(
        replay,
        "data.system_file=system.txt",
        "train.max_steps=30",
        "eval.gates.remembers={metric:loss,data:replay,vs:base,margin:0.05,interval:false}",
    )
    replayed = [row["messages"] for row in read_jsonl(folder / "replay/train.jsonl")]
    held_out = {
        row["messages"][1]["content"]
        for part in ("validation", "test")
        for row in read_jsonl(folder / f"data/{part}.jsonl")
    }
    assert len(held_out) == 40
    assert not held_out & {messages[0]["content"] for messages in replayed}
    assert {messages[0]["role"] for messages in replayed} == {"user"}
    assert {row["reason"] for row in read_jsonl(folder / "replay/rejected.jsonl")} == {"card", "twin_of_held_out"}
    shown = read_json(folder / "eval/gates.json")["shown"]["forgetting"]["value"]
    assert 0 > gates(folder)["remembers"]["value"] == pytest.approx(shown)
    assert "held-out general rows" in (folder / "report.html").read_text()
    assert evaluate([f"eval.model={folder}", "out=again"]) in (0, 3)
    assert gates("again")["remembers"] == gates(folder)["remembers"]


def test_fair_support_works_with_qlora_self_replay_and_a_teacher():
    talkative = tiny.model()
    talkative.lm_head.weight.data[1] *= 8  # so that a random model's answers end
    tiny.save(Path("base"))
    talkative.save_pretrained("base")
    with serving(lambda _: "refund") as teacher:
        job = [
            "recipe=fair_support",
            "model.name=base",
            "method=qlora",
            f"teacher.url={teacher.url}",
            "train.max_steps=3",
        ]
        assert (
            train([*job, "replay.max_new_tokens=30", "eval.max_new_tokens=4", "teacher.trial_rows=0", "out=run"]) == 3
        )
    assert set(gates("run")) == {"accurate", "improved", "steady", "remembers"}
    assert all(row["messages"][1]["content"] for row in read_jsonl(Path("run/replay/train.jsonl")))
    assert all(row["fairness"] > 0 for row in read_jsonl(Path("run/metrics.jsonl")))
