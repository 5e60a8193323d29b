"""The backends that a CPU doesn't choose by itself. test_engine.py covers the one that it does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

from retort.engine import block_attention, tile_attention
from retort.engine.attention import Inputs, MaskRule, ScoreModifier
from retort.engine.block_attention import BlockAttention
from retort.engine.head import cross_entropy
from retort.engine.packing import Tree
from retort.engine.tile_attention import TileAttention
from retort.engine.varlen_attention import VarlenAttention
from retort.model.device import Device
from retort.tokenization.encoder import TokenSequence
from tests.support import tiny
from tests.support.engines import SEQUENCES, adapted, assert_matches_stock, engine, flash_attention_as_a_loop, mean_loss

RULES = {
    "causal": (MaskRule(masking_utils.causal_mask_function, None), lambda q, k: k <= q),
    "sliding": (MaskRule(masking_utils.sliding_window_causal_mask_function(3), 3), lambda q, k: q - 3 < k <= q),
    "chunked": (
        MaskRule(masking_utils.chunked_causal_mask_function(3, torch.zeros(1, dtype=int)), 3),
        lambda q, k: q // 3 * 3 <= k <= q,
    ),
}


def with_kernel(kernel, model, **options):
    found = engine(model, **options)
    found.kernel = kernel
    return found


@pytest.mark.parametrize("backend", [BlockAttention, TileAttention, VarlenAttention])
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=7),
    st.booleans(),
    st.sampled_from(list(RULES)),
    st.sampled_from([0, 4096]),
    st.sampled_from([1, 3]),
)
def test_every_backend_equals_attention_token_by_token(backend, rows, is_sorted, rule, call_cost, threads):
    tree = Tree.of([np.array(row, np.int32) for row in (sorted(rows) if is_sorted else rows)])
    torch.manual_seed(0)
    query, key, value, gradient = (torch.randn(len(tree), heads, 8, requires_grad=True) for heads in (4, 2, 2, 4))
    (mask_rule, allows), expected = RULES[rule], {}
    for path in tree.paths:
        for at, token in enumerate(path):
            seen = [path[before] for before in range(len(path)) if allows(at, before)]
            keys, values = (x[seen].repeat_interleave(2, 1) for x in (key, value))
            weights = (0.3 * (keys * query[token]).sum(-1)).softmax(0)
            expected[token] = (weights[..., None] * values).sum(0)
    expected = torch.stack([expected[token] for token in range(len(tree))])
    with pytest.MonkeyPatch.context() as patch, flash_attention_as_a_loop(), torch.no_grad():
        patch.setattr(block_attention, "BLOCK_QUERIES", 4)
        patch.setattr(block_attention, "MOST_QUERIES", 5)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setattr(tile_attention, "TILE_KEYS", 4)
        patch.setattr(tile_attention, "CALL_COST", call_cost)
        attention, inputs = backend(tree, query.device), Inputs(query, key, value, mask_rule, ScoreModifier(0.3))
        output, logsumexp = attention.forward(inputs)
        gradients = attention.backward(inputs, output, logsumexp, gradient)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, [query, key, value], gradient)))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2_moe"])
def test_blocks_have_the_stock_loss_and_gradients(kind):
    assert_matches_stock(with_kernel(BlockAttention, tiny.model(kind)))


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_one_variable_length_call_a_layer_has_the_stock_loss_and_gradients(kind):
    varlen = with_kernel(VarlenAttention, tiny.model(kind))
    with flash_attention_as_a_loop() as calls:
        assert_matches_stock(varlen)
        calls.clear()
        mean_loss(varlen)
    needs_blocks = kind in ("gemma2", "gpt_oss")  # for soft-capping and for sinks
    assert calls == ([] if needs_blocks else ["forward"] * 2 + ["backward"] * 2)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("prefix", [0, 300])
def test_the_gpu_path_runs_on_meta_and_its_calls_do_not_grow_with_the_examples(prefix):
    model = adapted("qwen2").to("meta", torch.bfloat16)
    varlen, counts = with_kernel(VarlenAttention, model, device=Device("cpu", "bf16")), []
    varlen.place = torch.device("meta")
    for examples in (2, 2, 16, 128):  # the first pass also chooses the fused layers
        rows = [np.r_[np.ones(prefix), np.full(20 + at % 7, at + 2)].astype(np.int32) for at in range(examples)]
        batch = [TokenSequence(row, (np.arange(len(row)) > prefix).astype(np.float32)) for row in rows]
        with Counting() as counting:
            varlen.forward_backward(batch, cross_entropy)
        assert all(gradient.is_meta for gradient in tiny.take_gradients(model).values())
        assert [call.split(".")[1] for call in counting.calls if "varlen" in call] == (
            ["_varlen_attn"] * 2 + ["_varlen_attn_backward"] * 2
        )
        counts.append(len(counting.calls))
    assert len(set(counts[1:])) == 1


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (8,), reason="needs Ampere")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "mistral"])
def test_a_gpu_takes_the_variable_length_kernel(kind):
    on_gpu = engine(adapted(kind).cuda(), Device("cuda", "bf16"))
    assert_matches_stock(on_gpu, tolerance=0.2)
    with Counting() as counting:
        on_gpu.forward_backward(SEQUENCES, cross_entropy)
    assert sum("varlen" in call for call in counting.calls) == 4
