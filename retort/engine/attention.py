"""Attention over a Tree, plugged into transformers with no code per model family.

The model hands its mask rule (causal, sliding window, chunked) to `_reach`, and its queries, keys and values to
`_attend`. That passes them on to the `layout` given to the forward pass: a TreeAttention, or a generation cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from retort.engine.packing import Indices, Tree

IMPLEMENTATION = "retort"


def block_queries(prefix: int, device_kind: str) -> int:
    """Short sequences attend together under a mask, up to this many tokens, for fewer calls and copies."""
    return max(256, prefix) if device_kind == "cuda" else max(128, prefix // 4)


@dataclass(frozen=True, eq=False)
class Reach:
    """Which earlier positions a layer may look at."""

    rule: Callable[..., Tensor]
    window: int | None

    def is_causal(self, length: int) -> bool:
        return self.rule is causal_mask_function or (self.window is not None and length <= self.window)

    def allows(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        zero = query_positions.new_zeros(())
        return self.rule(zero, zero, query_positions, key_positions)


@dataclass(frozen=True)
class Scoring:
    """How a layer turns query-key products into weights."""

    scale: float
    softcap: float | None
    sinks: Tensor | None

    def weights(self, products: Tensor, allowed: Tensor) -> Tensor:
        """`products` is [batch, heads, queries, keys]."""
        scores = products * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        scores = scores.masked_fill(~allowed, -torch.inf)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def in_fp32(query: Tensor) -> torch.autocast:
    """For query-key products. Some models' are in the thousands, where 16 bits lose the differences that matter."""
    return torch.autocast(query.device.type, enabled=False)


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        """From [1, heads, tokens, width] inputs to a [1, tokens, heads, width] output."""


class _Block:
    """The tokens that some neighbouring sequences add to the row. They see each other and the first one's prefix."""

    def __init__(self, tree: Tree, paths: list[Indices], start: int, end: int, device: torch.device) -> None:
        self.queries = end - start
        self.keys = np.concatenate([paths[0][paths[0] < start], np.arange(start, end)])
        self.paths = paths
        self.length = max(map(len, paths))
        self.positions = torch.from_numpy(tree.positions[self.keys]).to(device, non_blocking=True)
        self._masks: dict[Reach, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        if scoring.softcap is not None or scoring.sinks is not None:
            key, value = _repeat_heads(query, key, value)
            with in_fp32(query):
                weights = scoring.weights(query.float() @ key.float().mT, self._mask(reach, query.dtype) == 0)
            return weights.to(value.dtype) @ value
        mask: Tensor | None = None
        if len(self.paths) > 1 or not reach.is_causal(self.length):
            mask = self._mask(reach, query.dtype)
        elif self.queries < len(self.keys):
            mask = causal_lower_right(self.queries, len(self.keys))
        if query.is_cuda:  # its masked kernel takes no grouped heads
            key, value = _repeat_heads(query, key, value)
        else:  # its threads share out the key heads, of which there may be too few, so each group is made a batch
            query = query[0].unflatten(0, (key.shape[1], -1))
            key, value = (x[0, :, None].expand(-1, query.shape[1], -1, -1) for x in (key, value))
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scale
        )
        return output.flatten(0, 1)[None]

    def _mask(self, reach: Reach, dtype: torch.dtype) -> Tensor:
        """Additive, and built once for all the layers of one reach."""
        if reach not in self._masks:
            allowed = np.zeros((self.queries, len(self.keys)), dtype=bool)
            prefix = len(self.keys) - self.queries
            for path in self.paths:
                columns = np.searchsorted(self.keys, path)
                allowed[np.ix_(columns[columns >= prefix] - prefix, columns)] = True
            same_sequence = torch.from_numpy(allowed).to(self.positions.device, non_blocking=True)
            visible = same_sequence & reach.allows(self.positions[prefix:, None], self.positions[None, :])
            self._masks[reach] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._masks[reach]


class TreeAttention:
    """Each token sees the tokens before it on its own path, so the cost is about the sum of the sequences' squares."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.blocks = [_Block(tree, paths, start, end, device) for paths, start, end in _neighbours(tree, device)]
        self.keys = torch.from_numpy(np.concatenate([block.keys for block in self.blocks])).to(
            device, non_blocking=True
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        # One gather and one split each: slicing by block would cost a row-sized gradient per block.
        key_counts = [len(block.keys) for block in self.blocks]
        queries = query.transpose(1, 2).split([block.queries for block in self.blocks], 1)
        keys, values = (x.transpose(1, 2).index_select(1, self.keys).split(key_counts, 1) for x in (key, value))
        outputs = [
            block.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), reach, scoring).transpose(1, 2)
            for block, q, k, v in zip(self.blocks, queries, keys, values, strict=True)
        ]
        return torch.cat(outputs, 1)


def _neighbours(tree: Tree, device: torch.device) -> Iterator[tuple[list[Indices], int, int]]:
    """Runs of paths, with the part of the row that they add."""
    paths: list[Indices] = []
    start = end = 0
    for path in tree.paths:
        if path[-1] < end:  # it adds nothing
            continue
        if paths and path[-1] + 1 - start > block_queries(int(tree.positions[start]), device.type):
            yield paths, start, end
            paths, start = [], end
        paths.append(path)
        end = int(path[-1]) + 1
    yield paths, start, end


def _repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    groups = query.shape[1] // key.shape[1]
    return (key, value) if groups == 1 else (key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1))


def _reach(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Reach:
    return Reach(mask_function, local_size)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Reach,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, s_aux)
    # Under autocast, rotary embeddings hand back queries and keys in fp32.
    return layout.attend(query.to(value.dtype), key.to(value.dtype), value, attention_mask, scoring), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _reach)
