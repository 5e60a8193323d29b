"""Writing many answers at once. As one ends a waiting prompt takes its place, so the batch stays full."""

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from retort.engine.engine import Runner
from retort.engine.kv_cache import KVCache
from retort.engine.packing import Ids, Tree, group, shared_by_all
from retort.engine.sampling import Sampling

MOST_ANSWERS = {"cpu": 64, "cuda": 256}  # at once; more are no faster
USUAL_ANSWER = 128  # tokens; only for telling which prompts are of a like length


@dataclass
class Draft:
    index: int
    prompt: Ids
    limit: int
    sampling: Sampling
    ids: list[int] = field(default_factory=list)
    started: float = 0

    def next_token(self, logits: Tensor) -> Tensor:
        return self.sampling.draw(logits, len(self.ids)) if self.sampling.temperature else logits.argmax()


class Decoder:
    def __init__(self, runner: Runner, stops: Collection[int], pack_tokens: int, cache_tokens: int) -> None:
        self.runner, self.stops, self.pack_tokens, self.cache_tokens = runner, stops, pack_tokens, cache_tokens

    @torch.no_grad()
    def finish(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        self.runner.model.eval()
        if not self.runner.fast:
            yield from map(self._stock, drafts)
            return
        for band in _bands(drafts):
            yield from self._finish_band(band)

    def _finish_band(self, band: Sequence[Draft]) -> Iterator[Draft]:
        # Every prompt keeps a token of its own, whose output is the answer's first.
        shared = min(shared_by_all([draft.prompt for draft in band]), len(band[-1].prompt) - 1)
        room = max(len(draft.prompt) + draft.limit for draft in band) - shared + KVCache.GROWTH
        slots = max(1, min(len(band), MOST_ANSWERS[self.runner.device.kind], self.cache_tokens // room))
        cache = KVCache(slots, shared, torch.device(self.runner.device.place))
        waiting = deque(band)
        live: list[Draft] = []  # in the cache's order
        while waiting or live:
            free = slots - len(live)
            # A pass over prompts holds up the others, so it waits for several.
            if waiting and free >= min(len(waiting), max(1, slots // 8)):
                live += self._begin([waiting.popleft() for _ in range(min(free, len(waiting)))], cache)
            else:
                last = self.runner.tensor(np.array([draft.ids[-1] for draft in live]))
                with self.runner.precision():
                    self._extend(live, self.runner.hidden_states(last, cache.begin_step(), cache))
            for slot in reversed(range(len(live))):
                if live[slot].ids[-1] in self.stops or len(live[slot].ids) >= live[slot].limit:
                    cache.release(slot)
                    live[slot], live[-1] = live[-1], live[slot]
                    yield live.pop()

    def _begin(self, drafts: Sequence[Draft], cache: KVCache) -> Iterator[Draft]:
        runner = self.runner
        for members in group([draft.prompt for draft in drafts], self.pack_tokens):
            chosen, started = [drafts[member] for member in members], time.perf_counter()
            tree = Tree.of([draft.prompt for draft in chosen])
            known = cache.begin_prompts(tree)
            with runner.precision():
                hidden = runner.hidden_states(
                    runner.tensor(tree.ids[known:]), runner.tensor(tree.positions[known:]), cache
                )
                self._extend(chosen, hidden[runner.tensor(np.array([path[-1] - known for path in tree.paths]))])
            for draft in chosen:
                draft.started = started
                yield draft

    def _extend(self, drafts: Sequence[Draft], hidden: Tensor) -> None:
        for rows in self.runner.head.chunks(hidden):
            logits = self.runner.head.logits(hidden[rows])
            if any(draft.sampling.temperature for draft in drafts[rows]):
                tokens = torch.stack([draft.next_token(row) for draft, row in zip(drafts[rows], logits, strict=True)])
            else:
                tokens = logits.argmax(-1)
            for draft, token in zip(drafts[rows], tokens.tolist(), strict=True):
                draft.ids.append(token)

    def _stock(self, draft: Draft) -> Draft:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            draft.ids.append(int(draft.next_token(logits[0])))
            return torch.nn.functional.one_hot(torch.tensor(draft.ids[-1:]), logits.shape[1]).to(logits)

        prompt, draft.started = self.runner.tensor(draft.prompt.astype(np.int64))[None], time.perf_counter()
        with self.runner.precision(), self.runner.on_path():
            output = self.runner.model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=draft.limit,
                logits_processor=[choose],
            )
        draft.ids = output[0, len(draft.prompt) :].tolist()
        return draft


def _bands(drafts: Sequence[Draft]) -> Iterator[list[Draft]]:
    """Longest first, and cut where lengths halve, since every answer attends over as many keys as the longest has."""
    band: list[Draft] = []
    for draft in sorted(drafts, key=lambda draft: (-len(draft.prompt), draft.prompt.tobytes())):
        if band and 2 * (len(draft.prompt) + USUAL_ANSWER) < len(band[0].prompt) + USUAL_ANSWER:
            yield band
            band = []
        band.append(draft)
    if band:
        yield band
