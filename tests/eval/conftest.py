import random
from pathlib import Path

import pytest
import yaml

from eval.__main__ import main
from retort.io.files import read_json
from tests.support import chat_server, tiny


@pytest.fixture
def rows():
    """Forty unrelated prompts, each to be answered with its last word."""
    rng = random.Random(0)
    prompts = [tiny.nonsense(rng) for _ in range(40)]
    return [{"prompt": text, "completion": text.split()[-1], "side": "ab"[at % 2]} for at, text in enumerate(prompts)]


@pytest.fixture
def good_server():
    with chat_server.serving(lambda body: chat_server.asked(body).split()[-1]) as server:
        yield server


@pytest.fixture
def evaluate(rows):
    """Runs python -m eval, and gives gates.json's gates."""

    def run(model, gates, *changes, exits=0, out="out", test=rows, **settings):
        recipe = {"eval": {"model": str(getattr(model, "url", model)), "gates": gates, **settings}, "device": "cpu"}
        recipe |= {"data": {"test": tiny.write_rows("test.jsonl", test)}} if test is not None else {}
        Path("gates.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        assert main(["recipe=gates.yaml", f"out={out}", *changes]) == exits
        stored = Path(out) / "eval/gates.json"
        return read_json(stored)["gates"] if stored.exists() else None

    return run
