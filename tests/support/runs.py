"""Looking into run folders, and a job that uses every source of randomness."""

import random
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from retort.io.files import read_jsonl
from tests.support import tiny
from train.trainer import StepTrainer

# The default gates would rightly not pass a model that has had a few steps.
IMPROVED = "eval.gates.improved={metric:loss,vs:base,interval:false}"


def metrics(run):
    return list(read_jsonl(run / "metrics.jsonl"))


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def at_step(monkeypatch, step, action):
    """Inject a fault as the given step, counted from 1, is about to be taken."""
    original = StepTrainer.training_step

    def training_step(self, model, inputs, *rest):
        if inputs["step"] + 1 == step:
            action(model)
        return original(self, model, inputs, *rest)

    monkeypatch.setattr(StepTrainer, "training_step", training_step)


def busy_job(model_folder, folder):
    """With replay, counterfactuals and groups, and rows of very unlike lengths."""
    rng, folder = random.Random(0), Path(folder)
    kinds = [("he", "m", "yes") if at % 2 else ("she", "f", "no, it is not") for at in range(61)]
    people = [
        {"prompt": f"{tiny.nonsense(rng, rng.choice([1, 2, 12]))} {word}", "completion": label, "sex": sex}
        for word, sex, label in kinds
    ]
    general = [{"prompt": tiny.nonsense(rng, 3), "completion": "Thank you for your order."} for _ in range(20)]
    return [
        f"model.name={model_folder}",
        f"data.path={tiny.write_rows(folder / 'people.jsonl', people)}",
        f"replay.path={tiny.write_rows(folder / 'general.jsonl', general)}",
        *("device=cpu", "data.privacy.enabled=false", "fairness=paired", "train.learning_rate=3e-3"),
        *("eval.max_new_tokens=6", "eval.gates.sane={metric:loss,max:20,interval:false}"),
    ]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def steps_taken(run):
    return len(path.read_bytes().splitlines()) if (path := Path(run, "metrics.jsonl")).exists() else 0
