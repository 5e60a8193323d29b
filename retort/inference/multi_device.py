"""A local model on several devices: each rank loads all of it, and takes every n-th prompt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from retort.distributed import process_group
from retort.engine.packing import Ids
from retort.example import Example
from retort.inference.local import LocalGenerator, Samplings
from retort.tokenization.encoder import TokenSequence
from retort.tokenization.replies import Prediction

Loader = Callable[[], AbstractContextManager[LocalGenerator]]


@contextmanager
def on_every_rank(load: Loader) -> Iterator["SharedGenerator"]:
    ranks = process_group.current()
    with ranks.commanding(_assist, load), ExitStack() as stack:
        yield SharedGenerator(ranks.everywhere(lambda: stack.enter_context(load())))
        ranks.broadcast(lambda: None)


class SharedGenerator:
    def __init__(self, own: LocalGenerator) -> None:
        self.own = own

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        return self._ask("generate", examples, max_new_tokens, samplings)

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        return self._ask("continue_prompts", prompts, max_new_tokens)

    def token_losses(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        return self._ask("token_losses", sequences)

    def _ask(self, method: str, items: Sequence[Any], *settings: Any) -> Iterator[Any]:
        ranks = process_group.current()
        request = ranks.broadcast(lambda: (method, list(items), settings))
        yield from ranks.pooled(_own_share(self.own, *request))


def _assist(load: Loader) -> None:
    ranks = process_group.current()
    with ExitStack() as stack:
        own = ranks.everywhere(lambda: stack.enter_context(load()))
        while request := ranks.receive():
            for _ in ranks.pooled(_own_share(own, *request)):
                pass


def _own_share(own: LocalGenerator, method: str, items: Sequence[Any], settings: Sequence[Any]) -> Iterator[Any]:
    ranks = process_group.current()
    if own.engine.device.kind == "cuda":  # this runs in a thread, which starts on the first GPU
        torch.cuda.set_device(own.engine.place)
    for found in getattr(own, method)(items[ranks.rank :: ranks.size], *settings):
        yield found if isinstance(found, Prediction) else (found[0] * ranks.size + ranks.rank, found[1])
