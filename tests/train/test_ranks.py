"""Two CPU ranks against one. Starting a rank takes seconds, so one pair of them runs all of JOBS."""

import copy
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import psutil
import pytest
import torch

from retort.distributed import process_group
from retort.engine.check import checked
from retort.engine.fast import Speedup
from retort.engine.sampling import Request
from retort.engine.tile_attention import TileAttention
from retort.errors import RunError
from retort.io.console import console
from retort.io.files import read_json, read_jsonl
from tests.support import engines, tiny
from tests.support.runs import at_step, busy_job, metrics, steps_taken, wait_for, weights
from train.__main__ import main
from train.parallel import spread

GROUP = ["fairness=group", "data.group=sex", "fairness.weight=50"]
PLAIN = ["fairness=none", "replay.path=[]"]
TAUGHT = [
    "teacher.model=teacher",
    "teacher.keep_answers=true",
    "teacher.max_new_tokens=4",
    "teacher.max_lost=0.99",
    "teacher.trial_rows=0",
]
DPO = ["fairness=none", "data.path=pairs.jsonl", "dpo.sft_weight=0.2"]
SHARDED = "train.shard=true"
JOBS = {
    "plain": [*PLAIN, "train.batch_size=24"],  # of 49 rows, so a last Step of one
    "paired": ["eval.gates.said={metric:exact_match,min:0,interval:false}"],
    "group": GROUP,
    "kl": [*TAUGHT, "teacher.kl_weight=1", "cache_dir=cache"],
    "on policy": [*TAUGHT, "fairness=none", "teacher.on_policy=0.5", "cache_dir=cache"],
    "dpo": [*DPO, "train.batch_size=5", "replay.ratio=0.2"],
    "sharded dpo": [*DPO, "method=full", "train.learning_rate=1e-4", "train.batch_size=1", *PLAIN, SHARDED],
    "sharded embeddings": [*PLAIN, "model.name=tied", "method.embeddings=true", "train.learning_rate=1e-4", SHARDED],
    "stock": [*GROUP, "train.fast_path=false"],
    "sharded full": [*PLAIN, "train.batch_size=24", "method=full", "train.learning_rate=1e-4", SHARDED],
    "sharded tied": ["model.name=tied", "method=full", "train.learning_rate=1e-4", SHARDED],
    "sharded qlora": [*GROUP, "method=qlora", SHARDED],
}
ROOT = Path(__file__).parents[2]


def alone(arguments):
    return [argument for argument in arguments if argument != SHARDED]


def ask_engines():
    """Every rank runs this. Between them they must give one model's answers, however it is spread."""
    ranks, model = process_group.current(), tiny.model()
    requests = [Request(at, sequence.ids, 2 + at) for at, sequence in enumerate(engines.SEQUENCES[:5])]
    expected = {request.index: request.ids for request in engines.engine(model).sample(copy.deepcopy(requests))}
    for shard, fast in product([False, True], repeat=2):
        engine = engines.engine(model := tiny.model(), fast=fast)
        engine.group, engine.entry = ranks, spread(model, engines.CPU, ranks, shard)
        own = {request.index: request.ids for request in engine.sample(copy.deepcopy(requests))}
        first, second = ranks.all_gather(own.copy)
        assert (len(first), len(second), first | second) == (3, 2, expected)


def fail_a_sharded_backward_pass():
    """Every rank runs this. The speed-up is dropped, or on an older torch the run stops."""
    ranks, engine = process_group.current(), engines.engine(model := engines.adapted("llama"))
    engine.group, engine.entry = ranks, spread(model, engines.CPU, ranks, shard=True)
    ending = nullcontext() if hasattr(engine.entry, "reset_iter_state") else pytest.raises(RunError, match="fast_path")
    with pytest.MonkeyPatch.context() as patch, ending, console.capture():
        patch.setattr(TileAttention, "backward", lambda *_: 1 / 0)
        assert checked(engine, engines.EXAMPLES).speedups == set(engines.USUAL) - {Speedup.ATTENTION_KERNEL}


def run_on_two_ranks(commands):
    """Runs in a process of its own. A command may end with the step at which to signal it."""
    from retort.cli import command as cli
    from retort.config.compose import compose
    from retort.distributed import launch
    from train.pipeline import Job

    def run_all():
        for *arguments, stop_at in commands:
            with pytest.MonkeyPatch.context() as patch:
                at_step(patch, stop_at, lambda _: psutil.Process().children()[0].send_signal(signal.SIGUSR1))
                codes.append(cli.exit_code_of(lambda arguments=arguments: Job.of(compose(arguments)).run()))
        for check in (ask_engines, fail_a_sharded_backward_pass):
            with process_group.current().commanding(check):
                check()

    codes = []
    launch.on_all_devices(compose([*commands[0][:-1], "devices=2"]), run_all)
    Path("codes.json").write_text(json.dumps(codes))


@pytest.fixture(scope="module")
def ran(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny.save(folder / "teacher", "qwen3")
    tiny.save(folder / "tied", tie_word_embeddings=True)
    tiny.write_rows(folder / "pairs.jsonl", tiny.pair_rows(30))
    job = [*busy_job(model_folder, folder), "train.max_steps=4", "train.pack_tokens=150"]
    commands = {name: [*job, *changes, f"out=two/{name}", None] for name, changes in JOBS.items()}
    commands["bf16"] = [*job, *JOBS["sharded full"], "model.precision=bf16", "out=bf16", None]
    commands["diverges"] = [*job, "method=full", "train.learning_rate=30", "out=diverges", None]
    commands["goes on"] = [*job, *JOBS["sharded qlora"], "out=goes-on", None]
    commands["stops"] = [*job, *JOBS["sharded tied"], "out=stops", 2]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        at_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert main(alone(commands["goes on"][:-1])) == 75
    program = f"from tests.train.test_ranks import *; run_on_two_ranks({list(commands.values())})"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return folder, job, dict(zip(commands, read_json(folder / "codes.json"), strict=True)), done


def assert_alike(run, expected):
    for ours, theirs in zip(metrics(run), metrics(expected), strict=True):
        for key in theirs.keys() & {
            "loss",
            "grad_norm",
            "fairness",
            "kl",
            "reward_margin",
            "validation_loss",
            "examples",
            "tokens",
        }:
            noise = 1e-5 if key == "reward_margin" else 1e-7  # it is a difference of large sums
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=noise), key
    torch.testing.assert_close(weights(run / "model"), weights(expected / "model"), atol=1e-4, rtol=0)


def test_two_ranks_train_and_gate_as_one_does(ran, monkeypatch):
    folder, job, codes, done = ran
    monkeypatch.chdir(folder)
    assert codes == dict.fromkeys(codes, 0) | {"diverges": 1, "stops": 75}, done.stderr
    assert (done.stdout.count("(FSDP2)"), done.stdout.count("Taking the reference")) == (8, 0)
    assert "Going on without" not in done.stdout
    assert len(done.stderr.splitlines()) == 2  # each of the two endings, once
    for name, changes in JOBS.items():
        one, two = Path("one", name), Path("two", name)
        assert main([*job, *alone(changes), "cache_dir=other-cache", f"out={one}"]) == 0
        assert_alike(two, one)
        for ours, theirs in zip(*(read_jsonl(run / "eval/predictions.jsonl") for run in (two, one)), strict=True):
            assert ours.get("prediction") == theirs.get("prediction")
            assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-3)
    assert [row["examples"] for row in metrics(Path("two/plain"))] == [24, 24, 1, 24]
    for ours, theirs in zip(metrics(Path("bf16")), metrics(Path("one/sharded full")), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=0.03)

    # Either way between one device and two sharded ones.
    assert_alike(Path("goes-on"), Path("one/sharded qlora"))
    assert len(metrics(Path("stops"))) in (2, 3)
    assert main([*job, *alone(JOBS["sharded tied"]), "out=stops"]) == 0
    assert_alike(Path("stops"), Path("one/sharded tied"))


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.parametrize("name", ["paired", "sharded full", "sharded qlora"])
def test_two_ranks_with_compiled_layers_train_as_one_does_without(name, model_folder):
    job = [*busy_job(model_folder, "."), "train.max_steps=4", *JOBS[name]]
    command = [sys.executable, "-m", "train", *job, "devices=2", "train.compile=true", "out=two"]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert ("Fast path, compiled" in said, "Going on without" in said) == (True, False)
    assert main([*alone(job), "out=one"]) == 0
    assert_alike(Path("two"), Path("one"))


def test_under_torchrun_a_signal_saves_and_one_rank_speaks(model_folder):
    job = [*busy_job(model_folder, "."), "train.max_steps=5000", "out=run"]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command, loopback = [sys.executable, "-m", *launcher, "-m", "train", *job], {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        command, env=os.environ | loopback, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as torchrun:
        wait_for(lambda: steps_taken("run") >= 2 or torchrun.poll())
        torchrun.terminate()
        assert torchrun.communicate()[0].count("2 ranks") == 1
    assert read_json(Path("run/status.json"))["exit_code"] == 75
    assert Path(f"run/checkpoints/step-{steps_taken('run')}").is_dir()


def test_the_plan_says_when_the_batch_is_too_small_for_the_ranks_and_its_advice_holds(train, capsys):
    train("dry_run=true", "devices=8", "train.batch_size=4")
    (size,) = re.findall(r"A batch of 4 leaves 4 of 8 ranks idle. (train.batch_size=\d+)", capsys.readouterr().out)
    train("dry_run=true", "devices=8", "train.batch_size=8")
    assert "gives each of 8 ranks only about" in capsys.readouterr().out
    for enough in (["devices=8", size], ["train.batch_size=1"]):
        train("dry_run=true", *enough)
        assert "A batch of" not in capsys.readouterr().out


@pytest.mark.parametrize(("setting", "variable"), [(SHARDED, "UNUSED"), ("seed=0", "ACCELERATE_USE_FSDP")])
def test_sharding_that_would_not_take_effect_is_refused(setting, variable, train, monkeypatch, capsys):
    monkeypatch.setenv(variable, "true")
    assert not train(setting, exits=2).exists()
    assert "train.shard=" in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["paired", "sharded full", "sharded qlora"])
def test_two_gpus_train_as_one_does(name, model_folder):
    job = [*busy_job(model_folder, "."), "train.max_steps=4", "device=cuda", "model.precision=fp32", *JOBS[name]]
    subprocess.run([sys.executable, "-m", "train", *job, "devices=2", "out=two"], check=True)
    assert main([*alone(job), "devices=1", "out=one"]) == 0
    assert_alike(Path("two"), Path("one"))
