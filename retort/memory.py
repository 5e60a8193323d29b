"""Sizing Packs to the device, and checkpointing only the layers that memory demands."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from retort.device import Device
from retort.encoding import Encoded
from retort.head import CHUNK_LOGITS
from retort.packing import shared_by_all

# Beyond the prefix that all examples share. Larger Packs are no faster.
LARGEST_PACK = {"cpu": 1024, "cuda": 8192}
USABLE_SHARE = 0.75  # the rest is for fragmentation and what the estimate misses


@dataclass(frozen=True)
class MemoryPlan:
    pack_tokens: int
    checkpointed_layers: int


def plan_memory(
    model: PreTrainedModel, device: Device, examples: Sequence[Encoded], pack_tokens: int | str
) -> MemoryPlan:
    """Call with the weights already on the device, and with the longest example among a few others."""
    trained = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters() if p.requires_grad)
    # In fp32: a gradient and Adam's two moments for each trained weight, and a chunk of logits with its gradients.
    fixed = 4 * (3 * trained + 4 * CHUNK_LOGITS[device.kind])
    budget = int(_free_bytes(device) * USABLE_SHARE) - fixed
    longest, shared = max(row.length for row in examples), shared_by_all([row.threads[0].ids for row in examples])
    return fit(model.config.get_text_config(), device, budget, longest, pack_tokens, shared)


def fit(
    config: PreTrainedConfig, device: Device, budget: int, longest: int, pack_tokens: int | str, shared: int = 0
) -> MemoryPlan:
    layers, width = config.num_hidden_layers, config.hidden_size
    per_layer = _activations_per_token(config) * device.dtype.itemsize
    if isinstance(pack_tokens, str):
        roomy = budget // (layers * per_layer)
        pack_tokens = min(max(roomy, longest), LARGEST_PACK[device.kind] + shared)
    tokens = max(pack_tokens, longest)
    for checkpointed in range(layers):
        # A checkpointed layer keeps only its input, but one at a time comes back whole.
        whole = layers - checkpointed + (checkpointed > 0)
        if tokens * (whole * per_layer + checkpointed * width * 4) <= budget:
            return MemoryPlan(pack_tokens, checkpointed)
    return MemoryPlan(pack_tokens, layers)


def cache_tokens(config: PreTrainedConfig, device: Device) -> int:
    """How many tokens' keys, in fp32, and values fit in half the free memory."""
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)
    return int(_free_bytes(device) // 2 // (config.num_hidden_layers * heads * width * (4 + device.dtype.itemsize)))


def checkpoint_layers(model: PreTrainedModel, count: int) -> None:
    if count == 0 or not model.supports_gradient_checkpointing:
        return
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)][count:]:
        layer.gradient_checkpointing = False


def _activations_per_token(config: PreTrainedConfig) -> int:
    """The numbers a layer keeps for the backward pass, counting LoRA's inputs and dropout masks."""
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    inner = inner or 4 * config.hidden_size
    experts = getattr(config, "num_experts_per_tok", None) or 1
    return int(20 * config.hidden_size + 5 * experts * (max(inner) if isinstance(inner, list) else inner))


def _free_bytes(device: Device) -> int:
    if device.kind == "cpu":
        return int(psutil.virtual_memory().available)
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def peak_gib(device: Device) -> float:
    """On a CPU, the process's present size."""
    used = torch.cuda.max_memory_allocated() if device.kind == "cuda" else psutil.Process().memory_info().rss
    return float(used / 2**30)
