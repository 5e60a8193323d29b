"""Keeping a run within its memory: plan, try the fullest Pack before the first Step, and shrink if it runs out."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from retort.config import TrainConfig
from retort.console import say
from retort.device import release_memory
from retort.encoding import TokenSequence
from retort.engine.engine import Runner
from retort.engine.packing import packs_for_rank
from retort.footprint import Footprint
from retort.memory import Lengths, MemoryPlan, free_room, keep_freed_memory, plan_memory, recompute_layers, room_in
from train.parallel import keeping_gradients

T = TypeVar("T")


class Fitting:
    def __init__(self, runner: Runner, lengths: Lengths, plan: MemoryPlan) -> None:
        self.runner, self.lengths = runner, lengths
        self._adopt(plan)

    @staticmethod
    def found(runner: Runner, footprint: Footprint, lengths: Lengths, config: TrainConfig) -> "Fitting":
        """Every rank ends with the smallest plan that any needs."""
        device, team = runner.device, runner.team
        if device.kind == "cpu":
            keep_freed_memory()
        room = free_room(device) + footprint.weights
        room = min(room, room_in(config.memory_gib, device)) if config.memory_gib else room
        width = runner.causal_lm.config.get_text_config().hidden_size
        fitting = Fitting(runner, lengths, plan_memory(footprint, lengths, room, device, width, config.pack_tokens))
        # A CPU doesn't report running out, a sharded model's ranks can't retry apart, and the stock path has no Packs.
        if (device.kind == "cuda" or config.memory_gib) and not config.shard and runner.fast:
            team.each(lambda: fitting.within_memory(fitting._rehearse))
        plans = team.each(lambda: fitting.plan)
        fitting._adopt(MemoryPlan(min(p.pack_tokens for p in plans), max(p.recomputed_layers for p in plans)))
        return fitting

    def within_memory(self, work: Callable[[], T]) -> T:
        """The work starts again with no gradients, so it must not have changed anything else."""
        layers = self.runner.causal_lm.config.get_text_config().num_hidden_layers
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if not (smaller := self.plan.smaller(self.lengths, layers)):
                    raise
            self.runner.model.zero_grad()
            release_memory()  # only here is the traceback gone, which held the tensors
            self._adopt(smaller)
            say("memory", f"Out of memory, so going on with {smaller}", "yellow")

    def _adopt(self, plan: MemoryPlan) -> None:
        self.plan = plan
        recompute_layers(self.runner.causal_lm, plan.recomputed_layers)

    def _rehearse(self) -> None:
        """With every token trained on, beside what the gradients and Adam's moments will take."""
        runner, lengths = self.runner, self.lengths
        trained = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
        moments = [torch.empty(2 * parameter.numel(), device=runner.device.place) for parameter in trained]
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        sequences, left = list[TokenSequence](), lengths.fullest(self.plan.pack_tokens) - lengths.shared
        while left > 1:
            ids = np.zeros(min(lengths.longest, lengths.shared + left), np.int32)
            ids[lengths.shared :] = 1 + len(sequences) % (runner.head.vocabulary - 1)
            sequences.append(TokenSequence(ids, (np.arange(len(ids)) > 0).astype(np.float32)))
            left -= len(ids) - lengths.shared
        runner.model.train()
        with runner.on_path(), keeping_gradients(runner.entry):
            for pack in packs_for_rank(sequences, self.plan.pack_tokens)[:1] if sequences else ():
                runner.cross_entropy(pack)[0].backward()
        runner.model.zero_grad()
        del moments
