"""Retort against TRL's SFTTrainer at its best settings: the same rows, updates and adapters, in turn.

    python scripts/benchmark.py DATA_FOLDER [--model ID_OR_FOLDER] [--workloads ragged dense] [--methods qlora]

DATA_FOLDER holds dolly/dolly.jsonl, banking77/train.csv and banking77/system.txt. docs/speed.md has the method.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

import numpy as np
import platformdirs
from contenders import Result, Task, TrlSetting, matrix_rate, measure
from experiment import show_table
from random_model import is_random
from workloads import EXAMPLES_PER_UPDATE, updates

from retort.base_model import BaseModel
from retort.cli import quiet_libraries
from retort.config import MethodConfig, ModelConfig
from retort.device import Device
from retort.files import read_json, write_json

TOKENS = {"cpu": 6_000, "cuda": 48_000}  # a run
TRIAL_TOKENS = {"cpu": 4_200, "cuda": 12_000}  # for trying one of TRL's settings
HEADINGS = ("Workload", "Method", "TRL's best", "TRL, tokens/s", "Retort", "Ratio", "Peak GiB", "Matrix rate", "Loss")


class Bench:
    def __init__(self, one_process: bool) -> None:
        """A CPU run gets a fresh process, since its peak memory is the process's. A GPU keeps the model loaded."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["contenders"])
        self.pool = ProcessPoolExecutor(1, context, quiet_libraries, max_tasks_per_child=None if one_process else 1)

    def run(self, task: Task, trl: TrlSetting | None) -> Result | None:
        found = self.pool.submit(measure, task, trl).result()
        figures = f"{found.tokens_per_second:9,.1f} tokens/s {found.peak_gib:6.2f} GiB" if found else "out of memory"
        planned = f", of which {found.planned_gib:.2f} planned" if found and found.planned_gib else ""
        print(f"  {trl or 'Retort'!s:<36}{figures}{planned}", flush=True)
        return found

    def best_setting(self, task: Task, tokens: int, warms_up: bool) -> TrlSetting:
        """Passes grow until they get slower. TRL's packing is left out, since it changes an update's rows."""
        rows = sorted(task.rows[: task.batch_size], key=lambda row: row.length)
        while len(rows) > 1 and sum(row.length for row in rows) > tokens:
            rows = rows[::2]
        trial = replace(task, rows=rows * (2 if warms_up else 1), batch_size=len(rows), warms_up=warms_up)
        speeds: dict[TrlSetting, float] = {}
        for flat, recompute in ((False, False), (True, False), (False, True)):
            last = 0.0
            for batch in (2**power for power in range(flat, len(rows).bit_length())):
                if recompute and any(not setting.recompute for setting in speeds):  # it can only be slower
                    break
                found = self.run(trial, setting := TrlSetting(batch, flat, recompute))
                if not found or found.tokens_per_second < last:
                    break
                last = speeds[setting] = found.tokens_per_second
        return max(speeds, key=speeds.__getitem__, default=TrlSetting(1, recompute=True))


def compare(bench: Bench, task: Task, setting: TrlSetting, repeats: int, rate: float) -> tuple[list[str], bool]:
    """A row of the table, and whether both trainers learned the same."""
    turns = [(bench.run(task, setting), bench.run(task, None)) for _ in range(repeats)]
    theirs, ours = sides = [[result for result in side if result] for side in zip(*turns, strict=True)]
    if not len(theirs) == len(ours) == repeats:
        return [str(setting), "out of memory"], False
    speeds = [median(result.tokens_per_second for result in side) for side in sides]
    peaks = [f"{max(result.peak_gib for result in side):.2f}" for side in sides]
    shares = [f"{median(result.operations_per_second for result in side) / rate:.0%}" for side in sides]
    losses = [f"{side[0].losses[-1]:.4f}" for side in sides]
    figures = [[*side[0].losses, side[0].held_out[1]] for side in sides]
    is_sound = np.allclose(figures[0], figures[1], rtol=0.02) and all(
        side[0].held_out[1] < side[0].held_out[0] for side in sides
    )
    row = [str(setting).removeprefix("TRL, "), *(f"{speed:,.0f}" for speed in speeds), f"{speeds[1] / speeds[0]:.2f}"]
    return [*row, *(", ".join(pair) for pair in (peaks, shares, losses))], is_sound


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=EXAMPLES_PER_UPDATE, default=list(EXAMPLES_PER_UPDATE))
    parser.add_argument("--methods", nargs="+", choices=["lora", "qlora"], default=["lora", "qlora"])
    parser.add_argument("--tokens", type=int, help="in a run, rounded to whole updates")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-gib", type=float, help="cap the GPU's memory")
    parser.add_argument("--alone", action="store_true", help="time Retort without TRL")
    parser.add_argument("--one-process", action="store_true", help="as on a GPU")
    found = platformdirs.user_cache_path("retort") / "trl-settings.json"
    parser.add_argument("--found", type=Path, default=found, help="where TRL's best settings are kept")
    return parser.parse_args()


def main() -> int:
    quiet_libraries()
    options, device = parse_options(), Device.choose()
    bench = Bench(options.one_process or device.kind == "cuda")
    encoder, rate = BaseModel.resolve(ModelConfig(name=options.model)).encoder, bench.pool.submit(matrix_rate).result()
    weights = " with RANDOM weights" if is_random(options.model) else ""
    print(f"{options.model}{weights}, on {device.describe()}; matrix products at {rate / 1e9:,.0f} GFLOP/s")
    known, table, is_sound = read_json(options.found) if options.found.exists() else {}, [], True
    for method in options.methods:
        for workload in options.workloads:
            size = EXAMPLES_PER_UPDATE[workload][device.kind]
            rows, held_out = updates(workload, options.data, encoder, size, options.tokens or TOKENS[device.kind])
            task = Task(options.model, MethodConfig(name=method), rows, held_out, size, options.memory_gib)
            print(
                f"{workload}, {method}: {len(rows) // size} × {size} examples, {sum(r.length for r in rows):,} tokens"
            )
            if options.alone:
                is_sound &= all(bench.run(task, None) for _ in range(options.repeats))
                continue
            key = f"{device.describe()}, {options.memory_gib}, {Path(options.model).name}, {workload}, {method}"
            if key not in known:
                known[key] = asdict(bench.best_setting(task, TRIAL_TOKENS[device.kind], device.kind == "cuda"))
                write_json(options.found, known)
                print("  From here on, TRL runs at the best of those")
            row, agree = compare(bench, task, TrlSetting(**known[key]), options.repeats, rate)
            table.append([workload, method, *row])
            is_sound &= agree
    bench.pool.shutdown()
    if table:
        show_table(HEADINGS, table)
        print(f"Pairs are TRL's, then Retort's. Both learned, and their losses agree: {'yes' if is_sound else 'NO'}.")
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
