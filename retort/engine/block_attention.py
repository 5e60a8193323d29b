"""Attention over a Tree by blocks of queries. It serves every device, precision, mask rule and score modifier."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from retort.engine.attention import AttentionBackend, Inputs, MaskRule, to_device
from retort.engine.packing import Indices, Tree

BLOCK_QUERIES = 256  # short sequences attend together under a mask, up to this many tokens or their prefix's length
MOST_QUERIES = 1024  # of one sequence in a block, since soft-capping and sinks need all of a block's scores at once


class BlockAttention(AttentionBackend):
    """Each token sees the tokens before it on its own path, so the cost is about the sum of the sequences' squares."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree, self.device = tree, device

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        return torch.cat([block.attend(inputs, *block.gather(inputs)) for block in self._blocks]), None

    def backward(self, inputs: Inputs, output: Tensor, logsumexp: Tensor, gradient: Tensor) -> list[Tensor]:
        """Computes each block again, so that no block's copies or scores are kept between the passes."""
        given = [x for x in (*inputs[:3], inputs.modifier.sinks) if isinstance(x, Tensor)]
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in given]
        for block in self._blocks:
            pull_back = torch.func.vjp(partial(block.attend, inputs), *block.gather(inputs))[1]
            places: tuple[Tensor | slice, ...] = (block.queries, block.key_indices, block.key_indices, slice(None))
            for total, place, part in zip(totals, places, pull_back(gradient[block.queries]), strict=False):
                total[place] += part
        return [total.to(x.dtype) for total, x in zip(totals, given, strict=True)]

    @cached_property
    def _blocks(self) -> list["_Block"]:
        return [_Block(self.tree, paths, queries, self.device) for paths, queries in _neighbours(self.tree)]


class _Block:
    """The tokens that some neighbouring sequences add to the row. They see each other and the first one's prefix."""

    def __init__(self, tree: Tree, paths: list[Indices], queries: slice, device: torch.device) -> None:
        self.paths, self.queries = paths, queries
        self.prefix = int(tree.positions[queries.start])
        self.keys = np.concatenate([paths[0][: self.prefix], np.arange(queries.start, queries.stop)])
        self.key_indices, self.positions = (to_device(x, device) for x in (self.keys, tree.positions[self.keys]))
        self._masks: dict[MaskRule, Tensor] = {}

    def gather(self, inputs: Inputs) -> list[Tensor]:
        """Returns this block's queries, keys and values, and any sinks."""
        own = [inputs.query[self.queries], inputs.key[self.key_indices], inputs.value[self.key_indices]]
        if not self._is_causal(inputs.rule) or not inputs.modifier.is_plain:
            self._build_mask(inputs.rule, inputs.query.dtype)  # here, since a tensor made under vjp can't be kept
        return own if inputs.modifier.sinks is None else [*own, inputs.modifier.sinks]

    def attend(self, inputs: Inputs, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        modifier, groups = replace(inputs.modifier, sinks=sinks), query.shape[1] // key.shape[1]
        if groups > 1:  # CUDA's masked kernel takes no grouped heads
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        if not modifier.is_plain:
            scores = modifier.scores(query.float() @ key.float().mT) + self._masks[inputs.rule]
            if sinks is not None:
                scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
            return (scores.softmax(-1)[..., : len(self.keys)].to(value.dtype) @ value)[0].transpose(0, 1)
        mask: Tensor | None = None
        if not self._is_causal(inputs.rule):
            mask = self._masks[inputs.rule]
        elif self.prefix:
            mask = causal_lower_right(len(self.keys) - self.prefix, len(self.keys))
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=modifier.scale
        )
        return output[0].transpose(0, 1)

    def _is_causal(self, rule: MaskRule) -> bool:
        return len(self.paths) == 1 and rule.is_causal(len(self.keys))

    def _build_mask(self, rule: MaskRule, dtype: torch.dtype) -> None:
        """Builds the additive mask, once for all the layers that follow this rule."""
        if rule in self._masks:
            return
        on_path = np.zeros((len(self.keys) - self.prefix, len(self.keys)), dtype=bool)
        for path in self.paths:
            columns = np.searchsorted(self.keys, path)
            on_path[np.ix_(columns[columns >= self.prefix] - self.prefix, columns)] = True
        allowed = rule.allows(self.positions[self.prefix :, None], self.positions[None, :])
        visible = to_device(on_path, self.positions.device) & allowed
        self._masks[rule] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _neighbours(tree: Tree) -> Iterator[tuple[list[Indices], slice]]:
    """Yields runs of paths, each with the part of the row that it adds."""
    paths: list[Indices] = []
    start = end = 0
    for path in _in_stages(tree.adding_paths()):
        if paths and path[-1] + 1 - start > max(BLOCK_QUERIES, tree.positions[start]):
            yield paths, slice(start, end)
            paths, start = [], end
        paths.append(path)
        end = int(path[-1]) + 1
    yield paths, slice(start, end)


def _in_stages(paths: list[Indices]) -> Iterator[Indices]:
    """Puts before each long path its own beginnings, so that none adds more than MOST_QUERIES tokens."""
    end = 0
    for path in paths:
        prefix, end = len(path) - (int(path[-1]) + 1 - end), int(path[-1]) + 1
        yield from (path[:length] for length in range(prefix + MOST_QUERIES, len(path), MOST_QUERIES))
        yield path
