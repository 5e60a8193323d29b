"""Keys and values for a batch of prompts being answered, with their common prefix stored once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retort.attention import Reach, Scoring, TreeAttention, in_fp32
from retort.packing import Tree


@dataclass
class _Stored:
    """One layer's keys or values."""

    shared: Tensor  # [heads, prefix, width]
    own: Tensor  # [batch, heads, room, width]


class KVCache:
    """A Layout for two phases: one pass over the prompts' Tree, then one token per answer at a time.

    Each prompt's own tokens are aligned to end in the same column, so that a step writes one column.
    """

    GROWTH = 32

    def __init__(self, tree: Tree, shared: int, device: torch.device) -> None:
        lengths = np.array([len(path) for path in tree.paths])
        self.filled = int(lengths.max()) - shared
        own = np.stack([np.pad(path[shared:], (int(lengths.max()) - len(path), 0)) for path in tree.paths])
        self.shared = shared
        self.next_positions = torch.from_numpy(lengths).to(device)
        self._own_places = torch.from_numpy(own).to(device)
        self._prompts: TreeAttention | None = TreeAttention(tree, device)
        self._layers: list[tuple[_Stored, _Stored]] = []
        self._layer = 0
        self._allowed: dict[Reach, Tensor] = {}

    def begin_step(self) -> Tensor:
        """Make room for one more token per answer, and give those tokens' positions."""
        self._prompts, self._layer, self._allowed = None, 0, {}
        self.filled += 1
        self.next_positions = self.next_positions + 1
        for stored in (stored for layer in self._layers for stored in layer):
            if stored.own.shape[2] < self.filled:
                stored.own = functional.pad(stored.own, (0, 0, 0, self.GROWTH))
        return self.next_positions - 1

    def keep(self, rows: Tensor) -> None:
        self.next_positions = self.next_positions[rows]
        for stored in (stored for layer in self._layers for stored in layer):
            stored.own = stored.own[rows]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        if self._prompts is not None:
            self._layers.append((self._store(key[0].float()), self._store(value[0])))
            return self._prompts.attend(query, key, value, reach, scoring)
        keys, values = self._layers[self._layer]
        self._layer += 1
        keys.own[:, :, self.filled - 1] = key[0].transpose(0, 1)
        values.own[:, :, self.filled - 1] = value[0].transpose(0, 1)

        # b: answers, h: key heads, g: query heads per key head, k: keys, w: width
        grouped = query[0].float().transpose(0, 1).unflatten(1, (key.shape[1], -1))
        with in_fp32(query):
            on_shared = torch.einsum("bhgw,hkw->bhgk", grouped, keys.shared)
            products = torch.cat([on_shared, grouped @ keys.own[:, :, : self.filled].mT], -1)
        weights = scoring.weights(products.flatten(1, 2).unsqueeze(2), self._visible(reach))
        weights = weights.view_as(products).to(value.dtype)
        output = torch.einsum("bhgk,hkw->bhgw", weights[..., : self.shared], values.shared)
        output += weights[..., self.shared :] @ values.own[:, :, : self.filled]
        return output.flatten(1, 2)[None]

    def _store(self, states: Tensor) -> _Stored:
        return _Stored(states[:, : self.shared].clone(), states[:, self._own_places].transpose(0, 1).contiguous())

    def _visible(self, reach: Reach) -> Tensor:
        if reach not in self._allowed:
            end = self.next_positions[:, None]
            own = end + torch.arange(-self.filled, 0, device=end.device)
            shared = torch.arange(self.shared, device=end.device).expand(len(end), -1)
            real = torch.cat([torch.ones_like(shared, dtype=torch.bool), own >= self.shared], 1)
            self._allowed[reach] = (real & reach.allows(end - 1, torch.cat([shared, own], 1)))[:, None, None]
        return self._allowed[reach]
