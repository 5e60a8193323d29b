"""Attention over a Tree on a CPU, with no copies of a prefix.

The tokens that see a key are those from it to the end of its subtree, which lie side by side in the row. So a tile, a
run of keys with the queries that see them, is two slices. The tiles' outputs are merged by their log-sum-exp, and each
tile's backward pass gets the merged output and log-sum-exp, which makes its gradients exact.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retort.engine.attention import Inputs, MaskRule
from retort.engine.block_attention import BlockAttention
from retort.engine.packing import Indices, Tree

TILE_KEYS = 256  # the kernel computes the masked half of a tile's diagonal too
CALL_COST = 4096  # of one more tile, in query-key pairs
MASKED = -1e30  # finite, so that a query that sees none of a tile's keys gives it no weight instead of NaN
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class TileAttention(BlockAttention):
    """A layer that the CPU's FlashAttention kernel can't serve goes by blocks."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        self.subtree_ends = np.empty(len(tree), np.int64)
        for path in tree.adding_paths():
            self.subtree_ends[path] = path[-1] + 1
        self.tiles = _tiles(self.subtree_ends)
        self._masks: dict[MaskRule, list[Tensor | None]] = {}

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        if not _serves(inputs):
            return super().forward(inputs)
        parts = (
            _flash(*tensors, is_causal=mask is None, attn_mask=mask, scale=inputs.modifier.scale)
            for tensors, mask in self._by_tile(inputs, 1)
        )
        output, logsumexp = next(parts)
        if len(self.tiles) > 1:
            output, logsumexp = self._widened(output, 0), self._widened(logsumexp, -torch.inf)
        for (queries, _), (part, part_logsumexp) in zip(self.tiles[1:], parts, strict=True):
            merged = logsumexp[:, :, queries]
            torch.logaddexp(merged, part_logsumexp, out=merged)
            output[:, :, queries].lerp_(part.float(), (part_logsumexp - merged).exp_().unsqueeze(3))
        return _by_token(output, inputs.query), logsumexp.flatten(0, 1)

    def backward(self, inputs: Inputs, output: Tensor, logsumexp: Tensor, gradient: Tensor) -> list[Tensor]:
        if not _serves(inputs):
            return super().backward(inputs, output, logsumexp, gradient)
        # Here the kernel's threads divide the key heads. Where they can't evenly, each key head is made a batch.
        key_heads, scale = inputs.key.shape[1], inputs.modifier.scale
        batches = key_heads if key_heads % torch.get_num_threads() else 1
        merged = _batched(output, batches), logsumexp.view(batches, -1, len(output)), _batched(gradient, batches)
        parts = (
            _flash_backward(tensors[5], *tensors[:5], 0.0, mask is None, attn_mask=mask, scale=scale)
            for tensors, mask in self._by_tile(inputs, batches, *merged)
        )
        of_queries, *of_keys_and_values = next(parts)
        if len(self.tiles) > 1:
            of_queries, by_tile = self._widened(of_queries, 0), [of_keys_and_values]
            for (queries, _), (part, *others) in zip(self.tiles[1:], parts, strict=True):
                of_queries[:, :, queries].add_(part)
                by_tile.append(others)
            of_keys_and_values = [torch.cat(some, 2) for some in zip(*by_tile, strict=True)]
        summed = (x.sum(1) if batches > 1 else x[0] for x in of_keys_and_values)
        return [_by_token(of_queries, inputs.query), *(x.transpose(0, 1) for x in summed)]

    def _by_tile(
        self, inputs: Inputs, batches: int, *of_queries: Tensor
    ) -> Iterator[tuple[list[Tensor], Tensor | None]]:
        """Yields each tile's queries, keys, values and part of any further tensors, with its mask."""
        query, key, value = (_batched(x, batches) for x in (inputs.query, inputs.key, inputs.value))
        if batches > 1:
            key, value = key.expand(query.shape), value.expand(query.shape)
        tensors = [query, key, value, *of_queries]
        for (queries, keys), mask in zip(self.tiles, self._masks_of(inputs), strict=True):
            parts = [queries, keys, keys, *[queries] * len(of_queries)]
            yield tensors if len(self.tiles) == 1 else [x[:, :, at] for x, at in zip(tensors, parts, strict=True)], mask

    def _widened(self, first_part: Tensor, blank: float) -> Tensor:
        """Extends the first tile's result to all the queries, in fp32."""
        after = [0, 0] * (first_part.ndim - 3) + [0, len(self.tree) - first_part.shape[2]]
        return functional.pad(first_part.float(), after, value=blank) if after[-1] else first_part.float()

    def _masks_of(self, inputs: Inputs) -> list[Tensor | None]:
        """Builds each tile's additive mask, once for all the layers of a rule. None stands for the causal mask."""
        if inputs.rule not in self._masks:
            self._masks[inputs.rule] = [self._mask(*tile, inputs.rule, inputs.query.dtype) for tile in self.tiles]
        return self._masks[inputs.rule]

    def _mask(self, queries: slice, keys: slice, rule: MaskRule, dtype: torch.dtype) -> Tensor | None:
        ends, positions = torch.from_numpy(self.subtree_ends[keys]), torch.from_numpy(self.tree.positions)
        if rule.is_causal(int(positions[queries].max()) + 1) and (ends == queries.stop).all():
            return None
        places = torch.arange(queries.start, queries.stop)[:, None]
        in_subtree = (torch.arange(keys.start, keys.stop) <= places) & (places < ends)
        visible = in_subtree & rule.allows(positions[queries, None], positions[None, keys])
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, max(MASKED, torch.finfo(dtype).min))


def _serves(inputs: Inputs) -> bool:
    return inputs.modifier.is_plain and inputs.query.shape[2] == inputs.value.shape[2]


def _batched(tensor: Tensor, batches: int) -> Tensor:
    """Views [tokens, heads, width] as [batches, heads in a batch, tokens, width]."""
    return tensor.view(tensor.shape[0], batches, -1, tensor.shape[2]).permute(1, 2, 0, 3)


def _by_token(batched: Tensor, like: Tensor) -> Tensor:
    return batched.permute(2, 0, 1, 3).reshape(like.shape).to(like.dtype)


def _tiles(subtree_ends: Indices) -> list[tuple[slice, slice]]:
    """Cuts the keys where their subtree ends change, then joins short runs wherever one tile costs less than two."""
    tiles: list[tuple[int, int, int]] = []  # the first key and query, the end of the keys, the end of the queries
    for first, last in pairwise([0, *np.flatnonzero(np.diff(subtree_ends)) + 1, len(subtree_ends)]):
        cuts = np.linspace(first, last, (last - first - 1) // TILE_KEYS + 2).astype(int).tolist()
        for start, stop in pairwise(cuts):
            tile = start, stop, int(subtree_ends[start])
            joined = (tiles[-1][0], stop, max(tiles[-1][2], tile[2])) if tiles else None
            if joined and _cost(*joined) <= _cost(*tiles[-1]) + _cost(*tile):
                tiles[-1] = joined
            else:
                tiles.append(tile)
    return [(slice(start, end), slice(start, stop)) for start, stop, end in tiles]


def _cost(start: int, stop: int, end: int) -> int:
    return CALL_COST + (stop - start + 16) * (end - start)  # merging a query's output costs as much as 16 keys
