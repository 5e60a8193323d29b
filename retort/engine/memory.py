"""Sizing Packs to the device, and recomputing only the layers that memory demands."""

import ctypes
import platform
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil
import torch
from transformers import PreTrainedConfig

from retort.engine.footprint import Footprint
from retort.engine.packing import in_order
from retort.engine.varlen_attention import MOST_KEYS_PER_TOKEN
from retort.model.architecture import attention_widths
from retort.model.device import Device
from retort.tokenization.encoder import Encoded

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
    longest_pair: int = 0  # with its prompt counted once

    @staticmethod
    def of(examples: Sequence[Encoded], most_examples: int = 2**20) -> "Lengths":
        """From the longest example and a few others."""
        firsts = [sequence.ids for row in examples for sequence in (row.sequences[0], row.rejected) if sequence]
        shared = in_order(list({ids.tobytes(): ids for ids in firsts}.values()))[1][1:] or [0]
        longest, sequences = max(row.length for row in examples), max(len(row.with_rejected) for row in examples)
        pair = max((row.tokens_in_one_pack for row in examples if row.rejected), default=0)
        return Lengths(longest, min(shared), most_examples * sequences, max(shared), pair)

    @property
    def uncut(self) -> int:
        """The most tokens that have to share a Pack, however small Packs are."""
        return max(self.longest, self.longest_pair)

    def fullest(self, pack_tokens: int) -> int:
        """The most that a Pack of this size can come to hold."""
        return max(self.uncut, min(pack_tokens, self.shared + self.most_examples * (self.longest - self.shared)))

    def keys(self, tokens: int) -> int:
        """Returns the most keys that a GPU's attention reads for such a Pack, with a copy of a prefix a sequence."""
        return min(tokens + (self.most_examples - 1) * self.most_shared, MOST_KEYS_PER_TOKEN * tokens)


@dataclass(frozen=True)
class MemoryPlan:
    pack_tokens: int
    recomputed_layers: int
    unpacked: bool = False  # whether 4-bit weights are also kept unpacked

    def __str__(self) -> str:
        recomputing = f", recomputing {self.recomputed_layers} layers" if self.recomputed_layers else ""
        return f"Packs of up to {self.pack_tokens:,} tokens{recomputing}" + ", weights kept unpacked" * self.unpacked

    def peak(self, footprint: Footprint, lengths: Lengths) -> float:
        tokens = lengths.fullest(self.pack_tokens)
        return footprint.peak(tokens, self.recomputed_layers, lengths.keys(tokens), self.unpacked)

    def smaller(self, lengths: Lengths, layers: int) -> "MemoryPlan | None":
        """Returns the plan to try once this one has run out of memory."""
        if self.unpacked:
            return replace(self, unpacked=False)
        if (fullest := lengths.fullest(self.pack_tokens)) > lengths.uncut:
            return replace(self, pack_tokens=max(fullest // 2, lengths.uncut))
        if self.recomputed_layers < layers:
            return replace(self, recomputed_layers=(self.recomputed_layers + layers + 1) // 2)
        return None


def plan_memory(footprint: Footprint, lengths: Lengths, free: float, pack_tokens: int | str = "auto") -> MemoryPlan:
    """Returns the fastest plan whose peak is within `free` bytes, or else the one with the lowest."""
    device = footprint.device

    def fits(tokens: int, recomputed: int, unpacked: bool = False) -> bool:
        return MemoryPlan(tokens, recomputed, unpacked).peak(footprint, lengths) <= free

    if isinstance(pack_tokens, str):
        largest = fast_pack_tokens(device, footprint.width) + lengths.shared
        smallest = min(largest, max(lengths.uncut, SMALLEST_PACK[device.kind] + 2 * lengths.shared))
        sizes = range(smallest if fits(smallest, footprint.layers) else min(smallest, lengths.uncut), largest + 1)
        pack_tokens = sizes[max(0, bisect_right(sizes, False, key=lambda tokens: not fits(tokens, 0)) - 1)]
    recomputed = next((count for count in range(footprint.layers) if fits(pack_tokens, count)), footprint.layers)
    return MemoryPlan(pack_tokens, recomputed, bool(footprint.unpacked) and fits(pack_tokens, 0, unpacked=True))


def fast_pack_tokens(device: Device, width: int) -> int:
    return CPU_PACK if device.kind == "cpu" else min(GPU_PACK_NUMBERS // width, LARGEST_GPU_PACK)


def usable_bytes(gib: float, device: Device) -> float:
    """Returns the bytes that tensors can take on an empty device of this size."""
    return (gib * GIB - (CUDA_CONTEXT if device.kind == "cuda" else 0)) * USABLE_SHARE


def gib_for(peak: float, device: Device) -> float:
    return (peak / USABLE_SHARE + (CUDA_CONTEXT if device.kind == "cuda" else 0)) / GIB


def cap_memory(device: Device, gib: float | None) -> None:
    """Makes a GPU behave as one of this size."""
    if device.kind == "cuda":
        allowed = (gib * GIB - CUDA_CONTEXT) / torch.cuda.mem_get_info()[1] if gib else 1.0
        torch.cuda.set_per_process_memory_fraction(min(max(allowed, 0.001), 1.0))


def free_bytes(device: Device) -> float:
    """Returns the bytes that further tensors can take."""
    if device.kind == "cpu":
        return float(psutil.virtual_memory().available * USABLE_SHARE)
    free, total = torch.cuda.mem_get_info()
    ours = min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
    return ours * USABLE_SHARE - torch.cuda.memory_allocated()


def cache_tokens(config: PreTrainedConfig, device: Device, free: float) -> int:
    """Returns how many tokens' keys and values fit in two thirds of `free` bytes. The rest is for the passes."""
    _, keys = attention_widths(config)
    return int(free * 2 / 3 / (config.num_hidden_layers * 2 * keys * device.dtype.itemsize))


def reading_pack_tokens(config: PreTrainedConfig, device: Device, lengths: Lengths, free: float) -> int:
    """With no backward pass, only one layer's tensors live at a time. They get a quarter of `free` bytes."""
    _, keys = attention_widths(config)
    numbers = 32 * config.hidden_size + 2 * MOST_KEYS_PER_TOKEN * keys * (device.kind == "cuda")
    fitting = int(free / 4 / (numbers * device.dtype.itemsize))
    return min(fast_pack_tokens(device, config.hidden_size) + lengths.shared, max(fitting, lengths.longest))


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
