"""The fast path: sequences in Packs, with speed-ups that can each be dropped alone."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import StrEnum
from functools import cached_property
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from retort.engine.attention import IMPLEMENTATION, AttentionBackend, attending_with
from retort.engine.block_attention import BlockAttention
from retort.engine.compiling import compiled_layers, compiler_settings
from retort.engine.decoding import MOST_ANSWERS, Decoder
from retort.engine.engine import Engine, Overrides
from retort.engine.fused import fused_layers, unpacked_weights
from retort.engine.head import ChunkLoss, PackLoss
from retort.engine.memory import cache_tokens, free_bytes
from retort.engine.packing import Indices, Pack, Tree, packs_for_rank
from retort.engine.sampling import Request
from retort.engine.tile_attention import TileAttention
from retort.engine.varlen_attention import VarlenAttention
from retort.model.device import Device
from retort.tokenization.encoder import TokenSequence


class Speedup(StrEnum):
    """In the order in which the start-up check adds them back."""

    ATTENTION_KERNEL = "the attention kernel"
    UNPACKED_WEIGHTS = "unpacked 4-bit weights"
    FUSED_LAYERS = "fused layers"
    KV_CACHE = "batched generation"
    COMPILED_LAYERS = "compiled layers"


def attention_kernel(device: Device) -> type[BlockAttention]:
    if device.kind == "cpu":
        return TileAttention
    return (
        VarlenAttention if device.precision != "fp32" and torch.cuda.get_device_capability() >= (8,) else BlockAttention
    )


class FastEngine(Engine):
    """Its states are hidden states, and the head turns them into logits a chunk at a time."""

    def __init__(
        self, model: PreTrainedModel | PeftModel, device: Device, speedups: Collection[Speedup], **options: Any
    ) -> None:
        super().__init__(model, device, **options)
        self.speedups = frozenset(speedups)
        self.kernel = attention_kernel(device)
        self._adapter = next((module for module in model.modules() if isinstance(module, BaseTunerLayer)), None)

    def drop(self, speedup: Speedup) -> None:
        self.speedups -= {speedup}
        if speedup is Speedup.UNPACKED_WEIGHTS:
            vars(self).pop("_unpacked", None)

    def packs(self, sequences: Sequence[TokenSequence]) -> list[Pack]:
        return packs_for_rank(sequences, self.pack_tokens, self.group.rank, self.group.size)

    def logits(self, states: Tensor) -> Tensor:
        with self._precision():
            return self.head.logits(states)

    def attention_over(self, tree: Tree) -> AttentionBackend:
        return (self.kernel if Speedup.ATTENTION_KERNEL in self.speedups else BlockAttention)(tree, self.place)

    def run_row(self, ids: Indices, positions: Indices, backend: AttentionBackend) -> Tensor:
        """Returns the hidden states of one row of tokens, which attend through this backend."""
        with self._attending(backend, len(ids)):
            return self._enter(self._forward, ids, positions)

    def _states(self, pack: Pack) -> Tensor:
        return self._forward(pack.tree.ids, pack.tree.positions)[self.tensor(pack.sources)]

    _hidden_states = _states

    def _loss(self, pack: Pack, loss: ChunkLoss | PackLoss) -> tuple[Tensor, Tensor]:
        return self.head.loss(self._states(pack), self.tensor(pack.targets), self.tensor(pack.weights), loss)

    def _sample(self, requests: Sequence[Request]) -> Iterator[Request]:
        if Speedup.KV_CACHE not in self.speedups:
            return self._generate_singly(requests)
        self._layer_overrides(0)  # any unpacked weights take their memory before the rest is measured
        own = cache_tokens(self.causal_lm.config.get_text_config(), self.device, free_bytes(self.device))
        tokens = min(self.group.all_gather(lambda: own)) if self.is_sharded else own
        return Decoder(self, self.stops, MOST_ANSWERS[self.device.kind], tokens).run(requests)

    def _forward(self, ids: Indices, positions: Indices) -> Tensor:
        row = self.tensor(ids[None])
        # With a mask present, transformers adds no rule of its own for restarting positions.
        settings = {"position_ids": self.tensor(positions[None]), "attention_mask": torch.ones_like(row)}
        return self.decoder(input_ids=row, use_cache=False, **settings).last_hidden_state[0]

    def _running(self, pack: Pack) -> AbstractContextManager[Any]:
        return self._attending(self.attention_over(pack.tree), len(pack.tree))

    @contextmanager
    def _attending(self, backend: AttentionBackend, tokens: int) -> Iterator[None]:
        config = self.decoder.config
        previous, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        settings = compiler_settings() if Speedup.COMPILED_LAYERS in self.speedups else nullcontext()
        try:
            with settings, attending_with(backend), self._overriding(self._layer_overrides(tokens)):
                yield
        finally:
            config._attn_implementation = previous

    def _layer_overrides(self, tokens: int) -> Overrides:
        overrides = self._unpacked if Speedup.UNPACKED_WEIGHTS in self.speedups else {}
        if Speedup.COMPILED_LAYERS in self.speedups:
            return overrides | self._compiled if tokens > 1 else overrides  # a single token would get its own graph
        adapter_is_off = self._adapter is not None and (self._adapter.disable_adapters or self._adapter.merged)
        return overrides | self._fused if Speedup.FUSED_LAYERS in self.speedups and not adapter_is_off else overrides

    @cached_property
    def _unpacked(self) -> Overrides:
        return unpacked_weights(self.causal_lm, self.device.dtype)

    @cached_property
    def _fused(self) -> Overrides:
        return fused_layers(self.causal_lm, self.device.dtype)

    @cached_property
    def _compiled(self) -> Overrides:
        return compiled_layers(self.layers)
