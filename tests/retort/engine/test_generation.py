from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, TemperatureLogitsWarper, TopPLogitsWarper

from retort.engine import decoding, fast, kv_cache
from retort.engine.memory import cache_tokens, usable_bytes
from retort.engine.sampling import Request, Sampling, extend
from retort.inference.local import LocalGenerator
from retort.model.device import Device
from tests.support import engines, tiny

PROMPTS = [sequence.ids for sequence in tiny.sequences()]


def generator(model, base, pack_tokens=10_000, fast=True, stops=range(40)):
    model.generation_config.eos_token_id = list(stops)  # so that answers end at different times
    model.generation_config.pad_token_id = 0
    engine = engines.engine(model, Device(model.device.type, "fp32"), fast=fast, pack_tokens=pack_tokens)
    return LocalGenerator(engine, base.encoder)


def one_at_a_time(model, prompts, limit):
    rows = [torch.tensor(prompt, dtype=torch.long, device=model.device)[None] for prompt in prompts]
    outputs = [model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit) for ids in rows]
    return {index: output[0, len(prompts[index]) :].tolist() for index, output in enumerate(outputs)}


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral", "gemma2", "gpt2", "qwen2_moe", "gpt_oss"])
def test_batches_give_the_tokens_of_greedy_generate(kind, base):
    model = tiny.model(kind)
    batched = dict(generator(model, base).continue_prompts(PROMPTS, 12))
    assert batched == one_at_a_time(model, PROMPTS, 12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("pack_tokens", [1, 60, 10_000])
def test_a_shared_prompt_and_long_answers_change_nothing(pack_tokens, device, base):
    model = tiny.model("qwen2").to(device)
    prompts = [*PROMPTS[:5], PROMPTS[0], PROMPTS[0][:20]]
    batched = dict(generator(model, base, pack_tokens, stops=range(12)).continue_prompts(prompts, 40))
    assert batched == one_at_a_time(model, prompts, 40)
    assert len({len(answer) for answer in batched.values()}) > 1


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("slots", [1, 3])
def test_answers_that_take_over_a_slot_are_unchanged(kind, slots, base, monkeypatch):
    monkeypatch.setitem(decoding.MOST_ANSWERS, "cpu", slots)
    model, rng = tiny.model(kind), np.random.default_rng(0)
    prompts = [np.concatenate([PROMPTS[0], rng.integers(3, 500, size)]).astype(np.int32) for size in range(0, 60, 5)]
    assert dict(generator(model, base, stops=range(15)).continue_prompts(prompts, 80)) == one_at_a_time(
        model, prompts, 80
    )


@pytest.mark.parametrize("pack_tokens", [1, 10_000])
def test_the_shared_prompt_is_computed_once(pack_tokens, base):
    model, computed = tiny.model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: computed.append(given[0].numel()))
    list(generator(model, base, pack_tokens).continue_prompts([*PROMPTS[:2], PROMPTS[2][:100]], 1))
    assert sum(computed) == 20 + 3 + 17 + 80


def test_a_sample_depends_on_its_seed_alone(base):
    examples = [replace(tiny.chat("Hello", ""), id=str(seed)) for seed in range(6)]
    samplings = {example.id: Sampling(1.0, 0.9, int(example.id)) for example in examples[1:]}

    def texts(chosen, **options):
        return {
            p.id: p.text for p in generator(tiny.model(), base, stops=[1], **options).generate(chosen, 8, samplings)
        }

    together = texts(examples)
    assert len(set(together.values())) == 6
    assert texts(examples, fast=False) == together
    assert texts(examples[3:4]) == {"3": together["3"]}


def test_samples_follow_transformers_distribution():
    logits = torch.tensor([1.0, 3, -1, 2, 2.5, 0])
    expected = TopPLogitsWarper(0.9)(None, TemperatureLogitsWarper(1.5)(None, logits[None])).softmax(-1)[0]
    requests = [Request(seed, PROMPTS[0], 1, Sampling(1.5, 0.9, seed)) for seed in range(4000)]
    extend(requests, logits.expand(4000, -1))
    drawn = torch.tensor([request.ids[0] for request in requests])
    assert (drawn.bincount(minlength=6) / 4000).tolist() == pytest.approx(expected.tolist(), abs=0.02)


@pytest.mark.parametrize("fast", [True, False])
def test_an_answer_that_never_stops_is_marked_and_stays_in_the_context(fast, base):
    example = tiny.chat("Hello", "unused")
    room = len(base.encoder.prompt_ids(example)) + 3
    model = tiny.model("gpt2", max_position_embeddings=room)
    (prediction,) = generator(model, base, fast=fast, stops=[tiny.VOCABULARY]).generate([example], 50)
    assert (prediction.stopped, prediction.tokens) == (False, 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_query_key_products_survive_half_precision(dtype, device, base):
    model = tiny.model("qwen2").to(device)
    model.set_attn_implementation("sdpa")
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data[7::16] = 100  # as Qwen 2.5 has, on the slowest rotary channel
    batched = dict(generator(model.to(dtype), base).continue_prompts(PROMPTS, 5))
    expected = one_at_a_time(model, PROMPTS, 5)
    assert sum(batched[index] == expected[index] for index in expected) >= len(PROMPTS) - 2  # rounding may flip a tie


@pytest.mark.parametrize("is_fast", [True, False])
def test_each_token_comes_with_the_models_own_log_probability(is_fast, base):
    model = tiny.model("gemma2")
    requests = [Request(at, ids, 6, Sampling(at % 2 * 1.5, 0.8, at)) for at, ids in enumerate(PROMPTS)]
    assert len(list(generator(model, base, fast=is_fast).engine.sample(requests))) == len(PROMPTS)
    for request in requests:
        logits = model(torch.tensor(request.tokens[None, :-1]).long()).logits[0, len(request.prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(len(request.ids)), request.ids]
        assert request.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_cache_that_runs_out_stays_in_its_budget_and_changes_no_answer(kind, base, monkeypatch):
    model, steps, prefilled = tiny.model(kind), [], []
    prompts = [np.concatenate([PROMPTS[0], PROMPTS[8][at : 3 * at + 1]]) for at in range(12)]
    monkeypatch.setattr(fast, "cache_tokens", lambda *_: len(PROMPTS[0]) + 14 * kv_cache.PAGE_TOKENS)
    step, prefill = decoding.DecodeStep, decoding.Prefill
    monkeypatch.setattr(decoding, "DecodeStep", lambda c, live: steps.append((c, len(live))) or step(c, live))
    monkeypatch.setattr(decoding, "Prefill", lambda c, new, *rest: prefilled.extend(new) or prefill(c, new, *rest))
    answers = dict(generator(model, base, stops=[3]).continue_prompts(prompts, 120))
    assert answers == one_at_a_time(model, prompts, 120)
    assert len(prefilled) > len(prompts)  # some answers had to wait, and were read again
    assert max(live for _, live in steps) == 7  # with their whole limit reserved, 3 would fit
    assert len(steps[-1][0].layers[0][0].pages) == 14


def test_llama_7b_on_80_gib_writes_over_a_hundred_answers_at_once():
    device, lengths = Device("cuda", "bf16"), np.random.default_rng(0).lognormal(5, 1, 1000).clip(10, 3000)
    tokens = cache_tokens(LlamaConfig(), device, usable_bytes(80, device) - 2 * 6_738_415_616)
    waiting = deque(Request(at, np.zeros(int(length), np.int32), 1024) for at, length in enumerate(lengths))
    cache = kv_cache.KVCache(0, tokens // kv_cache.PAGE_TOKENS, torch.device("meta"))
    admitted = decoding.admit(waiting, cache, decoding.MOST_ANSWERS["cuda"])
    assert len(admitted) >= 100
    assert sum(len(request.prompt) for request in admitted) * 2 * 32 * 4096 * 2 < 60 * 2**30
