"""Retort's generation against transformers' padded `generate`, its continuous batching, and llama.cpp.

    python scripts/benchmark_generation.py banking77/test.csv --system banking77/system.txt --new-tokens 12
    python scripts/benchmark_generation.py dolly/dolly.jsonl --new-tokens 128

All get the same prompts' token ids, and decode greedily. llama.cpp takes part if $LLAMA_CPP names a built checkout.
"""

import argparse
import copy
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel
from transformers import ContinuousBatchingConfig, PreTrainedModel

from data_prep.readers.as_is import read_as_is
from retort.cli.environment import configure_torch, quiet_libraries
from retort.config.compose import compose
from retort.config.schema import DataConfig, ExportConfig, ModelConfig
from retort.engine.engine import SDPA_BACKENDS
from retort.errors import first_line
from retort.inference import llama_cpp
from retort.inference.local import LocalGenerator
from retort.inference.models import LocalModel
from retort.model.base import BaseModel
from retort.model.device import Device, release_memory
from retort.tokenization.encoder import Encoder
from train.export.gguf import write_gguf

Answers = list[list[int]]
Writer = Callable[[Sequence[list[int]], int], Answers]  # from prompts and a token limit
GGUF_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


def retort(generator: LocalGenerator, prompts: Sequence[list[int]], limit: int) -> Answers:
    return [ids for _, ids in sorted(generator.continue_prompts([np.array(ids, np.int32) for ids in prompts], limit))]


@sdpa_kernel(SDPA_BACKENDS)  # as Retort does, since cuDNN would build a graph for every step
def padded(model: PreTrainedModel, batch_size: int, prompts: Sequence[list[int]], limit: int) -> Answers:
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


def continuous(model: PreTrainedModel, batch_tokens: int, prompts: Sequence[list[int]], limit: int) -> Answers:
    settings = copy.deepcopy(model.generation_config)
    settings.max_new_tokens = limit
    # On a CPU it would else fill most of the machine's memory with its cache, and take long to.
    pages = sum((len(prompt) + limit) // 32 + 2 for prompt in prompts)
    sizes = {"block_size": 32, "num_blocks": 2 * pages} if model.device.type == "cpu" else {}
    batching = ContinuousBatchingConfig(max_batch_tokens=batch_tokens, **sizes)
    found = model.generate_batch(list(prompts), settings, batching, progress_bar=False)
    by_prompt = {tuple(output.prompt_ids): output.generated_tokens for output in found.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


@contextmanager
def as_gguf(model: PreTrainedModel, encoder: Encoder, device: Device) -> Iterator[Path]:
    """Converts the model at the precision that the others run in."""
    with tempfile.TemporaryDirectory() as folder:
        weights, gguf = Path(folder, "weights"), Path(folder, "model.gguf")
        model.save_pretrained(weights)
        encoder.tokenizer.save_pretrained(weights)
        write_gguf(weights, encoder, ExportConfig(quantization=GGUF_TYPES[device.precision]), "benchmark", gguf)
        yield gguf


def served(server: llama_cpp.LlamaServer, slots: int, prompts: Sequence[list[int]], limit: int) -> Answers:
    def answer(prompt: list[int]) -> list[int]:
        request = {"prompt": prompt, "n_predict": limit, "temperature": 0, "top_k": 1, "return_tokens": True}
        return list(server.call("completion", request)["tokens"])

    with ThreadPoolExecutor(slots) as pool:
        return list(pool.map(answer, prompts))


class Race:
    """The first to run is Retort, and the others are compared with it."""

    def __init__(self, prompts: Sequence[list[int]], limit: int) -> None:
        self.prompts, self.limit = prompts, limit
        self.ours: tuple[float, Answers] | None = None

    def run(self, name: str, write: Writer) -> None:
        try:
            write([prompt[-8:] for prompt in self.prompts[:2]], 2)  # warms up, and leaves no prefix in a cache
            started = time.perf_counter()
            answers = write(self.prompts, self.limit)
            speed = sum(map(len, answers)) / (time.perf_counter() - started)
        except Exception as error:
            if not self.ours:
                raise
            print(f"{name:<44} failed ({type(error).__name__}: {first_line(error)[:200]})", flush=True)
            return
        finally:
            release_memory()
        self.ours = self.ours or (speed, answers)
        same = sum(first == second for first, second in zip(answers, self.ours[1], strict=True))
        comparison = f"Retort is {self.ours[0] / speed:.2f}× that; {same} of {len(answers)} answers are Retort's"
        print(f"{name:<44} {speed:8.1f} new tokens/s. {comparison if answers is not self.ours[1] else ''}", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--system")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--compile", action="store_true", help="compile Retort's layers")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[8, 16, 32], help="for generate")
    parser.add_argument("--batch-tokens", type=int, nargs="*", default=[256, 1024], help="for continuous batching")
    parser.add_argument("--slots", type=int, nargs="*", default=[4, 16], help="for llama.cpp")
    parser.add_argument("--sort", action="store_true", help="sort the prompts by length, which spares generate padding")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    configure_torch()
    quiet_libraries()
    base, device, limit = BaseModel.resolve(ModelConfig(name=options.model)), Device.choose(), options.new_tokens
    rows = read_as_is("data", [options.data], DataConfig(system_file=options.system)).examples
    rows = random.Random(0).sample(rows, options.prompts)
    prompts = [base.encoder.prompt_ids(row) for row in rows]
    race = Race(sorted(prompts, key=len) if options.sort else prompts, limit)
    print(f"{device.describe()}; {len(prompts)} prompts of {sum(map(len, prompts)):,} tokens")
    local, config = LocalModel("model", base, device), compose([f"train.compile={options.compile}"], training_job=False)
    with local.load_here(local.probes(rows), limit, config) as generator:
        model = generator.engine.causal_lm
        race.run("Retort", partial(retort, generator))
        for size in options.batch_sizes:
            race.run(f"generate, batches of {size}", partial(padded, model, size))
        if os.environ.get("LLAMA_CPP") and options.slots:
            with as_gguf(model, base.encoder, device) as gguf:
                for slots in options.slots:
                    with llama_cpp.serving(gguf, None, max(map(len, prompts)) + limit, None, slots) as server:
                        race.run(f"llama.cpp, {slots} slots", partial(served, server, slots))
        for tokens in options.batch_tokens:  # last, since it changes the model's attention
            race.run(f"continuous batching, {tokens} tokens a pass", partial(continuous, model, tokens))


if __name__ == "__main__":
    main()
