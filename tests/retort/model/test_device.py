import pytest
import torch

from retort.errors import InputError
from retort.model.device import Device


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


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (
            "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver",
            r"driver is too old: it supports CUDA 12\.4, .* built for CUDA 13\.0",
        ),
        ("Unexpected error from cudaGetDeviceCount(). Error 803: unsupported display driver", "can't start.*Error 803"),
        ("Found no NVIDIA driver on your system. Please check", "no CUDA GPU is visible"),
    ],
)
def test_a_cuda_that_fails_to_start_is_given_its_cause(error, said, monkeypatch):
    def init():
        raise RuntimeError(error)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(InputError, match=said):
        Device.choose("cuda")
