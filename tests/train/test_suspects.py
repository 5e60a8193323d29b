"""Finding the training rows that may be wrong, and leaving them out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from data_prep.__main__ import main as prepare
from data_prep.prepared import Part
from retort.errors import Stopped
from retort.example import Example
from retort.io.files import read_jsonl
from tests.support import tiny
from tests.support.runs import at_step
from train.__main__ import main
from train.row_losses import VISIT, RowLosses
from train.suspects import Evidence

FLIPPED = range(3, 300, 17)  # line numbers, from 0


@pytest.fixture(scope="module")
def noisy(model_folder, tmp_path_factory):
    """A run on colours of which 6% are wrong. Returns its settings and its folder."""
    folder, colours = tmp_path_factory.mktemp("noisy"), list(tiny.COLOURS.values())
    rows = [
        row | {"completion": colours[(at + 1) % 4]} if at in FLIPPED else row
        for at, row in enumerate(tiny.colour_rows(300))
    ]
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows(folder / 'rows.jsonl', rows)}", "device=cpu"]
    job += ["method=full"]  # a tiny model's frozen head can't be sure of any answer
    job += ["train.max_steps=120", "train.learning_rate=3e-3", "eval.gates.accurate={metric:exact_match,min:0.6}"]
    assert main([*job, f"out={folder}/run"]) == 0
    return job, folder / "run"


def line_of(row):
    return int(row["id"].rpartition(":")[2]) - 1


def logprob(model, encoder, example):
    sequence = encoder.encode_last_turn(example)
    ids = torch.tensor(sequence.ids.astype(np.int64))
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return float(logprobs @ torch.tensor(sequence.weights[1:]))


def test_the_flipped_rows_are_listed_with_their_true_labels(noisy, base):
    _, run = noisy
    suspects = list(read_jsonl(run / "data/suspects.jsonl"))
    trained = {row["id"]: Example(**row) for row in read_jsonl(run / "data/train.jsonl")}
    flipped = {line_of({"id": id}) for id in trained} & set(FLIPPED)
    assert set(map(line_of, suspects)) <= flipped and len(suspects) >= 0.9 * len(flipped)
    assert [row["loss"] for row in suspects] == sorted((row["loss"] for row in suspects), reverse=True)

    model = AutoModelForCausalLM.from_pretrained(run / "model").eval()
    for row in suspects:
        assert row["suggested"] == tiny.COLOURS[row["prompt"].split()[-1]]
        own, other = (
            logprob(model, base.encoder, trained[row["id"]].answered(row[k])) for k in ("answer", "suggested")
        )
        assert row["margin"] == pytest.approx(own - other, abs=2e-3)
    assert "Training rows that may be wrong" in (run / "report.html").read_text()


def test_a_label_that_was_never_learned_is_not_listed_unless_it_is_misspelt(noisy):
    odd = [row | {"completion": ["purple", "gren"][at % 2]} for at, row in enumerate(tiny.colour_rows(306)[300:])]
    assert main([*noisy[0], f"data.train_only={tiny.write_rows('odd.jsonl', odd)}", "out=run"]) == 0
    answers = {row["answer"] for row in read_jsonl(Path("run/data/suspects.jsonl"))}
    assert "gren" in answers and "purple" not in answers


def test_rows_seen_only_before_anything_was_learned_dont_crowd_out_a_wrong_one(base):
    rows = [Example(str(at), [{"role": "user", "content": str(at)}]).answered("ab"[at % 2]) for at in range(240)]
    train = Part.of((row.as_row() for row in rows), base.encoder)
    losses = np.array([12.0] * 48 + [0.1] * 192)
    losses[[5, 100, 201]] = 21, 8, 6
    visits = np.array(list(enumerate(losses)), VISIT)
    assert Evidence.of(visits, train).outliers()[:3] == [5, 100, 201]


def test_clean_rows_have_no_suspects(finished_run):
    assert (finished_run / "data/suspects.jsonl").read_text() == ""


@pytest.mark.parametrize("pack_tokens", [32, 1024])
def test_each_rows_recorded_loss_is_its_own(pack_tokens, train, base):
    run = train(
        "train.max_steps=1",
        f"train.pack_tokens={pack_tokens}",
        "data.validation=0",
        "eval.gates.a={metric:loss,max:99}",
    )
    rows, model = list(read_jsonl(run / "data/train.jsonl")), AutoModelForCausalLM.from_pretrained(base.name)
    visits = RowLosses.read(run / "checkpoints/step-1").visits
    assert len(visits) == 16
    expected = [-logprob(model, base.encoder, Example(**rows[row])) for row in visits["row"]]
    assert visits["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_resumed_run_lists_the_same_rows(noisy, monkeypatch):
    job, run = noisy

    def stop(_):
        raise Stopped

    with monkeypatch.context() as patched:
        at_step(patched, 70, stop)
        assert main([*job, "out=run"]) == 75
    assert main([*job, "out=run"]) == 0
    assert Path("run/data/suspects.jsonl").read_text() == (run / "data/suspects.jsonl").read_text()


def test_one_setting_leaves_the_listed_rows_out_and_holds_out_the_same(noisy):
    job, run = noisy
    listed = [row["id"] for row in read_jsonl(run / "data/suspects.jsonl")]
    assert prepare([*job, f"data.drop={run}/data/suspects.jsonl", "out=next"]) == 0
    rejected = {f"{row['file']}:{row['line']}": row["reason"] for row in read_jsonl(Path("next/data/rejected.jsonl"))}
    assert rejected == dict.fromkeys(listed, "listed_in_data_drop")
    before, after = ([row["id"] for row in read_jsonl(each / "data/train.jsonl")] for each in (run, Path("next")))
    assert after == [id for id in before if id not in listed]
    for part in ("validation", "test"):
        assert Path(f"next/data/{part}.jsonl").read_text() == (run / f"data/{part}.jsonl").read_text()


def test_rows_are_dropped_by_what_they_say_and_not_by_their_line(noisy, capsys):
    job, run = noisy
    corrected, *others = read_jsonl(run / "data/suspects.jsonl")
    rows = list(read_jsonl(run.parent / "rows.jsonl"))
    rows[line_of(corrected)]["completion"] = corrected["suggested"]
    tiny.write_rows("edited.jsonl", rows[::-1])
    tiny.write_rows("test.jsonl", [{"prompt": "the colour of the sky", "completion": "blue"}])
    edited = [*job, "data.path=edited.jsonl", "data.test=test.jsonl", "data.validation=0"]
    assert prepare([*edited, f"data.drop={run}/data/suspects.jsonl", "out=next"]) == 0
    dropped = {rows[::-1][row["line"] - 1]["prompt"] for row in read_jsonl(Path("next/data/rejected.jsonl"))}
    assert dropped == {row["prompt"] for row in others}
    assert "1 of the rows in data.drop have changed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"id": "rows.jsonl:3"}', "list.jsonl:1 is not a line"),
        ("\n[1", "list.jsonl:2"),
        ('{"key": "a"}', "none of its"),
    ],
)
def test_a_list_that_fits_no_row_is_refused(text, message, job, capsys):
    Path("list.jsonl").write_text(text)
    assert prepare([*job, "data.drop=list.jsonl"]) == 2
    assert message in capsys.readouterr().err


def test_an_edited_list_stays_as_the_user_left_it(noisy):
    job, run = noisy
    path = Path(shutil.copytree(run, "run")) / "data/suspects.jsonl"
    for text in (path.read_text().splitlines()[0], "{broken"):
        path.write_text(text)
        assert main([*job, "out=run"]) == 0
        assert path.read_text() == text


def test_pairs_that_are_the_wrong_way_round_are_listed(job):
    rows, swapped = tiny.pair_rows(200), range(5, 200, 23)
    for row in (rows[at] for at in swapped):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert (
        main(
            [
                *job,
                "train.max_steps=80",
                "dpo.beta=2",
                "train.learning_rate=5e-4",
                "eval.gates.improved=null",
                "eval.gates.a={metric:reward_accuracy,min:0.5}",
                "out=run",
            ]
        )
        == 0
    )
    found = set(map(line_of, read_jsonl(Path("run/data/suspects.jsonl"))))
    assert len(found) >= 5 and found <= set(swapped)
