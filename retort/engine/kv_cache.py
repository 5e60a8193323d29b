"""Keys and values for the answers being written: in pages that are taken as needed, and the shared prefix once."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retort.engine.attention import AttentionBackend, Inputs, MaskRule, to_device
from retort.engine.packing import Tree
from retort.engine.sampling import Request

PAGE_TOKENS = 32
GROWTH = 1.5


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)


@dataclass
class _Stored:
    """One layer's keys, or its values."""

    shared: Tensor  # [heads, prefix, width]
    pages: Tensor  # [pages, heads, PAGE_TOKENS, width]


class KVCache:
    """Keeps the table of each request's pages. A `Prefill` or a `DecodeStep` fills them."""

    def __init__(self, shared: int, most_pages: int, device: torch.device) -> None:
        """All prompts begin with the same `shared` tokens. Only a request that is alone may exceed `most_pages`."""
        self.shared, self.most_pages, self.device = shared, most_pages, device
        self.layers: list[tuple[_Stored, _Stored]] = []
        self.tables: dict[Request, list[int]] = {}
        self.capacity = 0
        self._free: list[int] = []  # a heap, so that the pages in use stay near the start

    @property
    def spare_pages(self) -> int:
        return self.most_pages - self.capacity + len(self._free)

    def own_tokens(self, request: Request) -> int:
        return len(request.prompt) + len(request.ids) - self.shared

    def missing_pages(self, request: Request) -> int:
        return pages_for(self.own_tokens(request)) - len(self.tables.get(request, ()))

    def reserve(self, requests: Sequence[Request]) -> None:
        """Gives each request pages for all its tokens."""
        missing = [self.missing_pages(request) for request in requests]
        if (needed := self.capacity + sum(missing) - len(self._free)) > self.capacity:
            self._grow(max(needed, min(int(needed * GROWTH), self.most_pages)))
        for request, count in zip(requests, missing, strict=True):
            self.tables.setdefault(request, []).extend(heapq.heappop(self._free) for _ in range(count))

    def release(self, request: Request) -> None:
        for page in self.tables.pop(request):
            heapq.heappush(self._free, page)

    def compact(self) -> None:
        """Moves the last pages into the gaps once those are a quarter, since a step reads every page up to the last."""
        used = self.capacity - len(self._free)
        if 3 * max(map(max, self.tables.values())) < 4 * used:
            return
        last = [page for page in chain(*self.tables.values()) if page >= used]
        moves = dict(zip(last, (page for page in self._free if page < used), strict=True))
        sources, destinations = (to_device(np.array(list(x)), self.device) for x in (moves, moves.values()))
        for stored in chain(*self.layers):
            stored.pages[destinations] = stored.pages[sources]
        self.tables = {request: [moves.get(page, page) for page in table] for request, table in self.tables.items()}
        self._free = list(range(used, self.capacity))

    def _grow(self, capacity: int) -> None:
        for stored in chain(*self.layers):
            stored.pages = functional.pad(stored.pages, (0, 0, 0, 0, 0, 0, 0, capacity - self.capacity))
        self._free += range(self.capacity, capacity)
        self.capacity = capacity


class Prefill(AttentionBackend):
    """A pass over new prompts, which stores their keys and values."""

    def __init__(self, cache: KVCache, requests: Sequence[Request], tree: Tree, backend: AttentionBackend) -> None:
        cache.reserve(requests)
        self.cache, self.backend, self._layer = cache, backend, 0
        self.skipped = cache.shared if cache.layers else 0  # the tree's first tokens, which an earlier pass stored
        own = [path[cache.shared :] for path in tree.paths]
        pages = [np.repeat(cache.tables[r], PAGE_TOKENS)[: len(path)] for r, path in zip(requests, own, strict=True)]
        offsets = [np.arange(len(path)) % PAGE_TOKENS for path in own]
        self.tokens, self.pages, self.offsets = (
            to_device(np.concatenate(x), cache.device) for x in (own, pages, offsets)
        )

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        if self._layer == len(self.cache.layers):
            self.cache.layers.append((self._allocate(inputs.key), self._allocate(inputs.value)))
        keys, values = self.cache.layers[self._layer]
        self._layer += 1
        if self.skipped:  # blank queries stand in for the prefix, and their output is dropped
            inputs = inputs._replace(
                query=functional.pad(inputs.query, (0, 0, 0, 0, self.skipped, 0)),
                key=torch.cat([keys.shared.transpose(0, 1), inputs.key]),
                value=torch.cat([values.shared.transpose(0, 1), inputs.value]),
            )
        keys.pages[self.pages, :, self.offsets] = inputs.key[self.tokens]
        values.pages[self.pages, :, self.offsets] = inputs.value[self.tokens]
        output = self.backend.forward(inputs)[0]
        return output[self.skipped :].clone() if self.skipped else output, None  # compiled code wants it aligned

    def _allocate(self, states: Tensor) -> _Stored:
        shared = states[: self.cache.shared].transpose(0, 1).clone(memory_format=torch.contiguous_format)
        return _Stored(shared, states.new_zeros(self.cache.capacity, states.shape[1], PAGE_TOKENS, states.shape[2]))


class DecodeStep(AttentionBackend):
    """A pass over each request's last token.

    Every page is multiplied with its owner's query where it lies, so no key is copied and no answer is padded to the
    longest. The softmax then runs over each owner's pages and the shared prefix.
    """

    def __init__(self, cache: KVCache, requests: Sequence[Request]) -> None:
        cache.reserve(requests)
        cache.compact()
        self.cache, self._layer = cache, 0
        self._masks: dict[MaskRule, tuple[Tensor, Tensor]] = {}
        tables = [cache.tables[request] for request in requests]
        counts, pages = np.array([len(table) for table in tables]), np.fromiter(chain(*tables), np.int64)
        firsts, last = counts.cumsum() - counts, np.array([cache.own_tokens(request) - 1 for request in requests])
        owners, ranks = np.zeros((2, pages.max() + 1), np.int64)  # a free page gets a result that nothing reads
        owners[pages], ranks[pages] = (
            np.repeat(np.arange(len(tables)), counts),
            np.arange(len(pages)) - firsts.repeat(counts),
        )
        table = pages[
            firsts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        ]  # padded with its last
        self.pages, self.firsts, self.table, self.owners, self.starts, self.offsets, self.positions = (
            to_device(x, cache.device)
            for x in (
                pages,
                firsts,
                table,
                owners,
                cache.shared + ranks * PAGE_TOKENS,
                last % PAGE_TOKENS,
                last + cache.shared,
            )
        )
        self.last_pages = self.table[:, -1]

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        keys, values = self.cache.layers[self._layer]
        self._layer += 1
        keys.pages[self.last_pages, :, self.offsets] = inputs.key
        values.pages[self.last_pages, :, self.offsets] = inputs.value
        (count, heads, _), used, modifier = inputs.key.shape, len(self.owners), inputs.modifier
        hidden_own, hidden_shared = self._hidden(inputs.rule)
        query = inputs.query.unflatten(1, (heads, -1))  # [requests, key heads, query heads of each, width]

        own = modifier.scores(_products(query[self.owners], keys.pages[:used])).masked_fill_(hidden_own, -torch.inf)
        # These scores have a row for each request already: the shared prefix's, and any sinks.
        rest = own.new_empty(*query.shape[:3], 0)
        if self.cache.shared:
            products = _products(query.transpose(0, 1).flatten(1, 2), keys.shared).unflatten(1, (count, -1))
            rest = modifier.scores(products.transpose(0, 1)).masked_fill_(hidden_shared, -torch.inf)
        if modifier.sinks is not None:
            rest = torch.cat([rest, modifier.sinks.float().view(heads, -1, 1).expand(count, -1, -1, -1)], 3)

        peak = torch.cat([own.amax(3)[self.table].permute(0, 2, 3, 1), rest], 3).amax(3, keepdim=True)
        own, rest = own.sub_(peak[self.owners]).exp_(), rest.sub_(peak).exp_()
        total = self._sum_by_owner(own.sum(3, keepdim=True)) + rest.sum(3, keepdim=True)
        output = self._sum_by_owner(own.div_(total[self.owners]).to(query.dtype) @ values.pages[:used])
        if self.cache.shared:
            weights = rest.div_(total)[..., : self.cache.shared].to(query.dtype)
            output += torch.einsum("bhgk,hkw->bhgw", weights, values.shared)
        return output.flatten(1, 2), None

    def _sum_by_owner(self, by_page: Tensor) -> Tensor:
        summed = functional.embedding_bag(self.pages, by_page.flatten(1), self.firsts, mode="sum")
        return summed.unflatten(1, by_page.shape[1:])

    def _hidden(self, rule: MaskRule) -> tuple[Tensor, Tensor]:
        """Says which keys of each page, and of the shared prefix, the queries can't see."""
        if rule not in self._masks:
            now, device = self.positions[:, None], self.cache.device
            in_pages = self.starts[:, None] + torch.arange(PAGE_TOKENS, device=device)
            own = (in_pages <= now[self.owners]) & rule.allows(now[self.owners], in_pages)
            shared = rule.allows(now, torch.arange(self.cache.shared, device=device)[None])
            self._masks[rule] = ~own[:, None, None], ~shared[:, None, None]
        return self._masks[rule]


def _products(query: Tensor, key: Tensor) -> Tensor:
    """Returns query-key products in fp32, since some models' are in the thousands."""
    if query.is_cpu or query.dtype == torch.float32:  # only CUDA gives fp32 results from 16-bit inputs
        return query.float() @ key.float().mT
    products = torch.bmm(query.flatten(0, -3), key.flatten(0, -3).mT, out_dtype=torch.float32)
    return products.unflatten(0, query.shape[:-2])
