"""Retort against TRL's SFTTrainer: the same rows, updates and adapters, each in a process of its own, in turn.

    python scripts/benchmark.py dolly DATA/dolly/dolly.jsonl
    python scripts/benchmark.py banking77 DATA/banking77/train.csv --system-file DATA/banking77/system.txt

docs/speed.md has the method and the figures.
"""

import argparse
import csv
import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from retort.base_model import BaseModel
from retort.cli import quiet_libraries
from retort.config import MethodConfig, ModelConfig, TrainConfig
from retort.device import Device
from retort.encoding import Encoded
from retort.example import Example
from retort.fast_path import checked
from retort.forward import Runner
from retort.memory import plan_memory
from train.methods import load_for_training
from train.steps import Steps
from train.trainer import StepTrainer

HELD_OUT_ROWS = 4
LEARNING_RATE = 5e-4
# Rows per forward pass, and whether they are laid flat. TRL's packing is left out, since it changes an update's rows.
TRL_SETTINGS = {
    "batch1": (1, False),
    "batch2": (2, False),
    "batch4": (4, False),
    "batch16": (16, False),
    "flat2": (2, True),
    "flat4": (4, True),
    "flat16": (16, True),
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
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


def read_rows(options: argparse.Namespace, base: BaseModel, count: int) -> list[Encoded]:
    with options.data.open(encoding="utf-8", newline="") as file:
        if options.workload == "dolly":
            pairs = [(f"{r['instruction']}\n\n{r['context']}".strip(), r["response"]) for r in map(json.loads, file)]
        else:
            pairs = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    system = [options.system_file.read_text(encoding="utf-8").strip()] if options.system_file else []
    roles = ["system"] * len(system) + ["user", "assistant"]
    rows = []
    for pair in random.Random(0).sample(pairs, len(pairs)):
        messages = [{"role": role, "content": text} for role, text in zip(roles, [*system, *pair], strict=True)]
        if (row := base.encoder.encode(Example("", messages))).length <= options.max_length:
            rows.append(row)
        if len(rows) == count:
            break
    return rows


def trl_trainer(model: Any, base: BaseModel, steps: Steps, setting: str, device: Device, folder: str) -> SFTTrainer:
    batch, flat = TRL_SETTINGS[setting]
    # Sorting within each update keeps TRL's padding to the least possible, and changes no gradient.
    threads = [thread for index in range(len(steps)) for thread in sorted(steps[index].threads, key=len)]
    rows = [{"input_ids": t.ids.tolist(), "labels": np.where(t.weights > 0, t.ids, -100).tolist()} for t in threads]
    arguments = SFTConfig(
        output_dir=folder,
        max_steps=len(steps),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=steps.batch_size // batch,
        padding_free=flat,
        pad_to_multiple_of=None,
        max_length=None,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        use_cpu=device.kind == "cpu",
        bf16=device.precision == "bf16",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    trainer = SFTTrainer(
        model, arguments, train_dataset=Dataset.from_list(rows), processing_class=base.encoder.tokenizer
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def measure(options: argparse.Namespace, contender: str) -> Result:
    quiet_libraries()
    base, device = BaseModel.resolve(ModelConfig(name=options.model)), Device.choose()
    rows = read_rows(options, base, HELD_OUT_ROWS + options.steps * options.batch_size)
    held_out, rows = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
    config = TrainConfig(
        learning_rate=LEARNING_RATE, batch_size=options.batch_size, epochs=1, schedule="constant", warmup=0
    )
    steps = Steps(rows, config, seed=0)
    model = load_for_training(base, MethodConfig(name=options.method), device, seed=0)
    stock = Runner(model, device, fast=False, autocast=True)

    def held_out_loss() -> float:
        threads = [thread for example in held_out for thread in example.threads]
        return fmean(losses.mean() for _, losses in stock.token_losses(threads, options.max_length))

    before = held_out_loss()
    with tempfile.TemporaryDirectory() as folder:
        if contender == "retort":
            runner = checked(Runner(model, device, fast=True, autocast=True), held_out)
            plan = plan_memory(runner.causal_lm, device, rows, "auto")
            trainer = StepTrainer(runner, base.encoder.tokenizer, steps, config, plan.pack_tokens, Path(folder))
        else:
            trainer = trl_trainer(model, base, steps, contender, device, folder)
        trainer.add_callback(watch := Stopwatch())
        trainer.train()
    first = min(1, len(steps) - 1)  # the first update warms up, unless it is the only one
    tokens = sum(steps[index].tokens for index in range(first, len(steps)))
    return Result(tokens / (watch.times[-1] - watch.times[first]), watch.losses, (before, held_out_loss()))


def in_fresh_process(options: argparse.Namespace, contender: str) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(measure, options, contender).result()
    name = contender if contender == "retort" else f"TRL {contender}"
    print(
        f"{name:<12}{result.tokens_per_second:>9,.1f} tokens/s   losses {' '.join(f'{x:.4f}' for x in result.losses)}"
        f"   held out {result.held_out[0]:.4f} -> {result.held_out[1]:.4f}",
        flush=True,
    )
    return result


def best_trl_setting(options: argparse.Namespace) -> str:
    settings = [setting for setting in options.trl if options.batch_size % TRL_SETTINGS[setting][0] == 0]
    if len(settings) == 1:
        return str(settings[0])
    print("Looking for TRL's best setting, on one update each")
    trial = argparse.Namespace(**{**vars(options), "steps": 1})
    return str(max(settings, key=lambda setting: in_fresh_process(trial, setting).tokens_per_second))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["dolly", "banking77"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--system-file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--method", choices=["lora", "qlora", "full"], default="lora")
    parser.add_argument("--batch-size", type=int, default=16, help="examples per update")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, default=list(TRL_SETTINGS), help="settings to try")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    print(f"{options.workload}, {options.model}, {options.method}, on {Device.choose().describe()}")
    setting = best_trl_setting(options)
    print(f"{options.steps} updates of {options.batch_size} examples")
    turns = [(in_fresh_process(options, setting), in_fresh_process(options, "retort")) for _ in range(options.repeats)]
    trl, retort = (median(result.tokens_per_second for result in results) for results in zip(*turns, strict=True))
    print(f"Retort {retort:,.0f} tokens/s, TRL {trl:,.0f} tokens/s: {retort / trl:.2f} times")
    learned = all(result.held_out[1] < result.held_out[0] for turn in turns for result in turn)
    agree = all(np.allclose(theirs.losses, ours.losses, rtol=0.02) for theirs, ours in turns)
    print(f"Both learned: {'yes' if learned else 'NO'}. Their losses agree: {'yes' if agree else 'NO'}.")
    return 0 if learned and agree else 1


if __name__ == "__main__":
    sys.exit(main())
