"""Getting answers from a model."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from retort.encoding import Encoder, TokenSequence
from retort.engine.decoding import Decoder, Draft
from retort.engine.engine import Runner
from retort.engine.packing import Ids
from retort.engine.sampling import GREEDY, Sampling
from retort.example import Example
from retort.memory import cache_tokens
from retort.replies import Prediction, ReplyReader

Samplings = Mapping[str, Sampling] | None  # by the example's id; any other is answered greedily


class Generator(Protocol):
    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        """An answer to each example's prompt, in the order they finish."""


@runtime_checkable
class TokenGenerator(Generator, Protocol):
    """One whose model also takes token ids, as a chat endpoint doesn't."""

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index with its new tokens, the stop token included."""

    def token_losses(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Each sequence's index with the losses of its supervised tokens."""


class LocalGenerator:
    def __init__(self, runner: Runner, encoder: Encoder, pack_tokens: int) -> None:
        self.runner, self.encoder, self.pack_tokens = runner, encoder, pack_tokens
        self.stops = set(runner.causal_lm.generation_config.eos_token_id)
        self.context = getattr(runner.causal_lm.config.get_text_config(), "max_position_embeddings", None)
        self._reader = ReplyReader(encoder)

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        drafts = []
        for index, example in enumerate(examples):
            prompt = np.array(self.encoder.prompt_ids(example), dtype=np.int32)
            if (limit := self._limit(prompt, max_new_tokens)) > 0:
                drafts.append(Draft(index, prompt, limit, (samplings or {}).get(example.id, GREEDY)))
            else:
                yield Prediction.failed(example.id, "the prompt is longer than the model reads")
        for draft in self._finish(drafts):
            example, stopped = examples[draft.index], draft.ids[-1] in self.stops
            text, reasoning, calls = self._reader.read(example, draft.ids, stopped)
            seconds = time.perf_counter() - draft.started
            yield Prediction(example.id, text, stopped, len(draft.ids), calls, reasoning, seconds, len(draft.prompt))

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        drafts = [Draft(index, ids, self._limit(ids, max_new_tokens), GREEDY) for index, ids in enumerate(prompts)]
        return ((draft.index, draft.ids) for draft in self._finish(drafts))

    def token_losses(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        return self.runner.token_losses(sequences, self.pack_tokens)

    def _limit(self, prompt: Ids, max_new_tokens: int) -> int:
        return min(max_new_tokens, self.context - len(prompt)) if self.context else max_new_tokens

    def _finish(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        room = cache_tokens(self.runner.causal_lm.config.get_text_config(), self.runner.device)
        return Decoder(self.runner, self.stops, self.pack_tokens, room).finish(drafts)


def clocked(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    """One that already has its share of the time, from when it was first asked for, keeps that."""
    started = time.perf_counter()
    for prediction in predictions:
        is_new = prediction.share_of_time is None
        yield replace(prediction, share_of_time=time.perf_counter() - started) if is_new else prediction
        started = time.perf_counter()
