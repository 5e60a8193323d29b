"""Multimodal and hybrid models in the engine, against transformers' own loss and generation."""

import numpy as np
import pytest
import torch

from retort.config.schema import MethodConfig
from retort.engine.check import checked
from retort.engine.fast import FastEngine, Speedup
from retort.engine.packing import group_by_length
from retort.engine.padded import PaddedEngine
from retort.engine.sampling import Request
from tests.support import tiny
from tests.support.engines import (
    EXAMPLES,
    SEQUENCES,
    USUAL,
    adapted,
    assert_matches_stock,
    engine,
    with_trained_adapters,
)
from train.methods import with_adapters

PADDED = [*tiny.HYBRIDS, "qwen3_5"]


def requests():
    return [Request(at, row.ids[:30], 3 + at) for at, row in enumerate(SEQUENCES)]


def stock_answer(model, request):
    ids = torch.tensor(request.prompt, dtype=torch.long)[None]
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=request.limit)
    return output[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("kind", [*tiny.MULTIMODAL, *tiny.HYBRIDS])
def test_it_keeps_every_speed_up_and_matches_stock_code(kind, capsys):
    model = adapted(kind)
    found = checked(engine(model, pack_tokens=4096), EXAMPLES)
    assert type(found) is (PaddedEngine if kind in PADDED else FastEngine)
    assert len(found.speedups) == len(USUAL) - (kind in PADDED)
    assert ("padded batches" in capsys.readouterr().out) == (kind in PADDED)

    text_layers = list(found.decoder.layers)
    assert found.layers == text_layers
    assert len(text_layers) == model.config.get_text_config().num_hidden_layers
    found.recomputed_layers = len(text_layers) - 1
    assert_matches_stock(found, sizes=(64, 4096))  # which also shows that every adapter has a gradient

    model.eval().generation_config.eos_token_id = [stock_answer(model, requests()[-1])[2]]  # so that some stop early
    assert {r.index: r.ids for r in found.sample(requests())} == {r.index: stock_answer(model, r) for r in requests()}


def test_a_hybrid_takes_fewer_passes_than_it_has_examples():
    found, passes = checked(engine(adapted("qwen3_5_text")), EXAMPLES), []
    found.decoder.register_forward_hook(lambda *_: passes.append(1))
    list(found.logprobs(SEQUENCES))
    assert len(passes) == 1
    list(found.sample(requests()))
    assert len(passes) <= 1 + max(request.limit for request in requests())


def test_stop_tokens_among_the_checks_own_dont_cost_batched_generation():
    model = adapted("lfm2")
    model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
    assert Speedup.KV_CACHE in checked(engine(model), EXAMPLES).speedups


def test_a_batch_of_answers_that_runs_out_of_memory_is_halved():
    def fail_if_many(_, __, output):
        if len(output[0]) > 3 and output[0].shape[1] == 1:
            raise torch.OutOfMemoryError

    found = checked(engine(model := adapted("lfm2").eval()), EXAMPLES)
    found.decoder.register_forward_hook(fail_if_many)
    assert {r.index: r.ids for r in found.sample(requests())} == {r.index: stock_answer(model, r) for r in requests()}


def test_long_and_short_sequences_are_not_padded_together():
    sequences = [np.zeros(length, np.int32) for length in (500, 10, 12, 480, 11, 3000)]
    assert group_by_length(sequences, 2048) == [[1, 4, 2], [3, 0], [5]]


def test_llama4_leaves_a_shared_row_that_is_long_enough_to_scale_its_attention():
    model = with_trained_adapters(with_adapters(tiny.model("llama4", floor_scale=64), MethodConfig(rank=4)))
    found = checked(engine(model), EXAMPLES)
    assert isinstance(found, PaddedEngine)
    assert_matches_stock(found, sizes=[10_000])


@pytest.mark.parametrize(("kind", "tied"), [("llama", False), ("llama", True), ("gemma3_text", True)])
def test_trained_token_rows_match_pefts_own(kind, tied):
    tokens = [int(SEQUENCES[0].ids[-1]), int(SEQUENCES[0].ids[3])]
    model = with_adapters(tiny.model(kind, tie_word_embeddings=tied), MethodConfig(rank=4), new_tokens=tokens)
    for name, parameter in model.named_parameters():
        if "delta" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    assert_matches_stock(engine(with_trained_adapters(model)), sizes=[10_000])
