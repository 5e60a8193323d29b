import os
import re
import signal
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from retort.config.schema import MethodConfig, ModelConfig
from retort.engine import head
from retort.engine.fast import FastEngine, Speedup
from retort.engine.footprint import Footprint
from retort.engine.memory import GIB, Lengths, MemoryPlan, plan_memory
from retort.model.base import BaseModel
from retort.model.device import Device
from retort.tokenization.encoder import TokenSequence
from tests.support import tiny
from tests.support.runs import at_step, metrics, weights
from train.__main__ import main
from train.memory.autotune import training_engine
from train.methods import count_parameters, load_for_training

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def weightless(name, **shape):
    """LlamaConfig's defaults are the 7B model's."""
    tiny.tokenizer().save_pretrained(name)
    transformers.LlamaConfig(max_position_embeddings=4096, **shape).save_pretrained(name)
    return name


def most_allocated(device, work):
    if device.kind == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    "device", [Device("cpu", "fp32"), pytest.param(Device("cuda", "bf16"), marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize(
    ("kind", "options", "recomputed", "shared"),
    [
        ("llama", {}, 0, 0),
        ("llama", {}, 0, 300),
        ("llama", {"name": "qlora"}, 6, 0),
        ("llama", {"dropout": 0.1}, 3, 0),
        ("llama", {"name": "full"}, 0, 0),
        ("qwen3", {}, 0, 0),
        # A graph that kept unpacked weights for the backward pass would be far off.
        pytest.param("llama", {"name": "qlora", "compiled": True}, 0, 0, marks=pytest.mark.compiler),
    ],
)
def test_the_predicted_peak_is_within_a_tenth_of_the_allocators(kind, options, recomputed, shared, device, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, device.kind, 2**17)
    shape = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 6, "head_dim": 32}
    base = BaseModel.resolve(ModelConfig(name=str(tiny.save(Path("model"), kind, **shape))))
    compiled = (options := dict(options)).pop("compiled", False)
    method = MethodConfig(rank=4, **options)
    rng = np.random.default_rng(0)
    rows = [
        np.r_[np.ones(shared), at + 2, rng.integers(0, 500, 30 if shared else 255)] for at in range(24 if shared else 4)
    ]
    sequences = [TokenSequence(row.astype(np.int32), (np.arange(len(row)) > shared).astype(np.float32)) for row in rows]
    model = load_for_training(base, method, device, seed=0).train()
    engine = training_engine(model, device, fast=True, compiled=compiled, pack_tokens=10_000)
    engine.recomputed_layers = recomputed
    engine.drop(Speedup.UNPACKED_WEIGHTS)
    (pack,) = engine.packs(sequences)

    def two_updates():
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
        for _ in range(2):
            engine.forward_backward(sequences, head.cross_entropy)
            optimizer.step()

    with engine.alone():  # compiling takes memory, and a GPU's first product takes a workspace
        engine.forward_backward(sequences, head.cross_entropy)
    held = sum(parameter.nbytes for parameter in model.parameters())
    footprint = Footprint.of(base.meta_model(), method, count_parameters(base, method)[0], device, compiled=compiled)
    assert footprint.peak(len(pack.tree), recomputed, sum(map(len, pack.tree.paths))) == pytest.approx(
        held + most_allocated(device, two_updates), rel=0.1
    )


def test_four_bit_weights_are_kept_unpacked_only_in_spare_memory():
    base, lengths = BaseModel.resolve(ModelConfig(name=weightless("7b"))), Lengths(2048)
    footprint = Footprint.of(base.meta_model(), MethodConfig(name="qlora"), 40_000_000, Device("cuda", "bf16"))
    roomy, tight = (plan_memory(footprint, lengths, gib * GIB) for gib in (70, 24))
    assert (roomy, tight) == (MemoryPlan(4096, 0, unpacked=True), MemoryPlan(4096, 0, unpacked=False))
    assert roomy.peak(footprint, lengths) - tight.peak(footprint, lengths) == 2 * 32 * 4096 * (4 * 4096 + 3 * 11008)
    assert roomy.smaller(lengths, 32) == tight


def test_less_memory_first_shrinks_packs_and_then_recomputes_layers():
    base, device = BaseModel.resolve(ModelConfig(name=weightless("7b"))), Device("cuda", "bf16")
    footprint = Footprint.of(base.meta_model(), MethodConfig(), 40_000_000, device)

    def plan(gib, pack_tokens="auto"):
        found = plan_memory(footprint, Lengths(2048), gib * GIB, pack_tokens)
        assert found.peak(footprint, Lengths(2048)) <= gib * GIB or found.recomputed_layers == 32
        return found

    assert plan(70) == MemoryPlan(4096, 0)
    assert 2048 < plan(25).pack_tokens < 4096
    assert plan(25).recomputed_layers == 0 < plan(25, 4096).recomputed_layers
    assert 0 < plan(19).recomputed_layers < plan(16).recomputed_layers < 32
    assert plan(1) == MemoryPlan(2048, 32)


@pytest.mark.parametrize(
    ("shape", "settings", "advice"),
    [
        ({}, ["method=qlora", "train.memory_gib=8"], None),
        (LLAMA_70B, ["method=qlora", "train.memory_gib=48"], None),
        (LLAMA_70B, ["method=qlora", "train.memory_gib=24", "train.shard=true", "devices=8"], r"3\d GiB a device"),
        ({}, ["method=lora", "train.memory_gib=12"], "method=qlora"),
        ({}, ["method=full", "train.memory_gib=80"], r"method=lora; train.shard=true on \d GPUs"),
    ],
)
def test_a_dry_run_plans_for_a_gpu_of_any_size_and_its_advice_holds(shape, settings, advice, capsys):
    rows = [row | {"prompt": row["prompt"] + "~" * 1990 * (at % 2)} for at, row in enumerate(tiny.colour_rows(40))]
    job = [
        f"model.name={weightless('model', **shape)}",
        f"data.path={tiny.write_rows('rows.jsonl', rows)}",
        "dry_run=true",
    ]
    assert main([*job, *settings]) == 0
    said = capsys.readouterr().out
    assert re.search(r"longest 2,0\d\d", said)
    assert bool(re.search(f"doesn't fit.*{advice or ''}", said)) == bool(advice)
    for gpus in re.findall(r"shard=true on (\d+)", said):
        assert main([*job, *settings, "train.shard=true", f"devices={gpus}"]) == 0
        assert "doesn't fit" not in capsys.readouterr().out


def exhausting(monkeypatch, is_too_much):
    original = FastEngine._loss

    def loss(self, pack, *rest):
        found = original(self, pack, *rest)
        if is_too_much(self, pack):
            found[0].backward()  # gradients that the second try must not keep
            raise torch.OutOfMemoryError
        return found

    monkeypatch.setattr(FastEngine, "_loss", loss)


def test_running_out_of_memory_halves_the_pack_repeats_the_step_and_is_remembered(train, monkeypatch, capsys):
    roomy = train(out="roomy")
    with monkeypatch.context() as patch:
        exhausting(patch, lambda _, pack: len(pack.tree) > 200 and Path("run/metrics.jsonl").read_text())
        at_step(patch, 4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        train(exits=75)
    assert "Out of memory, so going on" in capsys.readouterr().out
    first, *later = (row["pack_tokens"] for row in metrics(train()))
    assert first > 400 > 200 >= later[-1] == later[-3] > 100
    assert [row["loss"] for row in metrics(Path("run"))] == pytest.approx(
        [row["loss"] for row in metrics(roomy)], rel=1e-5
    )
    torch.testing.assert_close(weights(Path("run/model")), weights(roomy / "model"), atol=1e-4, rtol=0)


def test_the_fullest_pack_is_tried_before_the_first_step(train, monkeypatch, capsys):
    exhausting(
        monkeypatch, lambda engine, pack: engine.recomputed_layers < 2 and not pack.tree.ids[0]
    )  # the trial step's
    at_step(monkeypatch, 1, lambda _: print("the first step"))
    train("train.memory_gib=1")
    before, _, after = capsys.readouterr().out.partition("the first step")
    assert "recomputing 2 layers" in before
    assert "Out of memory" not in after


@pytest.mark.cuda
def test_a_gpu_that_really_runs_out_goes_on(train, capsys):
    tiny.save(Path("wide"), hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    tiny.write_rows("rows.jsonl", [row | {"prompt": row["prompt"] + "~" * 1000} for row in tiny.colour_rows()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Footprint, "peak", lambda *_: 0)  # a plan that is far off
        train("model.name=wide", "device=cuda", "devices=1", "train.memory_gib=2", "train.learning_rate=1e-4")
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory, so going on" in capsys.readouterr().out
