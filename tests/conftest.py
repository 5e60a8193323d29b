import gc
import os
import shutil

os.environ["WANDB_MODE"] = "disabled"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and tests run side by side
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # as a command sets it, before importing torch
os.environ["COLUMNS"] = "120"

import pytest
import torch
from hypothesis import HealthCheck, settings

from retort.config.schema import ModelConfig
from retort.model.base import BaseModel
from tests.support import slurm, tiny
from train.__main__ import main as train

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # every run collects garbage a few times, and would walk the libraries' objects each time


def pytest_sessionfinish():
    gc.unfreeze()  # else Triton reports its objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("chromium") and not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    if item.get_closest_marker("slurm") and not (all(map(shutil.which, slurm.PROGRAMS)) and os.geteuid() == 0):
        pytest.skip(f"needs {', '.join(slurm.PROGRAMS)} on the PATH, and root to start them")
    if item.get_closest_marker("compiler") and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("needs a C++ compiler for torch.compile")
    if item.get_closest_marker("llama_cpp") and not os.environ.get("LLAMA_CPP"):
        pytest.skip("needs llama.cpp: set LLAMA_CPP to a built checkout")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    # Else every test that starts a process waits for the secret scanner to compile its rules.
    monkeypatch.setenv("KF_RULE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "scanner-rules"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def finished_run(model_folder, tmp_path_factory):
    """A LoRA run that has learned the colours. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished")
    rows = tiny.write_rows(folder / "rows.jsonl", tiny.colour_rows(200))
    job = [f"model.name={model_folder}", f"data.path={rows}", "train.max_steps=120", "train.learning_rate=3e-3"]
    assert train([*job, "device=cpu", f"out={folder}/run", "eval.gates.accurate={metric:exact_match,min:0.7}"]) == 0
    return folder / "run"


@pytest.fixture(scope="session")
def base(model_folder):
    return BaseModel.resolve(ModelConfig(name=str(model_folder)))


@pytest.fixture(scope="session")
def tool_base(model_folder):
    return BaseModel.resolve(ModelConfig(name=str(model_folder), template=str(tiny.template_path("qwen2_5"))))
