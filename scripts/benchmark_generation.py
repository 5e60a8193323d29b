"""Retort's generator against transformers' generate with padded batches, on the same prompts.

python scripts/benchmark_generation.py banking77/test.csv --system banking77/system.txt --new-tokens 12
python scripts/benchmark_generation.py dolly/dolly.jsonl --new-tokens 128
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from data_prep.as_is import read_as_is
from retort.base_model import BaseModel
from retort.cli import quiet_libraries
from retort.compose import compose
from retort.config import DataConfig, ModelConfig
from retort.device import Device
from retort.models import LocalModel

Answers = list[list[int]]


def padded(model: PreTrainedModel, prompts: Sequence[list[int]], batch_size: int, limit: int) -> Answers:
    settings, answers = model.generation_config, []
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        width = max(map(len, batch))
        ids = torch.tensor([[settings.pad_token_id] * (width - len(row)) + row for row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
        for row in model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=limit)[:, width:].tolist():
            end = next((at for at, token in enumerate(row) if token in settings.eos_token_id), len(row))
            answers.append(row[: end + 1])
    return answers


def timed(name: str, write: Callable[[], Answers]) -> tuple[float, Answers]:
    started = time.perf_counter()
    answers = write()
    speed = sum(map(len, answers)) / (time.perf_counter() - started)
    print(f"{name:<36} {speed:8.1f} new tokens/s", flush=True)
    return speed, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--system")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 8, 16, 32, 64])
    parser.add_argument(
        "--sort", action="store_true", help="sort generate's prompts by length, which spares it padding"
    )
    options = parser.parse_args()
    quiet_libraries()

    base, device, limit = BaseModel.resolve(ModelConfig(name=options.model)), Device.choose(), options.new_tokens
    rows = read_as_is("data", [options.data], DataConfig(system_file=options.system)).examples
    rows = random.Random(0).sample(rows, options.prompts)
    prompts = [base.encoder.prompt_ids(row) for row in rows]
    prompts = sorted(prompts, key=len) if options.sort else prompts
    print(f"{device.describe()}; {len(prompts)} prompts of {sum(map(len, prompts)):,} tokens")
    local = LocalModel("model", base, device)
    with local.load_here(local.probes(rows), limit, compose([], training_job=False)) as generator:
        arrays, model = [np.array(prompt, dtype=np.int32) for prompt in prompts], generator.runner.causal_lm
        padded(model, prompts[:2], 2, 2)  # warms up
        ours, answers = timed("Retort", lambda: [ids for _, ids in sorted(generator.continue_prompts(arrays, limit))])
        runs = [
            timed(f"generate, batches of {size}", lambda size=size: padded(model, prompts, size, limit))  # type: ignore[misc]
            for size in options.batch_sizes
        ]
    best, expected = max(runs)
    same = sum(first == second for first, second in zip(answers, expected, strict=True))
    print(f"{ours / best:.2f}× generate's best; {same} of {len(prompts)} answers are the same")


if __name__ == "__main__":
    main()
