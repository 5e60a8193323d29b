import pytest
import torch

from retort.device import Device
from retort.errors import InputError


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
