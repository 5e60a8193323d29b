"""Keeping a run within its memory: plan, try the fullest Pack before the first Step, and shrink if it runs out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from retort.config.schema import TrainConfig
from retort.engine.check import checked
from retort.engine.engine import Engine, ReferenceEngine
from retort.engine.fast import FastEngine, Speedup
from retort.engine.footprint import Footprint
from retort.engine.head import cross_entropy
from retort.engine.memory import Lengths, MemoryPlan, free_bytes, keep_freed_memory, plan_memory, usable_bytes
from retort.io.console import say
from retort.model.device import Device, release_memory
from retort.tokenization.encoder import Encoded, TokenSequence


def training_engine(
    model: Any, device: Device, *, fast: bool, compiled: bool, samples: bool = False, **options: Any
) -> Engine:
    """Returns an engine with every speed-up that training can use. It is not yet checked."""
    if not fast:
        return ReferenceEngine(model, device, autocast=True, **options)
    speedups = [Speedup.ATTENTION_KERNEL, Speedup.FUSED_LAYERS, Speedup.UNPACKED_WEIGHTS, *[Speedup.KV_CACHE] * samples]
    return FastEngine(model, device, speedups + [Speedup.COMPILED_LAYERS] * compiled, autocast=True, **options)


class MemoryAutotuner:
    """Holds the engine and its memory plan. Every rank ends with the smallest plan that any of them needs."""

    plan: MemoryPlan

    def __init__(
        self,
        engine: Engine,
        footprint: Footprint,
        lengths: Lengths,
        config: TrainConfig,
        probes: Sequence[Encoded],
        new_tokens: int = 0,
    ) -> None:
        """Plans, runs the start-up check on the probes within that plan, and takes a trial step."""
        self.engine, self.lengths = engine, lengths
        device, group = engine.device, engine.group
        if device.kind == "cpu":
            keep_freed_memory()
        free = free_bytes(device) + footprint.weights
        free = min(free, usable_bytes(config.memory_gib, device)) if config.memory_gib else free
        self._adopt_smallest(plan_memory(footprint, lengths, free, config.pack_tokens))
        if isinstance(engine, FastEngine):
            self.engine = self.within_memory(lambda: checked(engine, probes, new_tokens))
        kept = self.engine.speedups if isinstance(self.engine, FastEngine) else frozenset()
        self.plan = replace(self.plan, unpacked=Speedup.UNPACKED_WEIGHTS in kept)
        # A CPU doesn't report running out, a sharded model's ranks can't retry apart, and the reference has no Packs.
        if (
            (device.kind == "cuda" or config.memory_gib)
            and not engine.is_sharded
            and isinstance(self.engine, FastEngine)
        ):
            group.all_gather(lambda: self._shrink_until_done(self._trial_step))
            self._adopt_smallest(self.plan)

    def within_memory[T](self, work: Callable[[], T]) -> T:
        """Does the work again with a smaller plan if it runs out. It must change nothing but gradients.

        With several ranks it can't, since a rank can't take back what it has begun to exchange.
        """
        return self._shrink_until_done(work) if self.engine.group.size == 1 else work()

    def _shrink_until_done[T](self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if not (smaller := self.plan.smaller(self.lengths, len(self.engine.layers))):
                    raise
            self.engine.model.zero_grad()
            self._adopt(smaller)
            release_memory()  # only here is the traceback gone, which held the tensors
            say("memory", f"Out of memory, so going on with {smaller}", "yellow")

    def _adopt_smallest(self, own: MemoryPlan) -> None:
        plans = self.engine.group.all_gather(lambda: own)
        tokens, recomputed = min(p.pack_tokens for p in plans), max(p.recomputed_layers for p in plans)
        self._adopt(MemoryPlan(tokens, recomputed, all(plan.unpacked for plan in plans)))

    def _adopt(self, plan: MemoryPlan) -> None:
        self.plan, engine = plan, self.engine
        engine.pack_tokens, engine.recomputed_layers = plan.pack_tokens, plan.recomputed_layers
        if isinstance(engine, FastEngine) and not plan.unpacked:
            engine.drop(Speedup.UNPACKED_WEIGHTS)

    def _trial_step(self) -> None:
        """Runs the fullest Pack with every token trained on, beside what the gradients and Adam's moments will take."""
        engine, lengths = self.engine, self.lengths
        trained = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
        moments = [torch.empty(2 * parameter.numel(), device=engine.place) for parameter in trained]
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        sequences, left = list[TokenSequence](), lengths.fullest(self.plan.pack_tokens) - lengths.shared
        while left > 1:
            ids = np.zeros(min(lengths.longest, lengths.shared + left), np.int32)
            ids[lengths.shared :] = 1 + len(sequences) % (engine.head.vocabulary - 1)
            weights = (np.arange(len(ids)) > 0).astype(np.float32)
            sequences.append(TokenSequence(ids, weights, joins_previous=bool(sequences)))
            left -= len(ids) - lengths.shared
        with engine.alone():
            engine.forward_backward(sequences, cross_entropy)
        del moments
