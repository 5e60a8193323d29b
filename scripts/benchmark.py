"""Retort against TRL's trainers at their best settings: the same rows, updates and adapters, in turn.

    python scripts/benchmark.py DATA_FOLDER [--model ID_OR_FOLDER] [--workloads ragged dense] [--methods qlora]

DATA_FOLDER holds dolly/, bitext/, banking77/ and formats/. docs/speed.md has the method.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import platformdirs
from contenders import Result, Task, matrix_rate, measure
from experiment import show_table
from random_model import is_random
from trl_peer import TrlSetting
from workloads import EXAMPLES_PER_UPDATE, updates

from retort.cli.environment import configure_torch, quiet_libraries
from retort.config.schema import MethodConfig, ModelConfig
from retort.engine.fast import attention_kernel
from retort.engine.varlen_attention import VarlenAttention
from retort.errors import first_line
from retort.io.files import read_json, write_json
from retort.model.base import BaseModel
from retort.model.device import Device, release_memory
from retort.tokenization.encoder import Encoded

UPDATES, WARM_UP = {"cpu": 5, "cuda": 20}, {"cpu": 1, "cuda": 2}
CPU_TRIAL_TOKENS = 4_200  # for trying one of TRL's settings
HEADINGS = (
    "Workload",
    "Method",
    "TRL's setting",
    "TRL, tokens/s",
    "Retort",
    "Ratio",
    "Peak GiB",
    "Matrix rate",
    "Loss",
)


class Bench:
    def __init__(self, device: Device, keeps_models: bool, liger: bool) -> None:
        """Each side has its own process, since Liger patches transformers for good.

        A CPU run gets a fresh one, since its peak memory is the process's. A GPU keeps the model loaded.
        """
        self.device, context = device, multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["contenders"])
        self.ours, self.theirs = (
            ProcessPoolExecutor(1, context, quiet_libraries, max_tasks_per_child=None if keeps_models else 1)
            for _ in range(2)
        )
        self.keeps_models, self.liger = keeps_models, liger

    def run(self, task: Task, trl: TrlSetting | None) -> Result | None:
        """Returns None if the run fails, as by running out of memory."""
        pool, name = (self.theirs, str(trl)) if trl else (self.ours, "Retort" + ", compiled" * task.compiled)
        try:
            found = pool.submit(measure, task, trl).result()
        except Exception as error:
            print(f"  {name:<48}{type(error).__name__}: {first_line(error)[:200]}", flush=True)
            return None
        finally:
            if self.keeps_models:
                pool.submit(release_memory).result()
        planned = f", and {found.planned_gib:.2f} planned" if found.planned_gib else ""
        print(f"  {name:<48}{found.tokens_per_second:9,.1f} tokens/s {found.peak_gib:6.2f} GiB{planned}", flush=True)
        return found

    def best_setting(self, task: Task) -> TrlSetting:
        """Tries each group's batch sizes until they get slower, and a later group only if no earlier one runs."""
        rows, warm_up = sorted(task.rows[: task.batch_size], key=lambda row: row.length), int(self.keeps_models)
        while self.device.kind == "cpu" and len(rows) > 1 and _tokens(rows) > CPU_TRIAL_TOKENS:
            rows = rows[::2]
        trial = replace(task, rows=rows * (1 + 2 * warm_up), batch_size=len(rows), warm_up=warm_up)
        sizes, speeds = [2**power for power in range(len(rows).bit_length())], dict[TrlSetting, float]()
        for kinds in self._kinds_of_setting(is_dpo=bool(rows[0].rejected)):
            for kind in kinds:
                last = 0.0
                for batch in reversed(sizes) if self.device.kind == "cuda" else sizes:  # from the likelier end
                    found = self.run(trial, setting := replace(kind, batch=batch))
                    if found and found.tokens_per_second > last:
                        last = speeds[setting] = found.tokens_per_second
                    elif last:
                        break
            if speeds:
                return max(speeds, key=speeds.__getitem__)
        raise SystemExit("TRL ran at none of its settings. If Liger is the cause, pass --no-liger.")

    def _kinds_of_setting(self, is_dpo: bool) -> Iterator[list[TrlSetting]]:
        if is_dpo:  # DPOTrainer has no padding-free batches
            for recompute in (False, True):
                yield [TrlSetting(1, recompute=recompute, liger=self.liger, precompute=on) for on in (False, True)]
            return
        if attention_kernel(self.device) is VarlenAttention:
            yield [TrlSetting(1, flat=True, varlen=True, liger=self.liger)]
        yield [TrlSetting(1, liger=self.liger), TrlSetting(1, flat=True, liger=self.liger)]
        yield [TrlSetting(1, recompute=True, liger=self.liger)]


def _tokens(rows: Sequence[Encoded]) -> int:
    return sum(len(sequence) for row in rows for sequence in row.with_rejected)


def table_row(
    setting: TrlSetting, runs: list[list[Result | None]], rate: float, is_dpo: bool
) -> tuple[list[str], bool]:
    """Takes TRL's runs and Retort's. Returns their figures, and whether both trainers learned the same."""
    sides, name = [list(filter(None, side)) for side in runs], str(setting).removeprefix("TRL, ")
    if sides != runs:
        return [name, "failed"], False
    speeds = [median(result.tokens_per_second for result in side) for side in sides]
    peaks = [f"{max(result.peak_gib for result in side):.2f}" for side in sides]
    shares = [f"{median(result.operations_per_second for result in side) / rate:.0%}" for side in sides]
    losses = [f"{side[0].losses[-1]:.4f}" for side in sides]
    figures = [[*side[0].losses, side[0].held_out[1]] for side in sides]
    agree = setting.packing or np.allclose(figures[0], figures[1], rtol=0.02)  # packing changes an update's rows
    row = [name, *(f"{speed:,.0f}" for speed in speeds), f"{speeds[1] / speeds[0]:.2f}"]
    row += [", ".join(pair) for pair in (peaks, shares, losses)]
    return row, agree and (is_dpo or all(side[0].held_out[1] < side[0].held_out[0] for side in sides))


def parse_options(device: Device) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    on_gpu: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": device.kind == "cuda"}
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=EXAMPLES_PER_UPDATE, default=list(EXAMPLES_PER_UPDATE))
    parser.add_argument("--methods", nargs="+", choices=["lora", "qlora"], default=["lora", "qlora"])
    parser.add_argument("--updates", type=int, default=UPDATES[device.kind], help="that are timed, after a warm-up")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--memory-gib", type=float, help="cap the GPU's memory")
    parser.add_argument("--alone", action="store_true", help="time Retort without TRL")
    parser.add_argument("--trl-batch", type=int, help="give TRL so many padded rows a pass, with no search")
    parser.add_argument("--compile", **on_gpu, help="compile Retort's layers, as a long run on a GPU does")
    parser.add_argument("--liger", **on_gpu, help="give TRL the kernels of liger-kernel, which must be installed")
    parser.add_argument("--packing", **on_gpu, help="add a row for TRL's packing")
    parser.add_argument("--keep-models", **on_gpu, help="load each side's model once")
    found = platformdirs.user_cache_path("retort") / "trl-best-settings.json"
    parser.add_argument("--found", type=Path, default=found, help="where TRL's best settings are kept")
    return parser.parse_args()


def trl_settings(bench: Bench, task: Task, workload: str, options: argparse.Namespace) -> list[TrlSetting]:
    known = read_json(options.found) if options.found.exists() else {}
    key = f"{bench.device.describe()}, {task.memory_gib}, {Path(task.model).name}, {workload}, {task.method.name}"
    if not options.trl_batch and key not in known:
        write_json(options.found, known := known | {key: asdict(bench.best_setting(task))})
        print("  From here on, TRL runs at the best of those")
    best = TrlSetting(options.trl_batch) if options.trl_batch else TrlSetting(**known[key])
    return [best, replace(best, packing=True)] if options.packing and workload not in ("dense", "pairs") else [best]


def main() -> int:
    configure_torch()  # for the two sides' processes, which are yet to start
    quiet_libraries()
    options = parse_options(device := Device.choose())
    bench, warm_up = Bench(device, options.keep_models, options.liger), WARM_UP[device.kind]
    encoder, rate = BaseModel.resolve(ModelConfig(name=options.model)).encoder, bench.ours.submit(matrix_rate).result()
    weights = " with RANDOM weights" if is_random(options.model) else ""
    print(f"{options.model}{weights}, on {device.describe()}; matrix products at {rate / 1e9:,.0f} GFLOP/s")
    table, is_sound = [], True
    for method in options.methods:
        for workload in options.workloads:
            size, count = EXAMPLES_PER_UPDATE[workload][device.kind], warm_up + options.updates
            rows, held_out = updates(workload, options.data, encoder, size, count)
            adapters = MethodConfig(name=method)
            task = Task(options.model, adapters, rows, held_out, size, warm_up, options.compile, options.memory_gib)
            print(
                f"{workload}, {method}: {count} × {size} examples, {_tokens(rows):,} tokens",
                flush=True,
            )
            settings = [] if options.alone else trl_settings(bench, task, workload, options)
            turns = [[bench.run(task, side) for side in (None, *settings)] for _ in range(options.repeats)]
            ours, *theirs = map(list, zip(*turns, strict=True))
            is_sound &= all(ours)
            for setting, runs in zip(settings, theirs, strict=True):
                row, agree = table_row(setting, [runs, ours], rate, is_dpo=workload == "pairs")
                table.append([workload, method, *row])
                is_sound &= agree
    for pool in (bench.ours, bench.theirs):
        pool.shutdown()
    if table:
        show_table(HEADINGS, table)
        print("Where two figures stand together, they are TRL's and then Retort's.")
        print(f"Their losses agree and, DPO apart, both lowered the held-out loss: {'yes' if is_sound else 'NO'}.")
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
