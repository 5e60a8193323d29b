"""The host's time for an update: Retort against stock PEFT, on a model so narrow that arithmetic takes next to none.

A GPU waits for this time whenever its own work on a Pack is shorter.

    python scripts/benchmark_host.py
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from retort.cli.environment import quiet_libraries
from retort.config.schema import MethodConfig
from retort.engine.head import cross_entropy
from retort.model.device import Device
from retort.tokenization.encoder import TokenSequence
from train.memory.autotune import training_engine
from train.methods import with_adapters

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
EXAMPLES, TOKENS = 4, 16  # all of one length, so that stock PEFT has no padding
WARM_UP, UPDATES = 3, 30


def main() -> None:
    quiet_libraries()
    torch.set_num_threads(1)
    device = Device.choose()
    config = Qwen3Config(num_hidden_layers=36, vocab_size=256, **SHAPE)
    base = AutoModelForCausalLM.from_config(config, dtype=device.dtype).to(device.place)
    model = with_adapters(base, MethodConfig()).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)

    def stock(rows: Any) -> None:
        ids = torch.from_numpy(rows).to(device.place, torch.long)
        with device.autocast():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()

    def retort(engine: Any, rows: Any) -> None:
        weights = (np.arange(TOKENS) > 0).astype(np.float32)
        engine.forward_backward([TokenSequence(row, weights) for row in rows], cross_entropy)

    contenders: dict[str, Callable[[Any], None]] = {"Stock PEFT": stock}
    for name, compiled in (("Retort", False), ("Retort, compiled", True)):
        contenders[name] = partial(retort, training_engine(model, device, fast=True, compiled=compiled))
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for rows in np.random.default_rng(0).integers(0, 256, (WARM_UP + UPDATES, EXAMPLES, TOKENS), np.int32):
        for name, forward_backward in contenders.items():
            began = time.perf_counter()
            forward_backward(rows)
            norm = torch.nn.utils.clip_grad_norm_(trained, 1)
            optimizer.step()
            optimizer.zero_grad()
            norm.item()
            seconds[name].append(time.perf_counter() - began)
    medians = {name: median(times[WARM_UP:]) for name, times in seconds.items()}
    for name, taken in medians.items():
        print(f"{name:<20}{1000 * taken:7.1f} ms an update, {taken / medians['Stock PEFT']:.2f} of stock PEFT's")


if __name__ == "__main__":
    main()
