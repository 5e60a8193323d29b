"""The settings that a job leaves open."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from data_prep.job import default_rate, resolve_job
from retort.config.compose import compose
from retort.example import Example
from retort.io.files import read_json, read_jsonl, write_json
from retort.runs.history import History
from tests.support import tiny
from tests.support.runs import metrics
from train.__main__ import main


@pytest.fixture
def open_job(job):
    return [each for each in job if not each.startswith("train.")]


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ([], [1e-3, 3e-4, 2e-4, 2e-4]),
        (["method=qlora"], [1e-3, 3e-4, 2e-4, 2e-4]),
        (["method=full"], [1e-4, 3e-5, 2e-5, 2e-5]),
        (["objective=dpo"], [1e-4, 3e-5, 2e-5, 2e-5]),
    ],
)
def test_the_rate_falls_with_the_width_down_to_that_of_a_7b_model(settings, rates):
    config = compose(settings, training_job=False)
    assert [default_rate(config, width) for width in (576, 2048, 4096, 8192)] == rates


@pytest.mark.parametrize("recipe", ["quickstart", "tool_calling", "fair_support", "router", "medical_assistant"])
def test_a_recipes_rate_follows_the_method_that_it_is_given(recipe, model_folder):
    job = [f"recipe={recipe}", f"model.name={model_folder}"]
    rates = [resolve_job(compose([*job, f"method={method}"]))[0].train.learning_rate for method in ("lora", "full")]
    assert rates == [1e-3, 1e-4]


def test_labels_get_more_epochs_than_free_text(open_job, capsys):
    assert main([*open_job, "dry_run=true"]) == 0
    assert "(5 epochs), rate 0.001" in capsys.readouterr().out
    tiny.write_rows("rows.jsonl", [row | {"completion": row["prompt"]} for row in tiny.colour_rows()])
    assert main([*open_job, "dry_run=true"]) == 0
    assert "(2 epochs), rate 0.001" in capsys.readouterr().out


def test_the_validation_error_is_the_mean_chance_of_a_wrong_label(train, base):
    run = train("train.max_steps=40", "method=full")
    model, chances = AutoModelForCausalLM.from_pretrained(run / "model"), []
    for row in read_jsonl(run / "data/validation.jsonl"):
        sequence = base.encoder.encode_last_turn(Example(**row))
        ids = torch.tensor(sequence.ids).long()[None]
        with torch.no_grad():
            loss = model(ids, labels=ids.where(torch.tensor(sequence.weights) > 0, -100)).loss
        chances.append(float(torch.exp(-loss * sequence.supervised_tokens)))
    best = History.read(run / "metrics.jsonl").best
    assert best["validation_error"] == pytest.approx(1 - sum(chances) / len(chances), abs=1e-5)
    assert not any("validation_error" in row for row in metrics(train("train.best_by=loss", out="by loss")))


def test_the_error_chooses_the_checkpoint_where_the_loss_would_stop_early():
    figures = [(0.3, 0.2), (0.32, 0.15), (0.35, 0.11), (0.36, 0.1)]
    rows = [
        {"step": at, "validation_loss": loss, "validation_error": error} for at, (loss, error) in enumerate(figures, 1)
    ]
    assert (History(Path(), rows).kept_step, History(Path(), rows).out_of_patience(3)) == (4, False)
    unlearned = [{"step": at, "validation_loss": 9 - at, "validation_error": 1.0} for at in (1, 2)]
    assert History(Path(), unlearned).kept_step == 2


@pytest.mark.parametrize(("out", "rate"), [([], 2e-4), (["out=run"], 2e-4), ([], 1e-3)])
def test_a_run_with_the_first_releases_defaults_keeps_them(out, rate, open_job, capsys):
    first = [f"train.learning_rate={rate}", "train.epochs=2", "train.best_by=loss"]
    assert main([*open_job, *first, *out]) == 0
    (manifest,) = Path().glob("**/manifest.json")
    assert main([*open_job, *out, "dry_run=true"]) == 2 * bool(out)  # today's run was given those settings
    assert "keeps the defaults" not in capsys.readouterr().out
    write_json(manifest, {key: value for key, value in read_json(manifest).items() if key != "defaults_version"})
    before = read_json(manifest), metrics(manifest.parent)
    assert main([*open_job, *out]) == 0
    assert "keeps the defaults that it began with" in capsys.readouterr().out
    assert [(read_json(each), metrics(each.parent)) for each in Path().glob("**/manifest.json")] == [before]
    assert main([*open_job, "train.epochs=1", f"out={manifest.parent}"]) == 2
