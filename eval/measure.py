"""Running one model over the test rows, once, however many gates ask."""

import time
from collections.abc import Collection

from peft import PeftModel
from transformers import PreTrainedModel

from data_prep.prepared import Part
from eval.metrics import Need, Outcome
from retort.config import Config
from retort.console import progress
from retort.device import Device
from retort.encoding import Encoder
from retort.fast_path import checked_runner
from retort.generation import Generator, LocalGenerator
from retort.memory import plan_memory

SPARE_TOKENS = 16


def measure(
    label: str,
    model: PreTrainedModel | PeftModel,
    rows: Part,
    needs: Collection[Need],
    encoder: Encoder,
    device: Device,
    config: Config,
) -> list[Outcome]:
    model.requires_grad_(False)
    encoded = list(rows.encoded)
    limit = config.eval.max_new_tokens or max(row.supervised_tokens for row in encoded) + SPARE_TOKENS
    runner = checked_runner(model, device, encoded, fast=config.train.fast_path, new_tokens=limit)
    longest = max(rows.lengths)
    pack_tokens = plan_memory(runner.causal_lm, device, longest, config.train.pack_tokens).pack_tokens
    outcomes = [Outcome(encoder.reference(example)) for example in rows.examples]
    if "loss" in needs:
        with progress(label, len(rows)) as advance:
            for index, loss in runner.example_losses(encoded, pack_tokens):
                outcomes[index].loss = loss
                advance(1, "scoring")
    if "answer" in needs:
        _answer(label, LocalGenerator(runner, encoder, pack_tokens), rows, limit, outcomes)
    return outcomes


def _answer(label: str, generator: Generator, rows: Part, limit: int, outcomes: list[Outcome]) -> None:
    by_id = {example.id: outcome for example, outcome in zip(rows.examples, outcomes, strict=True)}
    started, tokens = time.monotonic(), 0
    with progress(label, len(rows)) as advance:
        for prediction in generator.generate(list(rows.examples), limit):
            by_id[prediction.id].prediction = prediction
            tokens += prediction.tokens
            advance(1, f"answering  {tokens / (time.monotonic() - started):,.0f} tokens/s")
