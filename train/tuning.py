"""What every rank does to train: load the model, spread it, size the Packs, and take the Steps."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from retort.config.schema import Config
from retort.distributed import process_group, signals
from retort.engine.engine import Engine
from retort.engine.fast import FastEngine, Speedup
from retort.engine.footprint import Footprint
from retort.engine.memory import GIB, cap_memory
from retort.engine.step import Step
from retort.io.console import say
from retort.model.base import BaseModel
from retort.model.device import Device, release_memory
from train.memory.autotune import MemoryAutotuner, training_engine
from train.memory.workload import Workload
from train.methods import load_for_training
from train.monitor import Monitor, Recorder, Validation
from train.objectives import Objective
from train.parallel import spread
from train.tokens import UntrainedTokens
from train.trainer import StepTrainer


@dataclass(frozen=True)
class Tuning:
    """All that a worker is sent. The rows stay with rank 0, which hands out each Step as it comes."""

    config: Config
    base: BaseModel
    device: Device
    checkpoints: Path
    resumed: Path | None
    updates: int
    workload: Workload
    validation: Validation | None
    objective: Objective
    added_tokens: Sequence[int]  # that the training rows hold
    found_pack_tokens: int | None  # by the run that is resumed

    def run(self, recorder: Recorder) -> bool:
        """Trains on every rank. Returns whether a signal came, which leaves the last step saved."""
        with process_group.current().commanding(self._run):
            return self._run(recorder)

    def _run(self, recorder: Recorder | None = None) -> bool:
        try:
            return self._train(recorder)
        finally:
            release_memory()

    def _train(self, recorder: Recorder | None) -> bool:
        cap_memory(self.device, self.config.train.memory_gib)
        with ExitStack() as stack:
            objective = process_group.current().everywhere(lambda: stack.enter_context(self.objective.loaded()))
            untrained = UntrainedTokens(self.base, self.added_tokens)
            tokenizer, autotuner = self.base.encoder.tokenizer, self._autotuner(self._engine(untrained))
            steps = _BroadcastSteps(recorder.steps if recorder else None, self.updates)
            trainer = StepTrainer(
                autotuner, tokenizer, steps, self.config.train, self.checkpoints, objective, untrained
            )
            trainer.add_callback(Monitor(trainer, self.validation, recorder))
            if recorder:
                stack.enter_context(recorder.recording())
            with signals.deferred():
                trainer.train(resume_from_checkpoint=self.resumed and str(self.resumed))
        return process_group.current().was_signalled()

    def _engine(self, untrained: UntrainedTokens) -> Engine:
        config, device, ranks = self.config, self.device, process_group.current()
        say("loading", config.model.name)
        load = partial(load_for_training, self.base, config.method, device, config.seed, self.resumed)
        model = ranks.everywhere(lambda: load(config.train.shard, untrained))
        if names := self.base.encoder.tokenizer.convert_ids_to_tokens(untrained.ids):
            say("tokens", f"Also training the embeddings of {', '.join(names)}, which the base never learned")
        entry = spread(model, device, ranks, config.train.shard)
        if ranks.size > 1:
            held = "a shard each (FSDP2)" if config.train.shard else "a copy each (DDP)"
            say("devices", f"{ranks.size} ranks, with {held}")
        if self.workload.compiled:
            say("speed", "Compiling the decoder layers, which takes about a minute the first time")
        return training_engine(
            model,
            device,
            fast=config.train.fast_path,
            compiled=self.workload.compiled,
            samples=bool(self.objective.new_tokens),
            group=ranks,
            entry=entry,
        )

    def _autotuner(self, engine: Engine) -> MemoryAutotuner:
        config, method = self.config.train, self.config.method
        if config.pack_tokens == "auto" and self.found_pack_tokens:
            config = replace(config, pack_tokens=self.found_pack_tokens)
        trained = sum(parameter.numel() for parameter in engine.model.parameters() if parameter.requires_grad)
        meta_model, ranks = self.base.meta_model(), engine.group.size
        footprint = Footprint.of(meta_model, method, trained, self.device, ranks, config.shard, self.workload.compiled)
        autotuner = MemoryAutotuner(
            engine, footprint, self.workload.lengths, config, self.workload.probes, self.objective.new_tokens
        )
        if isinstance(autotuner.engine, FastEngine):
            compiled = ", compiled" * (Speedup.COMPILED_LAYERS in autotuner.engine.speedups)
            say("speed", f"Fast path{compiled}, matching the reference path's outputs and gradients")
        say(
            "memory",
            f"{autotuner.plan}; peak about {autotuner.plan.peak(footprint, self.workload.lengths) / GIB:.1f} GiB",
        )
        return autotuner


class _BroadcastSteps(Sequence[Step]):
    def __init__(self, steps: Sequence[Step] | None, count: int) -> None:
        self._steps: Any = steps
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return process_group.current().broadcast(lambda: self._steps[index])
