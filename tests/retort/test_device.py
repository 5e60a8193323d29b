import pytest
import torch
from transformers import LlamaConfig

from retort.device import Device
from retort.errors import InputError
from retort.memory import MemoryPlan, fit

GIB = 2**30


@pytest.mark.parametrize(
    ("gpu", "bf16", "expected"),
    [(False, True, ("cpu", "fp32")), (True, True, ("cuda", "bf16")), (True, False, ("cuda", "fp16"))],
)
def test_precision_follows_the_device(gpu, bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: bf16 or including_emulation)
    assert Device.choose() == Device(*expected)


def test_asking_for_a_missing_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"device=cuda, but no .*GPU"):
        Device.choose("cuda")


def test_less_memory_first_shrinks_packs_and_then_checkpoints_layers():
    def plan(gib, pack_tokens="auto"):
        return fit(LlamaConfig(), Device("cuda", "bf16"), gib * GIB, 2048, pack_tokens)

    assert plan(100) == MemoryPlan(8192, 0)
    assert 2048 < plan(30).pack_tokens < 8192
    assert plan(30).checkpointed_layers == 0
    assert 0 < plan(12).checkpointed_layers < plan(5).checkpointed_layers < 32
    assert plan(-1) == MemoryPlan(2048, 32)
    assert plan(30, 8192).checkpointed_layers > 0
