"""Engines on tiny models, and comparing them with transformers' own loss."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from retort.config.schema import MethodConfig
from retort.engine.engine import ReferenceEngine
from retort.engine.fast import FastEngine, Speedup
from retort.engine.head import cross_entropy
from retort.model.device import Device
from retort.tokenization.encoder import Encoded
from tests.support import tiny
from train.methods import with_adapters

CPU = Device("cpu", "fp32")
SEQUENCES = tiny.sequences()
EXAMPLES = [Encoded(str(index), (sequence,)) for index, sequence in enumerate(SEQUENCES)]
USUAL = (Speedup.ATTENTION_KERNEL, Speedup.FUSED_LAYERS, Speedup.KV_CACHE)
COMPILED = (*USUAL, Speedup.COMPILED_LAYERS)


def engine(model, device=CPU, speedups=USUAL, *, fast=True, pack_tokens=10_000):
    options = {"autocast": True, "pack_tokens": pack_tokens}
    return FastEngine(model, device, speedups, **options) if fast else ReferenceEngine(model, device, **options)


def adapted(kind, **options):
    return with_trained_adapters(with_adapters(tiny.model(kind), MethodConfig(rank=4, **options)))


def with_trained_adapters(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, half of the gradients would be too
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def mean_loss(engine, sequences=SEQUENCES, loss=cross_entropy):
    """It also leaves that loss's gradients."""
    weight, parts = sum(sequence.weights.sum() for sequence in sequences), []
    engine.forward_backward(sequences, loss, lambda total: parts.append(total / weight) or parts[-1].backward())
    return sum(parts).item()


def assert_matches_stock(engine, sizes=(1, 64, 10_000), tolerance=1e-4):
    model = engine.model.train()
    expected = tiny.stock_loss(model, SEQUENCES)
    expected.backward()
    wanted = tiny.take_gradients(model)
    largest = max(gradient.norm() for gradient in wanted.values())
    for engine.pack_tokens in sizes:
        assert mean_loss(engine) == pytest.approx(expected.item(), rel=tolerance / 10)
        for name, gradient in tiny.take_gradients(model).items():
            # A key bias has no gradient but rounding.
            assert (gradient - wanted[name]).norm() <= tolerance * max(wanted[name].norm(), largest / 1000), name


@contextmanager
def flash_attention_as_a_loop():
    """Gives the variable-length kernel a CPU version, written from FlashAttention's docs. Yields its calls."""
    calls = []

    def attend(query, key, value, query_ends, key_ends, is_causal, scale, window_size_left, window_size_right):
        outputs, sums, groups = [], [], query.shape[1] // key.shape[1]
        for (a, b), (c, d) in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
            keys, values = (x[c:d].repeat_interleave(groups, 1) for x in (key, value))
            ahead = torch.arange(d - c) - torch.arange(d - c - (b - a), d - c)[:, None]  # aligned at the bottom right
            right = 0 if is_causal else window_size_right
            hidden = ((ahead > right) & (right >= 0)) | ((ahead < -window_size_left) & (window_size_left >= 0))
            scores = (torch.einsum("qhw,khw->hqk", query[a:b], keys) * scale).masked_fill(hidden, -torch.inf)
            outputs.append(torch.einsum("hqk,khw->qhw", scores.softmax(-1), values))
            sums.append(scores.logsumexp(-1).float())
        return torch.cat(outputs), torch.cat(sums, 1)

    def forward(query, key, value, query_ends, key_ends, most_queries, most_keys, _, is_causal, __, **settings):
        assert query_ends.dtype == key_ends.dtype == torch.int32
        assert (query_ends.diff().max(), key_ends.diff().max()) == (most_queries, most_keys)
        assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
        calls.append("forward")
        return *attend(query, key, value, query_ends, key_ends, is_causal, **settings), *torch.zeros(3)

    def backward(gradient, query, key, value, output, logsumexp, query_ends, key_ends, *rest, **settings):
        calls.append("backward")
        found, pull_back, sums = torch.func.vjp(
            lambda *inputs: attend(*inputs, query_ends, key_ends, rest[3], **settings), query, key, value, has_aux=True
        )
        torch.testing.assert_close((output, logsumexp), (found, sums))  # the real kernel relies on both
        return pull_back(gradient)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
