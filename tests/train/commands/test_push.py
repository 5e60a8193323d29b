import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from retort.io.files import read_jsonl, write_json
from tests.support import hub
from train.__main__ import main


@pytest.fixture
def server(monkeypatch):
    with hub.serving({}) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_for_the_test")
        yield server


def test_a_passed_runs_model_and_card_are_pushed_privately_without_its_rows(finished_run, server):
    run = Path(shutil.copytree(finished_run, "run"))
    shutil.copy(run / "data/train.jsonl", run / "model/my-rows.jsonl")
    assert main(["push", "run", "acme/colours"]) == 0
    files = server.repos["acme/colours"]
    assert set(files) == {path.name for path in (finished_run / "model").iterdir()}
    assert files["adapter_model.safetensors"] == (run / "model/adapter_model.safetensors").read_bytes()
    assert b"path = 'acme/colours'" in files["README.md"]
    prompts = [row["messages"][0]["content"] for path in run.glob("data/t*.jsonl") for row in read_jsonl(path)]
    assert not [prompt for prompt in prompts if prompt.encode() in b"".join(files.values())]
    assert server.private == {"acme/colours"}


def test_a_public_repository_takes_saying_so_and_loses_only_its_old_weights(finished_run, server, capsys):
    server.repos["acme/open"] = {"model.safetensors": b"old", "LICENSE": b"kept"}
    assert main(["push", str(finished_run), "acme/open"]) == 2
    assert "already public" in capsys.readouterr().err
    assert main(["push", str(finished_run), "acme/open", "private=false"]) == 0
    assert {"model.safetensors", "LICENSE"} & set(server.repos["acme/open"]) == {"LICENSE"}


def test_a_run_that_did_not_pass_or_is_damaged_is_not_pushed(finished_run, server):
    failed, damaged = (Path(shutil.copytree(finished_run, name)) for name in ("failed", "damaged"))
    write_json(failed / "status.json", {"state": "inconclusive"})
    (damaged / "model/tokenizer.json").unlink()
    assert main(["push", "failed", "acme/a"]) == main(["push", "damaged", "acme/a"]) == 2
    assert not server.asked
    assert main(["push", str(finished_run), "gated/a"]) == 2
