from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.runs import IMPROVED
from train.__main__ import main


@pytest.fixture
def job(model_folder):
    """A short run's arguments."""
    rows = tiny.write_rows("rows.jsonl", tiny.colour_rows())
    return [
        f"model.name={model_folder}",
        f"data.path={rows}",
        "device=cpu",
        IMPROVED,
        "train.max_steps=6",
        "train.learning_rate=3e-3",
    ]


@pytest.fixture
def train(job):
    def run(*changes, out="run", exits=0):
        has_gates = any(change.startswith("eval.gates") for change in changes)
        assert main([*(each for each in job if not has_gates or each != IMPROVED), f"out={out}", *changes]) == exits
        return Path(out)

    return run
