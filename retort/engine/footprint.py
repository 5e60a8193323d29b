"""Predicting the memory that training takes on one device, from the model's shapes alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from retort.config.schema import MethodConfig
from retort.engine.head import CHUNK_LOGITS
from retort.model.architecture import attention_widths
from retort.model.device import Device

NF4_BYTES, NF4_SCALE_BYTES = 0.5, 0.016  # a weight; the scales are not sharded
FP32 = 4


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    device: Device
    width: int
    loaded: float  # the whole model, as the gates hold it
    weights: float
    training: float  # gradients, Adam's moments, and copies for autocast or for other ranks
    layers: int
    kept: float  # for the backward pass, by a token in each layer that isn't recomputed
    read_key: float  # by each key that attention reads, while one layer runs backwards
    layer_input: float  # all that a token keeps in a recomputed layer
    working: float  # by a token, while one layer runs backwards
    unpacking: float  # the largest 4-bit weight, while it is in use
    unpacked: float  # all 4-bit weights, if they can be kept unpacked
    head: float  # by a row of logits, with its gradients
    head_rows: int
    head_gradient: float

    @staticmethod
    def of(
        meta_model: PreTrainedModel,
        method: MethodConfig,
        trained: int,
        device: Device,
        ranks: int = 1,
        shard: bool = False,
        compiled: bool = False,
    ) -> "Footprint":
        config, is_full, is_nf4 = meta_model.config.get_text_config(), method.name == "full", method.name == "qlora"
        size, head, shards = device.dtype.itemsize, meta_model.get_output_embeddings(), ranks if shard else 1
        held = FP32 if is_full else size  # of the weights, and so of the stream between layers
        linears = [
            m.weight.numel() for m in meta_model.modules() if isinstance(m, nn.Linear | Conv1D) and m is not head
        ]
        total, quantized = meta_model.num_parameters(), sum(linears) if is_nf4 else 0
        whole = (total - quantized) * held + quantized * NF4_BYTES + (0 if is_full else trained * FP32)
        training = 3 * FP32 * trained / shards
        if shard:  # the embeddings and the head stay gathered, beside two layers
            outer = sum(weight.numel() for weight in {meta_model.get_input_embeddings().weight, head.weight})
            training += (outer * held + 2 * whole / config.num_hidden_layers) * (2 if is_full else 1)
        elif ranks > 1:
            training += FP32 * trained  # DDP's buckets
        if is_full and size != FP32:
            training += size * (head.weight.numel() if shard else total)
        elif method.embeddings and size != FP32:
            training += size * head.weight.numel()
        kept, read_key, inner = _activations(config, method, device, held, compiled)
        return Footprint(
            device=device,
            width=config.hidden_size,
            loaded=(total - quantized) * size + quantized * (NF4_BYTES + NF4_SCALE_BYTES),
            weights=whole / shards + quantized * NF4_SCALE_BYTES,
            training=training,
            layers=config.num_hidden_layers,
            kept=kept,
            read_key=read_key,
            layer_input=held * config.hidden_size,
            working=size * (4 * inner + 2 * config.hidden_size),
            unpacking=size * max(linears) if is_nf4 else 0,
            unpacked=0 if shard else size * quantized,
            head=2 * FP32 * config.vocab_size,
            head_rows=max(1, CHUNK_LOGITS[device.kind] // config.vocab_size),
            head_gradient=2 * FP32 * head.weight.numel() if is_full or method.embeddings else 0,
        )

    def peak(self, tokens: int, recomputed: int, keys: int = 0, unpacked: bool = False) -> float:
        """Returns the peak for a Pack whose attention reads `keys` keys, with so many layers recomputed."""
        layer, whole = tokens * self.kept, self.layers - recomputed
        at_head = (
            whole * layer + min(tokens, self.head_rows) * self.head + self.head_gradient + 5 * tokens * self.layer_input
        )
        going_back = max(whole, 1) * layer + max(tokens * self.working + self.unpacking, keys * self.read_key)
        held = self.weights + self.training + self.unpacked * unpacked
        return held + recomputed * tokens * self.layer_input + max(at_head, going_back)


def _activations(
    config: Any, method: MethodConfig, device: Device, held: int, compiled: bool
) -> tuple[float, float, int]:
    """Returns what a layer shaped as Llama's keeps for a token and takes for a key, and its feed-forward width."""
    size, width, (queries, keys) = device.dtype.itemsize, config.hidden_size, attention_widths(config)
    config = config.per_layer_config[-1]  # where layers differ, the last are the widest
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * width
    experts = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    inner = max(experts, 1) * (max(inner) if isinstance(inner, list) else inner)

    # The norms' inputs, and attention's inputs and output.
    kept = 2 * held * width + size * 2 * (queries + keys)
    if any(
        family in config.model_type for family in ("qwen3", "gemma3", "gemma4")
    ):  # these also norm their queries and keys
        kept += held * (queries + keys)
    if method.name == "full":
        kept += size * ((2 if size == FP32 else 5) * width + 4 * inner) + (
            2 * FP32 * width if device.kind == "cpu" else 0
        )
    elif method.dropout:
        mask = 1 if device.kind == "cuda" else size
        kept += size * 3 * inner + (size + mask) * (5 * width + queries + inner)
    else:
        kept += size * (2 * width + (4 if experts or method.dora else 3 if compiled else 2) * inner)
    kept += 0 if method.name == "full" else size * 7 * method.rank
    # A GPU copies keys and values, and gives their gradients for each query head before it sums over a group.
    return kept, size * (4 * keys + 2 * queries * (keys < queries)) if device.kind == "cuda" else 0, inner
