import os

os.environ["WANDB_MODE"] = "disabled"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and tests run side by side
os.environ["COLUMNS"] = "120"

import pytest
import torch
from hypothesis import HealthCheck, settings

from retort.base_model import BaseModel
from retort.config import ModelConfig
from tests import tiny

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def base(model_folder):
    return BaseModel.resolve(ModelConfig(name=str(model_folder)))


@pytest.fixture(scope="session")
def tool_base(model_folder):
    return BaseModel.resolve(ModelConfig(name=str(model_folder), template=str(tiny.template_path("qwen2_5"))))
