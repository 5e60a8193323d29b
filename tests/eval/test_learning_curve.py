"""Whether more rows would help."""

from pathlib import Path

import numpy as np
import pytest

from eval.learning_curve import LearningCurve
from eval.results import Figure
from retort.io.files import read_json, read_jsonl
from tests.support import tiny
from train import stage
from train.__main__ import main

SIZES = (250, 500, 1000)


def curve_of(error_at, target, seed=0, rows=1000):
    """A row that a larger share gets wrong, the smaller ones get wrong too."""
    hardness = np.random.default_rng(seed).random(rows)
    errors = np.array([hardness < error_at(size) for size in SIZES], float)
    points = {size: Figure(rows, value=1 - row.mean()) for size, row in zip(SIZES, errors, strict=True)}
    return LearningCurve.of("exact_match", points, errors, target, 1)


def test_the_estimate_is_usually_enough_and_never_far_beyond():
    def error_at(size):
        return 0.2 * (size / 1000) ** -0.4

    true_need = 1000 * (0.2 / 0.14) ** (1 / 0.4)
    estimates = np.array([curve_of(error_at, 0.86, seed).rows_needed for seed in range(40)])
    assert (estimates >= true_need).mean() >= 0.7
    assert estimates.max() < 3 * true_need


def test_no_estimate_is_made_from_a_flat_curve_or_for_a_far_target():
    flat, far = curve_of(lambda _: 0.2, 0.9), curve_of(lambda size: 0.2 * (size / 1000) ** -0.2, 0.99)
    assert (flat.rows_needed, far.rows_needed) == (None, None)
    assert "brought little" in flat.summary and "over 10 times the rows" in far.summary


def test_few_validation_rows_show_neither_a_rise_nor_a_flat_curve():
    errors = np.array([[1] * 8 + [0] * 12, [0] * 3 + [1] * 3 + [0] * 12 + [1] * 2], float)
    curve = LearningCurve.of("exact_match", {50: Figure(20, value=0.6), 200: Figure(20, value=0.75)}, errors, 0.9, 1)
    assert not (curve.is_rising or curve.is_flat) and "too few to tell" in curve.summary


@pytest.fixture
def job(model_folder):
    rows = tiny.write_rows("rows.jsonl", tiny.colour_rows(200))
    return [f"model.name={model_folder}", f"data.path={rows}", "device=cpu", "train.learning_rate=3e-3", "out=run"]


def test_shares_are_nested_scored_on_validation_rows_and_trained_once(job, monkeypatch, capsys):
    job += ["train.max_steps=100", "eval.learning_curve=[0.02,0.1]", "eval.gates.a={metric:exact_match,min:0.7}"]
    assert main(job) == 0
    assert "with 3 training rows to 1.000 with 160" in (shown := capsys.readouterr().out)
    assert "brought little" not in shown and "Would more data help?" in Path("run/report.html").read_text()
    few, more, every = (
        set(np.load(folder / "model/trained_on.npy").tolist())
        for folder in map(Path, ["run/learning-curve/rows-3", "run/learning-curve/rows-16", "run"])
    )
    assert few < more < every
    validation = {row["id"] for row in read_jsonl(Path("run/data/validation.jsonl"))}
    for folder in Path("run/learning-curve").iterdir():
        assert {row["id"] for row in read_jsonl(folder / "eval/predictions.jsonl")} == validation

    monkeypatch.setattr(stage, "tune", None)
    assert main([*job, "eval.gates.a.min=0.6"]) == 0


def test_pairs_and_raw_text_have_curves_too(job):
    job += ["train.max_steps=4", "eval.learning_curve=0.5", "eval.max_new_tokens=4", "data.validation=0.3"]
    for rows, metric in ((tiny.pair_rows(60), "reward_accuracy"), (tiny.documents(40), "loss")):
        tiny.write_rows("rows.jsonl", rows)
        assert main([*job, f"out={metric}"]) in (0, 3)
        found = [
            read_json(path)["gates"]["curve"]["metric"]
            for path in Path(metric).glob("learning-curve/*/eval/gates.json")
        ]
        assert found == [metric] * 2


@pytest.mark.parametrize("setting", ["data.validation=0", "eval.learning_curve=0.001", "eval.learning_curve=25"])
def test_a_curve_that_cannot_be_drawn_is_refused_before_training(setting, job, capsys):
    assert main([*job, "eval.learning_curve=true", setting]) == 2
    assert "eval.learning_curve" in capsys.readouterr().err and not Path("run").exists()
