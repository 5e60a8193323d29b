"""One timed run of the benchmark, by Retort's trainer or by TRL's."""

import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback, set_seed
from trl_peer import LEARNING_RATE, TrlSetting, trl_dpo_trainer, trl_trainer

from retort.config.schema import DpoConfig, MethodConfig, ModelConfig, TrainConfig
from retort.engine.engine import ReferenceEngine
from retort.engine.footprint import Footprint
from retort.engine.memory import GIB, Lengths, cap_memory
from retort.engine.packing import Pack, packs_for_rank
from retort.inference.local import LocalGenerator
from retort.model.base import BaseModel
from retort.model.device import Device, release_memory
from retort.model.loading import load_weights
from retort.tokenization.encoder import Encoded
from train.dpo import Dpo
from train.memory.autotune import MemoryAutotuner, training_engine
from train.methods import with_adapters
from train.objectives import CrossEntropy
from train.reference import ReferenceLogProbs, entries_of
from train.sampler import Steps
from train.trainer import StepTrainer


@dataclass(frozen=True)
class Task:
    model: str
    method: MethodConfig
    rows: Sequence[Encoded]
    held_out: Sequence[Encoded]
    batch_size: int
    warm_up: int  # updates that are not timed
    compiled: bool = False  # Retort's layers
    memory_gib: float | None = None


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    operations_per_second: float  # that the tokens it computed can't do without
    peak_gib: float
    planned_gib: float | None
    losses: list[float]
    held_out: tuple[float, float]  # before and after


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.losses: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:  # reading the loss has waited for the device
            self.times.append(time.perf_counter())
            self.losses.append(logs["loss"])


def measure(task: Task, trl: TrlSetting | None) -> Result:
    device = Device.choose()
    cap_memory(device, task.memory_gib)
    base, weights = _loaded(task.model, task.method.name == "qlora", device)
    set_seed(0)
    model, attention = with_adapters(weights, task.method), weights.config._attn_implementation
    reference = ReferenceEngine(model, device, autocast=True)

    def held_out_loss() -> float:
        weights.config._attn_implementation = attention
        return -fmean(found.mean() for _, found in reference.logprobs([row.sequences[0] for row in task.held_out]))

    try:
        before = held_out_loss()
        return Result(*_train(task, trl, base, model, device), (before, held_out_loss()))
    finally:  # so that the next run finds the base as it was loaded
        weights.gradient_checkpointing_disable()
        model.unload()
        weights.config._attn_implementation = attention
        for module in weights.modules():
            vars(module).pop("forward", None)


@lru_cache(maxsize=1)
def _loaded(name: str, nf4: bool, device: Device) -> tuple[BaseModel, Any]:
    _loaded.cache_clear()
    release_memory()
    base = BaseModel.resolve(ModelConfig(name=name))
    return base, load_weights(base, device, nf4=nf4)


def _train(
    task: Task, trl: TrlSetting | None, base: BaseModel, model: Any, device: Device
) -> tuple[float, float, float, float | None, list[float]]:
    """Returns a Result's first fields."""
    config = TrainConfig(
        learning_rate=LEARNING_RATE,
        batch_size=task.batch_size,
        epochs=1,
        schedule="constant",
        warmup=0,
        memory_gib=task.memory_gib,
    )
    steps, tokenizer, planned, pack_tokens = Steps(task.rows, config, seed=0), base.encoder.tokenizer, None, 0
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    _reset_peak(device)
    tokens = [sum(len(each) for row in step.examples for each in row.with_rejected) for step in steps]
    is_dpo, began = bool(task.rows[0].rejected), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if trl and is_dpo:
            trainer = trl_dpo_trainer(model, tokenizer, device, steps, trl, folder)
        elif trl:
            trainer, tokens = trl_trainer(model, tokenizer, device, steps, trl, folder)
        else:
            engine = training_engine(model, device, fast=True, compiled=task.compiled)
            footprint = Footprint.of(base.meta_model(), task.method, trained, device, compiled=task.compiled)
            lengths = Lengths.of(task.rows, task.batch_size)
            probes = [*steps[0].examples, max(task.rows, key=lambda row: row.length)]
            autotuner, began = MemoryAutotuner(engine, footprint, lengths, config, probes), time.perf_counter()
            objective = _dpo(task.rows, LocalGenerator(autotuner.engine, base.encoder)) if is_dpo else CrossEntropy()
            trainer = StepTrainer(autotuner, tokenizer, steps, config, Path(folder), objective)
            planned, pack_tokens = autotuner.plan.peak(footprint, lengths) / GIB, autotuner.plan.pack_tokens
        # A reference pass beforehand counts in full for the pairs that are timed, as it would in a run of one epoch.
        beforehand = (time.perf_counter() - began) / sum(tokens) if is_dpo and (not trl or trl.precompute) else 0
        trainer.add_callback(watch := Stopwatch())
        trainer.train()
    speed = 1 / ((watch.times[-1] - watch.times[task.warm_up]) / sum(tokens[task.warm_up :]) + beforehand)
    sequences = ([each for row in step.examples for each in row.with_rejected] for step in steps)
    packs = [pack for some in sequences for pack in packs_for_rank(some, pack_tokens)]
    operations = _operations(base, trained, packs) / sum(len(each) for row in task.rows for each in row.with_rejected)
    return speed, speed * operations, _peak_gib(device), planned, watch.losses


def _dpo(pairs: Sequence[Encoded], start: LocalGenerator) -> Dpo:
    """The adapters are still zero, so the model in training is its own reference."""
    return Dpo(DpoConfig(), ReferenceLogProbs.of_entries(entries_of(pairs, start)))


def _operations(base: BaseModel, trained: int, packs: Sequence[Pack]) -> float:
    """Forward and back through frozen weights, the adapters' gradients too, and attention with nothing recomputed."""
    config, meta_model = base.config.get_text_config(), base.meta_model()
    head = meta_model.get_output_embeddings()
    layers = sum(m.weight.numel() for m in meta_model.modules() if isinstance(m, torch.nn.Linear) and m is not head)
    attention = 12 * config.num_hidden_layers * config.hidden_size
    return float(
        sum(
            (4 * layers + 6 * trained) * len(pack.tree)
            + 4 * head.weight.numel() * len(pack.targets)
            + attention * int(pack.tree.positions.sum())
            for pack in packs
        )
    )


def matrix_rate() -> float:
    """Operations a second in large matrix products, at the best of several tries."""
    device = Device.choose()
    size, repeats = (8192, 50) if device.kind == "cuda" else (2048, 2)
    matrix = torch.randn(size, size, dtype=device.dtype, device=device.place)
    product, times = torch.empty_like(matrix), []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(repeats):
            torch.mm(matrix, matrix, out=product)
        product[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 * repeats / min(times)


def _reset_peak(device: Device) -> None:
    release_memory()
    if device.kind == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def _peak_gib(device: Device) -> float:
    """Of a GPU's tensors, or of the whole process on a CPU."""
    if device.kind == "cuda":
        return torch.cuda.max_memory_allocated() / GIB
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / GIB
