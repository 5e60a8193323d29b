"""Padded batches, for models whose layers would mix the examples of one row: recurrent and convolutional ones."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from retort.engine.fast import FastEngine, Speedup
from retort.engine.packing import Pack, packs_for_rank
from retort.engine.sampling import Request
from retort.model.device import release_memory
from retort.tokenization.encoder import TokenSequence

MOST_ANSWERS = 64  # at once; a batch runs until its longest answer ends
PROMPT_PACKS = 8  # a batch's prompts may fill so many Packs, since nothing is kept for a backward pass


class PaddedEngine(FastEngine):
    """Gives each sequence of a Pack its own row. Attention is the model's own; the head and fused layers are ours."""

    @staticmethod
    def like(engine: FastEngine) -> "PaddedEngine":
        speedups = engine.speedups - {Speedup.ATTENTION_KERNEL, Speedup.COMPILED_LAYERS}
        return PaddedEngine(engine.model, engine.device, speedups, **engine.options)

    def packs(self, sequences: Sequence[TokenSequence]) -> list[Pack]:
        return packs_for_rank(sequences, self.pack_tokens, self.group.rank, self.group.size, padded=True)

    def computed_tokens(self, pack: Pack) -> int:
        return len(pack.sequences) * (max(map(len, pack.sequences)) - 1)

    def _states(self, pack: Pack) -> Tensor:
        # No token reads what follows it, so padding on the right needs no mask.
        ids = np.zeros((len(pack.sequences), max(map(len, pack.sequences)) - 1), np.int64)
        supervised = np.zeros(ids.shape, bool)
        for row, sequence in enumerate(pack.sequences):
            ids[row, : len(sequence) - 1] = sequence.ids[:-1]
            supervised[row, : len(sequence) - 1] = sequence.weights[1:] != 0
        hidden: Tensor = self.decoder(input_ids=self.tensor(ids), use_cache=False).last_hidden_state
        return hidden.flatten(0, 1)[self.tensor(np.flatnonzero(supervised))]

    _hidden_states = _states

    def _running(self, pack: Pack) -> AbstractContextManager[None]:
        return self._overriding(self._layer_overrides(0))

    def _sample(self, requests: Sequence[Request]) -> Iterator[Request]:
        waiting = sorted(requests, key=lambda request: -len(request.prompt))
        most = MOST_ANSWERS if Speedup.KV_CACHE in self.speedups else 1
        while waiting:
            count = max(1, min(most, len(waiting), PROMPT_PACKS * self.pack_tokens // len(waiting[0].prompt)))
            if self._fits(waiting[:count]):
                yield from waiting[:count]
                del waiting[:count]
            else:
                most = count // 2
                release_memory()

    def _fits(self, requests: Sequence[Request]) -> bool:
        """Writes these answers, or leaves them unwritten if a smaller batch is needed."""
        try:
            self.generate(requests, self.stops)
        except torch.OutOfMemoryError:
            if len(requests) == 1 or self.is_sharded:
                raise
            for request in requests:
                del request.ids[:], request.logprobs[:]
            return False
        return True
