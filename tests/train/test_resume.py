import errno
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from data_prep.intake import Intake
from eval.__main__ import main as evaluate
from eval.stage import Evaluation
from retort.io import files
from retort.io.files import read_json
from tests.support.runs import at_step, busy_job, metrics, same, steps_taken, wait_for, weights
from train.__main__ import main
from train.checkpoints import Checkpoints

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def saved(run):
    return Checkpoints(run / "checkpoints").steps


def assert_same_run(run, unbroken):
    assert same(weights(run / "model"), weights(unbroken / "model"))
    ours, theirs = (
        [(row["step"], row["loss"], row.get("validation_loss")) for row in metrics(each)] for each in (run, unbroken)
    )
    assert ours == theirs
    assert not list(run.rglob("*.partial"))


def stopped(train, monkeypatch, step, *changes):
    with monkeypatch.context() as patch:
        at_step(patch, step, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
        return train(*changes, exits=75)


def test_twenty_kills_end_in_the_weights_of_an_unbroken_run(model_folder):
    job = [*busy_job(model_folder, "."), "method.dropout=0.2", "train.max_steps=120", "train.save_every=3"]
    assert main([*job, "out=unbroken"]) == 0
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["train.pipeline", "train.__main__"])  # so that an attempt starts at once
    run, rng, torn = Path("run"), random.Random(0), 0

    def is_saving():
        return any(run.glob("checkpoints/.step-*.partial/*"))

    for kill in range(20):
        reached = steps_taken(run)
        (attempt := context.Process(target=main, args=([*job, "out=run"],))).start()
        if kill % 5 == 0:  # as it prepares the data, or picks up the pieces
            time.sleep(rng.uniform(0.05, 1))
        else:
            wait_for(lambda reached=reached: steps_taken(run) > reached)
            wait_for(is_saving) if kill % 2 else time.sleep(rng.uniform(0, 0.05))
        attempt.kill()
        attempt.join()
        assert attempt.exitcode == -signal.SIGKILL
        torn += is_saving()
    assert torn >= 3
    assert main([*job, "out=run"]) == 0
    assert_same_run(run, Path("unbroken"))


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("adapter_model.safetensors", truncate),
        ("adapter_model.safetensors", flip_a_bit),
        ("optimizer.pt", Path.unlink),
        ("checksums.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, harm, model_folder, train, monkeypatch, capsys):
    job = [*busy_job(model_folder, "."), "method.dropout=0.2", "train.save_every=2"]
    unbroken, run = train(*job, out="unbroken"), stopped(train, monkeypatch, 5, *job)
    harm(run / "checkpoints/step-5" / name)
    truncate(run / "metrics.jsonl")
    train(*job)
    assert f"step 5 is damaged ({name}" in (said := capsys.readouterr().out)
    assert "Resuming after step 4" in said
    assert_same_run(run, unbroken)


def test_a_lost_best_checkpoint_gives_way_to_the_next_best(train, monkeypatch, capsys):
    losses = iter([6, 5, 5.5, 5.4])
    monkeypatch.setattr("train.monitor.Validation.figures", lambda *_: {"validation_loss": next(losses)})
    run = stopped(train, monkeypatch, 5, "train.validate_every=2", "train.save_every=1")
    assert saved(run) == [2, 4, 5]
    truncate(run / "checkpoints/step-2/adapter_model.safetensors")
    train("train.validate_every=2")
    assert "kept step 6" in capsys.readouterr().out
    assert same(weights(run / "model"), weights(run / "checkpoints/step-6"))


def test_saves_also_come_by_the_clock(train):
    assert saved(train("data.validation=0", out="usual")) == [6]
    assert saved(train("data.validation=0", "train.save_minutes=1e-9")) == [5, 6]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
@pytest.mark.parametrize("stage", [Intake, Evaluation])
def test_a_signal_in_any_other_stage_exits_75(stage, number, train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stage, "run", lambda *_, **__: (os.kill(os.getpid(), number), time.sleep(5)))
        train(exits=75)
    assert len(metrics(train())) == 6


def test_a_signal_during_the_last_save_is_not_lost(train, monkeypatch):
    monkeypatch.setattr(Checkpoints, "prune", lambda *_: os.kill(os.getpid(), signal.SIGUSR1))
    assert saved(train("data.validation=0", exits=75)) == [6]
    assert len(metrics(train("data.validation=0"))) == 6


def test_a_second_signal_from_a_scheduler_still_waits_for_the_save(train, monkeypatch):
    at_step(monkeypatch, 2, lambda _: [os.kill(os.getpid(), number) for number in (signal.SIGUSR1, signal.SIGTERM)])
    assert saved(train(exits=75)) == [2]


@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json"])
def test_a_full_disk_is_named_and_harms_nothing(name, train, monkeypatch, capsys):
    unbroken, run = train(out="unbroken"), stopped(train, monkeypatch, 2)
    original = Path.mkdir

    def mkdir(self, *arguments, **options):
        original(self, *arguments, **options)
        if self.name.startswith(".step-") and not (self / name).exists():
            (self / name).symlink_to("/dev/full")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", mkdir)
        train(exits=1)
    assert "The disk is full" in capsys.readouterr().err
    assert (saved(run), read_json(run / "status.json")["state"]) == ([2], "broke")
    assert_same_run(train(), unbroken)


@pytest.fixture
def bucket(monkeypatch):
    """It can't rename a folder or append to a file. The list holds the file at whose move the power fails."""
    replace, open_, fatal = Path.replace, Path.open, []

    def replacing(self, target):
        if self.is_dir():
            raise OSError(errno.ENOTSUP, "Operation not supported")
        if str(target).endswith(tuple(fatal)):
            shutil.copytree("run", "after-the-failure")
            raise KeyboardInterrupt
        return replace(self, target)

    def opening(self, mode="r", *arguments, **options):
        assert not (self.exists() and {"a", "+"} & set(mode))
        return open_(self, mode, *arguments, **options)

    monkeypatch.setattr(Path, "replace", replacing)
    monkeypatch.setattr(Path, "open", opening)
    return fatal


@pytest.mark.parametrize("file", ["data/test.jsonl", "step-6/optimizer.pt", "model/tokenizer.json", "eval/junit.xml"])
def test_a_folder_that_a_bucket_had_half_moved_is_made_again(file, bucket, train):
    unbroken = train("export.formats=merged", out="unbroken")
    bucket.append(file)
    train(exits=75)
    bucket.clear()
    assert not files.is_complete(next(Path("after-the-failure").rglob(Path(file).parent.name)))
    run = train("export.formats=merged", out="after-the-failure")
    assert_same_run(run, unbroken)
    assert {path.relative_to(run) for path in run.rglob("*")} == {p.relative_to(unbroken) for p in unbroken.rglob("*")}


def test_a_stored_run_of_format_1_resumes_and_is_evaluated(capsys):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    run, expected = Path("run"), read_json(Path("expected.json"))
    assert read_json(run / "manifest.json")["format_version"] == 1
    assert main(["recipe=run/config.yaml"]) == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    assert [row["loss"] for row in metrics(run)] == pytest.approx(expected["losses"], rel=1e-4)
    norm = torch.cat([tensor.flatten() for tensor in weights(run / "model").values()]).norm().item()
    assert norm == pytest.approx(expected["weight_norm"], rel=1e-4)
    assert evaluate(["eval.model=run", "out=again"]) == 0
    assert read_json(Path("again/eval/gates.json"))["gates"]["sane"]["value"] == pytest.approx(
        expected["gate"], rel=1e-4
    )
