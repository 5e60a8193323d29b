"""The passes that the start-up check makes with each engine, and the quantities that it takes from them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retort.engine.decoding import Decoder
from retort.engine.engine import Engine
from retort.engine.fast import FastEngine, Speedup
from retort.engine.head import cross_entropy
from retort.engine.packing import Ids, Pack, in_order
from retort.engine.padded import PaddedEngine
from retort.engine.sampling import Request
from retort.tokenization.encoder import TokenSequence

# Of the pieces that get logits and a backward pass. The longer one spans several of a kernel's tiles.
SHORT_PIECE, LONG_PIECE, SUPERVISED_TOKENS = 40, 320, 12
HIDDEN, CACHED = "hidden states", "hidden states in generation"
LOGPROBS, GRADIENTS = "log-probabilities", "gradients"
# Each quantity is a matrix with a row for each position, or a list with a tensor for each trained weight.
Quantities = dict[str, Any]


class Probes:
    """The shortest and the longest sequence for hidden states, and pieces for all that takes more memory."""

    def __init__(self, sequences: Sequence[Ids]) -> None:
        by_length = sorted(sequences, key=len)
        shortest, middle, longest = by_length[0], by_length[len(by_length) // 2], by_length[-1]
        half = SHORT_PIECE // 2
        # A sequence's two ends keep a shared prefix and a difference. The last piece shares nothing, to show a leak.
        pieces = [np.concatenate([ids[:half], ids[half:][-half:]]) for ids in (shortest, middle)]
        pieces += [np.concatenate([longest[:half], longest[half:][half - LONG_PIECE :]]), longest[-half:]]
        self.pieces = [_supervised(ids, SUPERVISED_TOKENS) for ids in pieces]
        whole = [shortest, longest, *pieces]
        self.pack = Pack.of([_supervised(ids, len(ids)) for ids in whole], in_order(whole)[0])
        # For generation, each sequence but the last piece is a prompt and a few given tokens. These are their rows.
        ends = np.cumsum([sequence.supervised_tokens for sequence in self.pack.sequences])
        self.answers = [
            (whole[member], np.arange(end - min(3 + member % 3, len(whole[member]) - 1), end))
            for member, end in zip(self.pack.members, ends, strict=True)
            if member < len(whole) - 1
        ]

    def measure(self, engine: Engine) -> Quantities:
        with engine.alone():
            with engine.mode(training=False):
                found: Quantities = {HIDDEN: engine.hidden_states(self.pack)}
                if not isinstance(engine, FastEngine):
                    found[CACHED] = found[HIDDEN][engine.tensor(np.concatenate([rows for _, rows in self.answers]))]
                elif Speedup.KV_CACHE in engine.speedups:
                    found[CACHED] = _generated_states(engine, [(ids, len(rows)) for ids, rows in self.answers])
                if not _trained(engine):
                    by_piece = dict(engine.logprobs(self.pieces))
                    return found | {
                        LOGPROBS: [engine.tensor(np.concatenate([by_piece[at] for at in sorted(by_piece)]))]
                    }
            with engine.mode(training=True), _without_dropout(engine.model):
                return found | self._backward(engine)

    def try_dropout(self, engine: FastEngine) -> None:
        """Layers with dropout get a graph of their own, whose results can't be compared. It must at least run."""
        if Speedup.COMPILED_LAYERS in engine.speedups and _trained(engine) and _with_dropout(engine.model):
            with engine.alone():
                self._backward(engine)

    def _backward(self, engine: Engine) -> Quantities:
        passes = engine.forward_backward(self.pieces, cross_entropy, lambda loss: (loss / SUPERVISED_TOKENS).backward())
        by_piece: dict[int, Tensor] = {}
        for pack, logprobs in passes:
            counts = [sequence.supervised_tokens for sequence in pack.sequences]
            by_piece.update(zip(pack.members, logprobs.split(counts), strict=True))
        engine.release_gathered()
        gradients = [local_shard(torch.zeros_like(p) if p.grad is None else p.grad) for p in _trained(engine)]
        return {LOGPROBS: [torch.cat([by_piece[at] for at in sorted(by_piece)])], GRADIENTS: gradients}


def _generated_states(engine: FastEngine, answers: Sequence[tuple[Ids, int]]) -> Tensor:
    """Takes each sequence with the count of its last tokens to write, and returns the states that predict those.

    It writes the given tokens instead of choosing them, so that the reference's hidden states are the expected ones.
    """
    requests = [Request(at, ids[:-count], count) for at, (ids, count) in enumerate(answers)]
    found = [list[Tensor]() for _ in answers]

    def add(open_requests: Sequence[Request], hidden: Tensor) -> None:
        for request, state in zip(open_requests, hidden, strict=True):
            found[request.index].append(state)
            request.ids.append(int(answers[request.index][0][len(request.tokens)]))

    if isinstance(engine, PaddedEngine):
        last: list[Tensor] = []
        with engine.decoder.register_forward_hook(lambda _, __, output: last.append(output[0][:, -1])):
            engine.generate(requests, (), lambda some, _: add(some, last.pop()[[request.index for request in some]]))
    else:
        list(_GivenTokens(engine, add).run(requests))
    return torch.stack([state for states in found for state in states])


class _GivenTokens(Decoder):
    def __init__(self, engine: FastEngine, add: Callable[[Sequence[Request], Tensor], None]) -> None:
        super().__init__(engine, stops=(), most_answers=3, cache_tokens=2**30)  # so that some prompts have to wait
        self.add = add

    def extend(self, requests: Sequence[Request], hidden: Tensor) -> None:
        self.add(requests, hidden)


def _supervised(ids: Ids, last: int) -> TokenSequence:
    return TokenSequence(ids, (np.arange(len(ids)) >= max(1, len(ids) - last)).astype(np.float32))


def _trained(engine: Engine) -> list[nn.Parameter]:
    return [parameter for parameter in engine.model.parameters() if parameter.requires_grad]


def local_shard(tensor: Any) -> Tensor:
    """Returns this rank's shard of a sharded tensor, or else the tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _with_dropout(model: nn.Module) -> list[nn.Module]:
    def has_dropout(module: nn.Module) -> bool:
        rates = (
            value
            for name, value in vars(module).items()
            if "dropout" in name or "jitter" in name or "layerdrop" in name
        )
        return (
            module.p > 0 if isinstance(module, nn.Dropout) else any(isinstance(rate, float) and rate for rate in rates)
        )

    return list(filter(has_dropout, model.modules()))


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Leaves the other modules in train mode, so that the graph that is checked is the one that will train."""
    modules = _with_dropout(model)
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True
