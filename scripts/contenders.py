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

import numpy as np
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import SFTTrainer

from retort.base_model import BaseModel
from retort.config import MethodConfig, ModelConfig, TrainConfig
from retort.device import Device, release_memory
from retort.encoding import Encoded
from retort.engine.check import checked
from retort.engine.engine import Runner
from retort.engine.packing import Pack
from retort.footprint import Footprint
from retort.loading import load_weights
from retort.memory import GIB, Lengths, cap_memory
from train.fitting import Fitting
from train.methods import with_adapters
from train.steps import Steps
from train.trainer import OneDeviceConfig, StepTrainer

LEARNING_RATE = 2e-4


@dataclass(frozen=True)
class TrlSetting:
    batch: int  # rows per forward pass
    flat: bool = False
    recompute: bool = False

    def __str__(self) -> str:
        return f"TRL, {self.batch} a pass" + ", flat" * self.flat + ", checkpointing" * self.recompute


@dataclass(frozen=True)
class Task:
    model: str
    method: MethodConfig
    rows: Sequence[Encoded]
    held_out: Sequence[Encoded]
    batch_size: int
    memory_gib: float | None = None
    warms_up: bool = False  # with an update that isn't timed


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


def measure(task: Task, trl: TrlSetting | None) -> Result | None:
    """None if it ran out of memory."""
    device = Device.choose()
    cap_memory(device, task.memory_gib)
    base, weights = _loaded(task.model, task.method.name == "qlora", device)
    set_seed(0)
    model = with_adapters(weights, task.method)
    try:
        return _measure(task, trl, base, Runner(model, device, fast=False, autocast=True))
    except torch.OutOfMemoryError:
        return None
    finally:  # so that the next run finds the base as it was loaded
        weights.gradient_checkpointing_disable()
        model.unload()
        for module in weights.modules():
            vars(module).pop("forward", None)


@lru_cache(maxsize=1)
def _loaded(name: str, nf4: bool, device: Device) -> tuple[BaseModel, Any]:
    _loaded.cache_clear()
    release_memory()
    base = BaseModel.resolve(ModelConfig(name=name))
    return base, load_weights(base, device, nf4=nf4)


def _measure(task: Task, trl: TrlSetting | None, base: BaseModel, stock: Runner) -> Result:
    def held_out_loss() -> float:
        return fmean(losses.mean() for _, losses in stock.token_losses([row.sequences[0] for row in task.held_out], 0))

    config = TrainConfig(
        learning_rate=LEARNING_RATE,
        batch_size=task.batch_size,
        epochs=1,
        schedule="constant",
        warmup=0,
        memory_gib=task.memory_gib,
    )
    steps, device, before, planned = Steps(task.rows, config, seed=0), stock.device, held_out_loss(), None
    trained = sum(parameter.numel() for parameter in stock.model.parameters() if parameter.requires_grad)
    _reset_peak(device)
    with tempfile.TemporaryDirectory() as folder:
        if trl:
            trainer = _trl_trainer(stock, base, steps, trl, folder)
            packs = [pack for step in steps for pack in stock.share(step.sequences, 0)]
        else:
            runner = checked(Runner(stock.model, device, fast=True, autocast=True), task.held_out)
            footprint, lengths = (
                Footprint.of(base.skeleton(), task.method, trained, device),
                Lengths.of(task.rows, task.batch_size),
            )
            fitting = Fitting.found(runner, footprint, lengths, config)
            trainer = StepTrainer(fitting, base.encoder.tokenizer, steps, config, Path(folder))
            packs = [pack for step in steps for pack in runner.share(step.sequences, trainer.pack_tokens)]
            planned = fitting.plan.peak(footprint, lengths) / GIB
        trainer.add_callback(watch := Stopwatch())
        trainer.train()
    peak, tokens = _peak_gib(device), sum(step.tokens for step in steps)
    first = int(task.warms_up)
    speed = sum(step.tokens for step in list(steps)[first:]) / (watch.times[-1] - watch.times[first])
    return Result(
        speed,
        speed * _operations(base, trained, packs) / tokens,
        peak,
        planned,
        watch.losses,
        (before, held_out_loss()),
    )


def _trl_trainer(stock: Runner, base: BaseModel, steps: Steps, setting: TrlSetting, folder: str) -> SFTTrainer:
    # Sorting within each update keeps TRL's padding to the least possible, and changes no gradient.
    sequences = [sequence for step in steps for sequence in sorted(step.sequences, key=len)]
    rows = [{"input_ids": t.ids.tolist(), "labels": np.where(t.weights > 0, t.ids, -100).tolist()} for t in sequences]
    arguments = OneDeviceConfig(
        output_dir=folder,
        max_steps=len(steps),
        per_device_train_batch_size=setting.batch,
        gradient_accumulation_steps=steps.batch_size // setting.batch,
        padding_free=setting.flat,
        pad_to_multiple_of=None if stock.device.kind == "cpu" else "auto",
        max_length=None,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        gradient_checkpointing=setting.recompute,
        use_cpu=stock.device.kind == "cpu",
        bf16=stock.device.precision == "bf16",
        fp16=stock.device.precision == "fp16",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    trainer = SFTTrainer(
        stock.model, arguments, train_dataset=Dataset.from_list(rows), processing_class=base.encoder.tokenizer
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _operations(base: BaseModel, trained: int, packs: Sequence[Pack]) -> float:
    """Forward and back through frozen weights, the adapters' gradients too, and attention with nothing recomputed."""
    config, skeleton = base.config.get_text_config(), base.skeleton()
    head = skeleton.get_output_embeddings()
    layers = sum(m.weight.numel() for m in skeleton.modules() if isinstance(m, torch.nn.Linear) and m is not head)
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
