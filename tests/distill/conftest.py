from pathlib import Path

import pytest

from distill.__main__ import main
from retort.io.files import read_jsonl
from tests.support import tiny
from tests.support.chat_server import asked, serving

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.colour_rows(60)]


def colour(body):
    return tiny.COLOURS[asked(body).split()[-1]]


def rows_of(path):
    return list(read_jsonl(Path(path)))


@pytest.fixture
def teacher():
    with serving(colour) as server:
        yield server


@pytest.fixture
def job(model_folder, teacher):
    rows = tiny.write_rows("prompts.jsonl", PROMPTS)
    return [
        f"model.name={model_folder}",
        f"data.path={rows}",
        "teacher.model=served",
        f"teacher.url={teacher.url}",
        "device=cpu",
    ]


@pytest.fixture
def distill(job):
    """Runs python -m distill, and gives the teacher's folder."""

    def run(*changes, out="run", exits=0):
        assert main([*job, f"out={out}", *changes]) == exits
        return Path(out) / "teacher"

    return run


def write_teacher(answer=f"{tiny.COLOURS}[prompt.split()[-1]]", imports="json"):
    """Writes teach.py, whose function `teach` notes each batch in calls.log."""
    Path("teach.py").write_text(
        f"import json, {imports}\n"
        "def teach(prompts):\n"
        "    with open('calls.log', 'a') as log:\n"
        "        print(json.dumps(prompts), file=log)\n"
        f"    return [{answer} for prompt in prompts]\n"
    )
