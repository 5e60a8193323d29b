"""Continuous batching: as answers end, waiting prompts take their places, so the batch stays full."""

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from retort.engine.attention import AttentionBackend
from retort.engine.head import Head
from retort.engine.kv_cache import PAGE_TOKENS, DecodeStep, KVCache, Prefill
from retort.engine.packing import Indices, Tree, group, shared_by_all
from retort.engine.sampling import Request, extend

MOST_ANSWERS = {"cpu": 64, "cuda": 256}  # at once; more are no faster


class PackedModel(Protocol):
    """What the decoder needs of an engine."""

    head: Head
    place: torch.device
    pack_tokens: int

    def attention_over(self, tree: Tree) -> AttentionBackend: ...

    def run_row(self, ids: Indices, positions: Indices, backend: AttentionBackend) -> Tensor: ...

    def logits(self, states: Tensor) -> Tensor: ...


class Decoder:
    """Admits as many requests as the cache has pages for now. If those run out, the newest go back to waiting."""

    def __init__(self, model: PackedModel, stops: Collection[int], most_answers: int, cache_tokens: int) -> None:
        self.model, self.stops, self.most_answers, self.cache_tokens = model, stops, most_answers, cache_tokens

    def run(self, requests: Sequence[Request]) -> Iterator[Request]:
        """Yields each request as it ends."""
        # In prefix order, the prompts of one pass share the most.
        waiting = deque(sorted(requests, key=lambda request: request.prompt.tobytes()))
        prompts = [request.prompt for request in waiting]
        # Every prompt keeps a token of its own, whose output is the answer's first.
        shared = min(shared_by_all(prompts), min(map(len, prompts), default=1) - 1)
        cache = KVCache(shared, (self.cache_tokens - shared) // PAGE_TOKENS, self.model.place)
        while waiting or cache.tables:
            if admitted := admit(waiting, cache, self.most_answers):
                self._prefill(admitted, cache)
            else:
                while len(cache.tables) > 1 and sum(map(cache.missing_pages, cache.tables)) > cache.spare_pages:
                    waiting.appendleft(next(reversed(cache.tables)))
                    cache.release(waiting[0])
                self._decode(list(cache.tables), cache)
            for request in [r for r in cache.tables if r.ids[-1] in self.stops or len(r.ids) >= r.limit]:
                cache.release(request)
                yield request

    def extend(self, requests: Sequence[Request], hidden: Tensor) -> None:
        """Adds a token to each request, from the hidden state of its last one."""
        for rows in self.model.head.chunks(hidden):
            extend(requests[rows], self.model.logits(hidden[rows]))

    @torch.no_grad()
    def _prefill(self, requests: Sequence[Request], cache: KVCache) -> None:
        model, tokens = self.model, [request.tokens for request in requests]
        for members in group(tokens, model.pack_tokens):
            chosen, tree = [requests[at] for at in members], Tree.of([tokens[at] for at in members])
            for request in chosen:
                request.started = request.started or time.perf_counter()
            prefill = Prefill(cache, chosen, tree, model.attention_over(tree))
            hidden = model.run_row(tree.ids[prefill.skipped :], tree.positions[prefill.skipped :], prefill)
            self.extend(chosen, hidden[[int(path[-1]) - prefill.skipped for path in tree.paths]])

    @torch.no_grad()
    def _decode(self, requests: Sequence[Request], cache: KVCache) -> None:
        ids = np.array([request.ids[-1] for request in requests])
        positions = np.array([len(request.prompt) + len(request.ids) - 1 for request in requests])
        self.extend(requests, self.model.run_row(ids, positions, DecodeStep(cache, requests)))


def admit(waiting: deque[Request], cache: KVCache, most_answers: int) -> list[Request]:
    """Takes the next requests that fit with a page each to grow into.

    A pass over prompts holds up the other answers, so it takes none until several fit.
    """
    live, count = len(cache.tables), 0
    spare = cache.spare_pages - live
    while count < min(len(waiting), most_answers - live):
        spare -= cache.missing_pages(waiting[count]) + 1
        if spare < 0 and live + count:
            break
        count += 1
    return [waiting.popleft() for _ in range(count)] if count >= min(len(waiting), live // 8) else []
