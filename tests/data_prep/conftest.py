from pathlib import Path

import pytest

from data_prep.prepare import prepare
from retort.config import DataConfig
from tests import tiny


@pytest.fixture
def prepared(base):
    """Prepare rows, or a file that is already there."""

    def run(source, *, model=base, seed=0, **options):
        path = source if isinstance(source, str) else tiny.write_rows("rows.jsonl", source)
        return prepare(DataConfig(path=path, **options), model, seed, Path("unused"))

    return run


@pytest.fixture
def filler():
    """Unremarkable rows, to make a data set large enough to split."""
    return tiny.colour_rows(40)
