"""Where a model runs, and at what precision."""

import gc
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from retort.errors import InputError, RunError, first_line

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Device:
    kind: str
    precision: str

    @staticmethod
    def choose(kind: str = "auto", precision: str = "auto") -> "Device":
        if kind == "auto":
            kind = "cuda" if torch.cuda.is_available() else "cpu"
        elif kind == "cuda" and not torch.cuda.is_available():
            raise InputError(f"device=cuda, but {why_no_gpu()}.")
        if precision == "auto" and kind == "cuda":
            precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        elif precision == "auto":
            precision = "fp32"
        if (kind, precision) == ("cpu", "fp16"):
            raise InputError("model.precision=fp16 needs a GPU for loss scaling. On a CPU, use fp32.")
        return Device(kind, precision)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def place(self) -> str:
        return f"cuda:{torch.cuda.current_device()}" if self.kind == "cuda" else "cpu"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.kind, self.dtype, enabled=self.precision != "fp32")

    def describe(self) -> str:
        if self.kind == "cpu":
            return f"CPU, {torch.get_num_threads()} threads, {self.precision}"
        return f"{torch.cuda.get_device_name()}, {self.precision}"


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"no GPU can be used: torch {torch.__version__} was built without CUDA"
    return cuda_failure() or "no CUDA GPU is visible (check nvidia-smi and CUDA_VISIBLE_DEVICES)"


def cuda_failure() -> str | None:
    """Says why CUDA can't start on a machine that has an NVIDIA driver. torch only warns, and reports no GPU."""
    if torch.version.cuda is None:
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if re.search("Found no NVIDIA driver|No CUDA GPUs are available", str(error)):
            return None
        if not (old := re.search(r"too old \(found version (\d+)\)", str(error))):
            return f"CUDA can't start ({first_line(error)})"
        supported = f"{int(old[1]) // 1000}.{int(old[1]) % 1000 // 10}"
        return (
            f"the NVIDIA driver is too old: it supports CUDA {supported}, and torch {torch.__version__} was built for "
            f"CUDA {torch.version.cuda} (update the driver, or install a torch built for CUDA {supported} or earlier)"
        )
    return None


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The GPU ran out of memory. Lower train.pack_tokens, and the run resumes. If that is not enough, "
            "dry_run=true shows what would fit."
        ) from error


def release_memory() -> None:
    """Models hold reference cycles, so dropping one doesn't free it."""
    gc.collect()
    torch.cuda.empty_cache()
