from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from retort.device import Device
from retort.engine import decoding
from retort.engine.engine import Runner
from retort.engine.sampling import Sampling
from retort.generation import LocalGenerator
from tests import tiny

PROMPTS = [sequence.ids for sequence in tiny.sequences()]


def generator(model, base, pack_tokens=10_000, fast=True, stops=range(40)):
    model.generation_config.eos_token_id = list(stops)  # so that answers end at different times
    model.generation_config.pad_token_id = 0
    runner = Runner(model, Device(model.device.type, "fp32"), fast=fast, autocast=False)
    return LocalGenerator(runner, base.encoder, pack_tokens)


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
    model, chance = tiny.model(kind), np.random.default_rng(0)
    prompts = [np.concatenate([PROMPTS[0], chance.integers(3, 500, size)]).astype(np.int32) for size in range(0, 60, 5)]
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
    drawn = torch.stack([Sampling(1.5, 0.9, seed).draw(logits, 0) for seed in range(4000)])
    assert (drawn.bincount(minlength=6) / 4000).tolist() == pytest.approx(expected.tolist(), abs=0.02)


@pytest.mark.parametrize("fast", [True, False])
def test_an_answer_that_never_stops_is_marked_and_stays_in_the_context(fast, base):
    example = tiny.chat("Hello", "unused")
    room = len(base.encoder.prompt_ids(example)) + 3
    model = tiny.model("gpt2", max_position_embeddings=room)
    (prediction,) = generator(model, base, fast=fast, stops=[tiny.VOCABULARY]).generate([example], 50)
    assert (prediction.stopped, prediction.tokens) == (False, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_query_key_products_survive_half_precision(dtype, base):
    model = tiny.model("qwen2")
    model.set_attn_implementation("sdpa")
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias.data[7::16] = 100  # as Qwen 2.5 has, on the slowest rotary channel
    batched = dict(generator(model.to(dtype), base).continue_prompts(PROMPTS, 5))
    expected = one_at_a_time(model, PROMPTS, 5)
    assert sum(batched[index] == expected[index] for index in expected) >= len(PROMPTS) - 2  # rounding may flip a tie
