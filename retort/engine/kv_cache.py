"""Keys and values for the answers being written, with the prefix that all their prompts share stored once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retort.engine.attention import Reach, Scoring, TreeAttention, in_fp32
from retort.engine.packing import Tree


@dataclass
class _Stored:
    """One layer's keys or values."""

    shared: Tensor  # [heads, prefix, width]
    own: Tensor  # [slots, heads, room, width]


class KVCache:
    """A Layout for two kinds of pass: one over new prompts, and one that adds a token to every answer.

    The answers fill the first slots. When one ends the last takes its slot, so nothing else is copied.
    """

    GROWTH = 64

    def __init__(self, slots: int, shared: int, device: torch.device) -> None:
        self.slots, self.shared, self.device = slots, shared, device
        self.lengths: list[int] = []  # of each answer with its prompt, beyond the shared prefix
        self._layers: list[tuple[_Stored, _Stored]] = []
        self._layer = 0
        self._prompts: TreeAttention | None = None
        self._places = self._ends = self._rows = torch.empty(0)
        self._allowed: dict[Reach, Tensor] = {}

    def begin_prompts(self, tree: Tree) -> int:
        """Give each of these prompts a slot. Returns how many of the tree's first tokens need not be run again."""
        own = [path[self.shared :] for path in tree.paths]
        longest = max(map(len, own))
        self._places = torch.from_numpy(np.stack([np.pad(path, (0, longest - len(path))) for path in own])).to(
            self.device
        )
        self._prompts, self._layer = TreeAttention(tree, self.device), 0
        self.lengths += map(len, own)
        self._make_room()
        return self.shared if self._layers else 0

    def begin_step(self) -> Tensor:
        """Make room for one more token per answer, and give those tokens' positions."""
        self._prompts, self._layer, self._allowed = None, 0, {}
        self._ends = torch.tensor(self.lengths, device=self.device)
        self._rows = torch.arange(len(self.lengths), device=self.device)
        self.lengths = [length + 1 for length in self.lengths]
        self._make_room()
        return self._ends + self.shared

    def release(self, slot: int) -> None:
        length = self.lengths.pop()
        if slot < (last := len(self.lengths)):
            self.lengths[slot] = length
            for stored in (stored for layer in self._layers for stored in layer):
                stored.own[slot, :, :length] = stored.own[last, :, :length]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        self._layer += 1
        if self._prompts is not None:
            return self._attend_prompts(self._prompts, query, key, value, reach, scoring)
        keys, values = self._layers[self._layer - 1]
        keys.own[self._rows, :, self._ends] = key[0].transpose(0, 1).float()
        values.own[self._rows, :, self._ends] = value[0].transpose(0, 1)
        own_keys, own_values = (stored.own[: len(self.lengths), :, : max(self.lengths)] for stored in (keys, values))

        # b: answers, h: key heads, g: query heads per key head, k: keys, w: width
        grouped = query[0].float().transpose(0, 1).unflatten(1, (key.shape[1], -1))
        with in_fp32(query):
            products = torch.cat([torch.einsum("bhgw,hkw->bhgk", grouped, keys.shared), grouped @ own_keys.mT], -1)
        weights = scoring.weights(products.flatten(1, 2).unsqueeze(2), self._visible(reach))
        weights = weights.view_as(products).to(value.dtype)
        output = torch.einsum("bhgk,hkw->bhgw", weights[..., : self.shared], values.shared)
        output += weights[..., self.shared :] @ own_values
        return output.flatten(1, 2)[None]

    def _attend_prompts(
        self, prompts: TreeAttention, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring
    ) -> Tensor:
        skipped = self.shared if self._layer <= len(self._layers) else 0
        if self._layer > len(self._layers):
            self._layers.append((self._allocate(key[0].float()), self._allocate(value[0])))
        keys, values = self._layers[self._layer - 1]
        if skipped:  # blank queries stand in for the prefix, and their output is dropped
            query = functional.pad(query, (0, 0, skipped, 0))
            key = torch.cat([keys.shared[None].to(key.dtype), key], 2)
            value = torch.cat([values.shared[None], value], 2)
        count, longest = self._places.shape
        slots = slice(len(self.lengths) - count, len(self.lengths))
        for stored, states in ((keys, key), (values, value)):
            stored.own[slots, :, :longest] = states[0][:, self._places].transpose(0, 1)
        return prompts.attend(query, key, value, reach, scoring)[:, skipped:]

    def _allocate(self, states: Tensor) -> _Stored:
        heads, _, width = states.shape
        return _Stored(
            states[:, : self.shared].clone(),
            states.new_zeros(self.slots, heads, max(self.lengths) + self.GROWTH, width),
        )

    def _make_room(self) -> None:
        needed = max(self.lengths)
        for stored in (stored for layer in self._layers for stored in layer):
            if (room := stored.own.shape[2]) < needed:
                stored.own = functional.pad(stored.own, (0, 0, 0, needed - room + self.GROWTH))

    def _visible(self, reach: Reach) -> Tensor:
        if reach not in self._allowed:
            now = (self._ends + self.shared)[:, None]
            positions = torch.arange(self.shared + max(self.lengths), device=self.device)[None]
            self._allowed[reach] = ((positions <= now) & reach.allows(now, positions))[:, None, None]
        return self._allowed[reach]
