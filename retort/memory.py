"""Sizing Packs to the device, and recomputing only the layers that memory demands."""

import ctypes
import platform
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from retort.device import Device
from retort.encoding import Encoded
from retort.engine.packing import in_order
from retort.footprint import Footprint

GIB = 2**30
CUDA_CONTEXT = 0.6 * GIB
USABLE_SHARE = 0.92  # the rest is lost to fragmentation
# Beyond the prefix that all examples share. Larger Packs are no faster, and smaller ones cost more than recomputing.
CPU_PACK, SMALLEST_PACK = 1024, {"cpu": 256, "cuda": 1024}
GPU_PACK_NUMBERS, LARGEST_GPU_PACK = 2**24, 16384  # tokens × width, and tokens


@dataclass(frozen=True)
class Lengths:
    """In tokens."""

    longest: int
    shared: int = 0  # by all examples, at their start
    most_examples: int = 2**20  # in a Step
    most_shared: int = 0  # by any two

    @staticmethod
    def of(examples: Sequence[Encoded], most_examples: int = 2**20) -> "Lengths":
        """From the longest example and a few others."""
        distinct = {row.sequences[0].ids.tobytes(): row.sequences[0].ids for row in examples}
        shared = in_order(list(distinct.values()))[1][1:] or [0]
        sequences = max(len(row.sequences) for row in examples)
        return Lengths(max(row.length for row in examples), min(shared), most_examples * sequences, max(shared))

    def fullest(self, pack_tokens: int) -> int:
        """The most that a Pack of this size can come to hold. An example is never cut."""
        return max(self.longest, min(pack_tokens, self.shared + self.most_examples * (self.longest - self.shared)))


@dataclass(frozen=True)
class MemoryPlan:
    pack_tokens: int
    recomputed_layers: int

    def __str__(self) -> str:
        recomputing = f", recomputing {self.recomputed_layers} layers" if self.recomputed_layers else ""
        return f"Packs of up to {self.pack_tokens:,} tokens{recomputing}"

    def peak(self, footprint: Footprint, lengths: Lengths) -> float:
        return footprint.peak(lengths.fullest(self.pack_tokens), self.recomputed_layers, lengths.most_shared)

    def smaller(self, lengths: Lengths, layers: int) -> "MemoryPlan | None":
        """What to try once this has run out of memory."""
        if (fullest := lengths.fullest(self.pack_tokens)) > lengths.longest:
            return replace(self, pack_tokens=max(fullest // 2, lengths.longest))
        if self.recomputed_layers < layers:
            return replace(self, recomputed_layers=(self.recomputed_layers + layers + 1) // 2)
        return None


def plan_memory(
    footprint: Footprint, lengths: Lengths, room: float, device: Device, width: int, pack_tokens: int | str = "auto"
) -> MemoryPlan:
    """The fastest plan whose peak is within `room`, or else the one with the lowest."""

    def fits(tokens: int, recomputed: int) -> bool:
        return MemoryPlan(tokens, recomputed).peak(footprint, lengths) <= room

    if isinstance(pack_tokens, str):
        largest = fast_pack_tokens(device, width) + lengths.shared
        smallest = min(largest, max(lengths.longest, SMALLEST_PACK[device.kind] + 2 * lengths.shared))
        sizes = range(smallest if fits(smallest, footprint.layers) else min(smallest, lengths.longest), largest + 1)
        pack_tokens = sizes[max(0, bisect_right(sizes, False, key=lambda tokens: not fits(tokens, 0)) - 1)]
    layers = range(footprint.layers)
    return MemoryPlan(pack_tokens, next((count for count in layers if fits(pack_tokens, count)), footprint.layers))


def fast_pack_tokens(device: Device, width: int) -> int:
    return CPU_PACK if device.kind == "cpu" else min(GPU_PACK_NUMBERS // width, LARGEST_GPU_PACK)


def room_in(gib: float, device: Device) -> float:
    """For tensors, on an empty device of this size."""
    return (gib * GIB - (CUDA_CONTEXT if device.kind == "cuda" else 0)) * USABLE_SHARE


def gib_for(peak: float, device: Device) -> float:
    return (peak / USABLE_SHARE + (CUDA_CONTEXT if device.kind == "cuda" else 0)) / GIB


def cap_memory(device: Device, gib: float | None) -> None:
    """Makes a GPU behave as one of this size."""
    if device.kind == "cuda":
        allowed = (gib * GIB - CUDA_CONTEXT) / torch.cuda.mem_get_info()[1] if gib else 1.0
        torch.cuda.set_per_process_memory_fraction(min(max(allowed, 0.001), 1.0))


def free_room(device: Device) -> float:
    """For further tensors, as things stand."""
    if device.kind == "cpu":
        return float(psutil.virtual_memory().available * USABLE_SHARE)
    free, total = torch.cuda.mem_get_info()
    ours = min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
    return ours * USABLE_SHARE - torch.cuda.memory_allocated()


def cache_tokens(config: PreTrainedConfig, device: Device) -> int:
    """How many tokens' keys, in fp32, and values fit in half the free memory."""
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)
    return int(free_room(device) // 2 // (config.num_hidden_layers * heads * width * (4 + device.dtype.itemsize)))


def reading_pack_tokens(config: PreTrainedConfig, device: Device, lengths: Lengths) -> int:
    """With no backward pass, only one layer's tensors live at a time. They get a quarter of the free memory."""
    roomy = int(free_room(device) / 4 / (32 * config.hidden_size * device.dtype.itemsize))
    return min(fast_pack_tokens(device, config.hidden_size) + lengths.shared, max(roomy, lengths.longest))


def recompute_layers(model: PreTrainedModel, count: int) -> None:
    if count == 0 or not model.supports_gradient_checkpointing:
        return
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)][count:]:
        layer.gradient_checkpointing = False


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and every page of the next one is then a fault."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(most_mappings, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


def peak_gib(device: Device) -> float:
    """On a CPU, the process's present size."""
    used = torch.cuda.max_memory_allocated() if device.kind == "cuda" else psutil.Process().memory_info().rss
    return float(used / GIB)
