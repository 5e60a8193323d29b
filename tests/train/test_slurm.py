from pathlib import Path

import pytest
import torch

from retort.io.files import read_json
from tests.support import slurm, tiny
from tests.support.runs import IMPROVED, busy_job, metrics, steps_taken, wait_for, weights
from train.__main__ import main

pytestmark = pytest.mark.slurm
SCRIPT = str(Path(__file__).parents[2] / "scripts/train.sbatch")
STEPS = 60


def test_a_job_on_two_nodes_outlives_its_time_limit_and_preemption_and_ends_with_its_verdict(model_folder):
    job = [*busy_job(model_folder, "."), f"train.max_steps={STEPS}", "train.learning_rate=1e-3"]
    run, log = Path("run"), Path("job.log")
    with slurm.cluster() as cluster:
        id = cluster.submit("-N2", f"--output={log}", SCRIPT, *job, "out=run")
        wait_for(lambda: steps_taken(run) >= 2)
        cluster.run("scancel", "--batch", "--signal=USR1", id)  # as Slurm warns of the time limit
        wait_for(lambda: "Resuming after" in log.read_text())
        cluster.run("scancel", "--signal=STOP", id)  # so that it can't finish first; preemption wakes it
        cluster.submit("-N2", "--partition=urgent", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true")
        ended = cluster.ended(id)
        assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("COMPLETED", "0:0", "2")

        failing = "eval.gates.sane={metric:loss,max:0.001,interval:false}"
        ended = cluster.ended(cluster.submit("-N2", "--output=failed.log", SCRIPT, *job, "out=run", failing))
        assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("FAILED", "3:0", "0")

    text = log.read_text()
    assert (text.count("2 ranks"), text.count("Stopped, with step"), text.count("verdict  PASS")) == (3, 2, 1)
    assert not {"\r", "\x1b"} & set(text)
    assert read_json(run / "status.json")["state"] == "fail"
    assert main([*job, "out=unbroken"]) == 0
    assert [row["step"] for row in metrics(run)] == list(range(1, STEPS + 1))
    torch.testing.assert_close(weights(run / "model"), weights(Path("unbroken/model")), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "cpus", "gib"),
    [([], 4, 32), (["--gres=gpu:2"], 8, 64), (["--cpus-per-gpu=6", "--mem-per-gpu=10G"], 6, 10)],
)
def test_the_request_grows_with_the_gpus_and_sbatchs_options_override_it(options, cpus, gib, tmp_path):
    python = tmp_path / "python"  # in the task's place, it shows what the job and its step were given
    python.write_text("#!/bin/sh\nscontrol -d show job $SLURM_JOB_ID; scontrol show step $SLURM_JOB_ID.0\n")
    python.chmod(0o755)
    with slurm.cluster() as cluster:
        cluster.environment["PATH"] = f"{tmp_path}:{cluster.environment['PATH']}"
        assert cluster.ended(cluster.submit("--output=job.log", *options, SCRIPT))["JobState"] == "COMPLETED"
    said = Path("job.log").read_text()
    assert f" Mem={gib * 1024} GRES=" in said
    assert f"Nodes=1 CPUs={cpus} Tasks=1" in said


def test_a_sweep_runs_as_an_array_and_its_last_task_names_the_winner(model_folder):
    job = [f"model.name={model_folder}", f"data.path={tiny.write_rows('rows.jsonl', tiny.colour_rows(40))}", IMPROVED]
    job += ["device=cpu", "train.max_steps=4", "train.learning_rate=1e-5,3e-3"]
    with slurm.cluster() as cluster:
        id = cluster.submit("--array=0-1", "--output=task-%a.log", SCRIPT, "-m", *job)
        assert [cluster.ended(f"{id}_{task}")["ExitCode"] for task in (1, 0)] == ["0:0", "0:0"]
    logs = [Path(f"task-{task}.log").read_text() for task in (0, 1)]
    assert [log.count("verdict  PASS") for log in logs] == [1, 1]
    assert "winner   train.learning_rate=0.003" in "".join(logs)
