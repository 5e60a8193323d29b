from dataclasses import replace
from pathlib import Path

import pytest

from data_prep.stage import prepare
from retort.config.compose import compose
from retort.config.schema import DataConfig
from retort.runs.folder import RunFolder
from tests.support import tiny

DEFAULTS = compose([], training_job=False)


@pytest.fixture
def prepared(base):
    """Prepare rows, or a file that is already there."""

    def run(source, *, model=base, seed=0, **options):
        path = source if isinstance(source, str) else tiny.write_rows("rows.jsonl", source)
        return prepare(
            replace(DEFAULTS, data=DataConfig(path=path, **options), seed=seed), model, RunFolder(Path("unused"), {})
        )

    return run


@pytest.fixture
def filler():
    """Unremarkable rows, to make a data set large enough to split."""
    return tiny.colour_rows(40)
