from pathlib import Path

import pytest

from tests import tiny
from train.__main__ import main


@pytest.fixture
def job(model_folder):
    """A short run's arguments."""
    rows = tiny.write_rows("rows.jsonl", tiny.colour_rows())
    return [
        f"model.name={model_folder}",
        f"data.path={rows}",
        "device=cpu",
        "train.max_steps=6",
        "train.learning_rate=3e-3",
    ]


@pytest.fixture
def train(job):
    def run(*changes, out="run", exits=0):
        assert main([*job, f"out={out}", *changes]) == exits
        return Path(out)

    return run
