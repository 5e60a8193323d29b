"""Attention over a Tree in one call of PyTorch's variable-length FlashAttention kernel.

A sequence's queries are the tokens that it adds to the row, and its keys are its whole path. The kernel aligns its mask
at the bottom right, so each query sees the sequence's prefix and its own past.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.attention.varlen  # registers the two operators
from torch import Tensor
from torch.nn import functional

from retort.engine.attention import Inputs, to_device
from retort.engine.block_attention import BlockAttention
from retort.engine.packing import Tree

# The kernel reads a copy of the prefix for each sequence. Past this many keys a token, blocks copy far less.
MOST_KEYS_PER_TOKEN = 32
WIDEST_HEAD = 256


class VarlenAttention(BlockAttention):
    """Needs 16 bits and an Ampere GPU or later. A layer that the kernel can't serve goes by blocks.

    It calls the two operators behind `varlen_attn`, whose own autograd would keep every layer's copies of a prefix.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        paths = tree.adding_paths()
        query_ends, key_ends = np.array([0, *(path[-1] + 1 for path in paths)]), np.cumsum([0, *map(len, paths)])
        self.most_queries, self.longest = int(np.diff(query_ends).max()), int(np.diff(key_ends).max())
        # With one query a sequence, the kernel switches to a layout that is meant for inference.
        self.suits_pack = self.most_queries > 1 and key_ends[-1] <= MOST_KEYS_PER_TOKEN * len(tree)
        self.ends = [to_device(ends.astype(np.int32), device) for ends in (query_ends, key_ends)]
        self.random_state = torch.zeros(2, dtype=torch.uint64, device=device)  # unused without dropout
        keys = np.concatenate(paths)
        copies = np.bincount(keys)
        self.keys, self.copies_by_token, self.first_copies = (
            to_device(indices, device) for indices in (keys, keys.argsort(kind="stable"), copies.cumsum() - copies)
        )

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        if not self._serves(inputs):
            return super().forward(inputs)
        sizes, is_causal, scoring = self._settings(inputs)
        output, logsumexp, _ = torch.ops.torch_attn._varlen_attn(*self._gather(inputs), *sizes, is_causal, *scoring)
        return output, logsumexp

    def backward(self, inputs: Inputs, output: Tensor, logsumexp: Tensor, gradient: Tensor) -> list[Tensor]:
        if not self._serves(inputs):
            return super().backward(inputs, output, logsumexp, gradient)
        sizes, is_causal, scoring = self._settings(inputs)
        of_queries, *of_copies = torch.ops.torch_attn._varlen_attn_backward(
            gradient, *self._gather(inputs), output, logsumexp, *sizes, is_causal, self.random_state, *scoring
        )
        return [of_queries, *map(self._sum_copies, of_copies)]

    def _serves(self, inputs: Inputs) -> bool:
        width = inputs.query.shape[2]
        return (
            self.suits_pack
            and inputs.modifier.is_plain
            and (inputs.rule.is_causal(self.longest) or inputs.rule.is_sliding)
            and width == inputs.value.shape[2] <= WIDEST_HEAD
            and width % 8 == 0
        )

    def _settings(self, inputs: Inputs) -> tuple[list[Any], bool, list[Any]]:
        is_causal = inputs.rule.is_causal(self.longest)
        window = [-1 if is_causal else (inputs.rule.window or 0) - 1, 0]
        return [*self.ends, self.most_queries, self.longest], is_causal, [inputs.modifier.scale, window]

    def _gather(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        if len(self.keys) == len(self.tree):
            return inputs.query, inputs.key, inputs.value
        return inputs.query, inputs.key.index_select(0, self.keys), inputs.value.index_select(0, self.keys)

    def _sum_copies(self, gradient: Tensor) -> Tensor:
        """Sums in fp32 and in a fixed order, where index_add would round to 16 bits after each copy."""
        if len(self.keys) == len(self.tree):
            return gradient
        summed = functional.embedding_bag(self.copies_by_token, gradient.flatten(1), self.first_copies, mode="sum")
        return summed.unflatten(1, gradient.shape[1:])
