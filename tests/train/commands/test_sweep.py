import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from retort.config.compose import multirun
from retort.io.files import read_json
from tests.support import hub
from tests.support.runs import metrics
from train.__main__ import main


def test_a_sweep_outlasts_a_failed_gate_and_a_broken_run_and_ranks_on_validation_rows(job, capsys):
    gate = "eval.gates.learned={metric:loss,max:5.9,interval:false}"
    assert main(["--multirun", *job, "method=full", "train.learning_rate=1e-7,30,3e-3", gate, "out=sweep"]) == 1
    table = capsys.readouterr().out.rpartition("validation error ")[2]
    rows = re.findall(r"(\d?) +train.learning_rate=(\S+) +([\d.]*) +(\w+) +(\S+)", table)
    assert [(rank, float(rate), ending) for rank, rate, _, ending, _ in rows] == [
        ("1", 3e-3, "pass"),
        ("2", 1e-7, "fail"),
        ("", 30, "broke"),
    ]
    assert sorted(Path(row[-1]) for row in rows) == sorted(Path("sweep").glob("train*"))
    assert float(rows[0][2]) == pytest.approx(metrics(Path(rows[0][-1]))[-1]["validation_error"], abs=1e-4)
    assert "don't compare" not in table
    assert f"0.003, by its validation error. Its verdict is pass: {rows[0][-1]}" in table
    assert "Gate learned" in next(Path("sweep").glob("*.html")).read_text()


def test_each_task_of_a_slurm_array_does_one_run_and_the_last_compares_them(job, monkeypatch, capsys):
    for task, exits, finished in [(1, 0, 1), (2, 2, 1), (0, 0, 2)]:
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        assert main(["-m", *job, "method.rank=2,4"]) == exits
        assert len(list(Path("runs").glob("*/model"))) == finished
        assert ("winner" in capsys.readouterr().out) == bool(list(Path("runs").glob("*.html"))) == (finished == 2)


def test_losses_on_other_rows_are_not_passed_off_as_comparable(job, capsys):
    assert main(["-m", *job, "seed=1,2"]) == 0
    assert len(list(Path("runs").glob("run-*"))) == 2
    assert "don't compare" in capsys.readouterr().out


def test_runs_with_the_same_weights_keep_their_own_verdicts(job):
    gate = ["eval.gates.low.metric=loss", "eval.gates.low.interval=false", "eval.gates.low.max=20,0.1"]
    assert main(["-m", *job, *gate]) == 3
    assert sorted(read_json(run / "status.json")["state"] for run in Path("runs").glob("run-*")) == ["fail", "pass"]


def test_hydras_sweep_grammar():
    runs = multirun(["method=lora,qlora", "data.path=a (1).csv", "seed=range(2)", "method.targets=[q,v]"])
    assert list(runs) == [f"method={method} seed={seed}" for method in ("lora", "qlora") for seed in (0, 1)]
    assert runs["method=qlora seed=0"] == ["method=qlora", "data.path=a (1).csv", "seed=0", "method.targets=[q,v]"]


@pytest.mark.parametrize(
    "setting",
    ["method.rank=4,-1", "data.validation=0,0.1", "seed=range(1000000000)", "seed=interval(0,1)", "seed=range(1,4,0)"],
)
def test_a_mistake_in_any_run_is_refused_before_the_first(setting, job):
    assert main(["-m", *job, setting]) == 2
    assert not Path("runs").exists()


def test_a_downloaded_job_runs_with_no_network(job, model_folder):
    files = {path.name: path.read_bytes() for path in model_folder.iterdir()}
    command = [sys.executable, "-m", "train"]
    job = [*job, "model.name=acme/student", "eval.gates.rival={metric:loss,vs:acme/rival,interval:false}"]
    with hub.serving({"acme/student": files | {"pytorch_model.bin": b"again"}, "acme/rival": files}) as server:
        environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "0"}
        environment["HF_HUB_ETAG_TIMEOUT"] = "1500000000"  # as some machines set it, to mean "never"
        subprocess.run([*command, "download", *job], env=environment, check=True)
    assert not list(Path("hub").rglob("*.bin"))
    subprocess.run([*command, *job], env=environment | {"HF_HUB_OFFLINE": "1"}, check=True)
