import os
import re
import signal
from pathlib import Path

import pytest
import wandb

from retort.runs import tracking
from tests.support import hub, tiny
from tests.support.runs import at_step


@pytest.fixture(autouse=True)
def logged_out(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with hub.serving({}) as server:  # it answers every request with 404
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        yield server
        wandb.teardown()


def logged(run):
    return b"".join(path.read_bytes() for path in (run / "wandb").glob("offline-run-*/**/*") if path.is_file())


def row_text_in(log):
    return any(row["prompt"].encode() in log for row in tiny.colour_rows())


def test_logged_out_it_goes_offline_with_figures_and_no_text(train, capsys, logged_out, monkeypatch):
    monkeypatch.setattr("sys.argv", ["retort", "data.privacy.allow=[boss@acme.com]"])
    run = train("data.privacy.allow=[boss@acme.com]")
    folder = Path(re.search(r"wandb sync (\S+)", capsys.readouterr().out)[1])
    (record,) = folder.glob("*.wandb")
    for name in (
        "train/loss",
        "validation/loss",
        "speed/tokens_per_second",
        "memory/gib",
        "gates/improved/verdict",
        "patience",
    ):
        assert name.encode() in record.read_bytes()
    assert not row_text_in(logged(run))
    assert b"boss@acme.com" not in logged(run)
    assert logged_out.asked == []


def test_rows_are_sent_when_asked_for(train):
    assert row_text_in(logged(train("wandb.samples=3")))


def test_a_server_that_fails_sends_the_run_offline(train, monkeypatch, capsys, logged_out):
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 2)
    run = train()
    assert logged_out.asked
    assert "wandb sync" in capsys.readouterr().out
    assert b"train/loss" in logged(run)


def test_a_failure_inside_wandb_does_not_break_the_run(train, monkeypatch, capsys):
    def fail(*_, **__):
        raise BrokenPipeError("gone")

    monkeypatch.setattr(wandb.Run, "log", fail)
    assert (train() / "model").is_dir()
    assert capsys.readouterr().out.count("Tracking stopped") == 1


@pytest.mark.parametrize(("known_steps", "expected"), [(0, [1, 2, 3, 4, 5, 6]), (2, [3, 4, 5, 6]), (4, [5, 6])])
def test_a_resumed_run_sends_each_step_that_wandb_lacks_once(known_steps, expected, train, monkeypatch):
    sent, ids, log = [], set(), wandb.Run.log

    def logging(self, figures, **options):
        sent.append(options["step"])
        ids.add(self.id)
        log(self, figures, **options)

    monkeypatch.setattr(wandb.Run, "log", logging)
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        train(exits=75)
    sent.clear()
    if known_steps:  # as a server would say
        monkeypatch.setattr(wandb.Run, "step", known_steps + 1)
    train()
    assert (sent, len(ids)) == (expected, 1)
