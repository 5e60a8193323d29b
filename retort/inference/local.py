"""Getting answers from a model."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from retort.engine.engine import Engine
from retort.engine.packing import Ids
from retort.engine.sampling import GREEDY, Request, Sampling
from retort.example import Example
from retort.inference.labels import LabelTokens
from retort.io.files import digest
from retort.tokenization.encoder import Encoder, TokenSequence
from retort.tokenization.replies import Prediction, ReplyReader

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
    def __init__(self, engine: Engine, encoder: Encoder, labels: Sequence[str] = ()) -> None:
        """With `labels`, every answer is one of them."""
        self.engine, self.encoder = engine, encoder
        self._allowed = LabelTokens(encoder, labels).following
        self.stops = set(engine.causal_lm.generation_config.eos_token_id)
        self.context = getattr(engine.causal_lm.config.get_text_config(), "max_position_embeddings", None)
        self._reader = ReplyReader(encoder)

    def generate(
        self, examples: Sequence[Example], max_new_tokens: int, samplings: Samplings = None
    ) -> Iterator[Prediction]:
        requests = []
        for index, example in enumerate(examples):
            prompt = np.array(self.encoder.prompt_ids(example), dtype=np.int32)
            if (limit := self._limit(prompt, max_new_tokens)) > 0:
                sampling = (samplings or {}).get(example.id, GREEDY)
                requests.append(Request(index, prompt, limit, sampling, allowed=self._allowed))
            else:
                yield Prediction.failed(example.id, "the prompt is longer than the model reads")
        for request in self.engine.sample(requests):
            example, stopped = examples[request.index], request.ids[-1] in self.stops
            text, reasoning, calls = self._reader.read(example, request.ids, stopped)
            seconds = time.perf_counter() - request.started
            answer = Prediction(
                example.id, text, stopped, len(request.ids), calls, reasoning, seconds, len(request.prompt)
            )
            yield replace(answer, confidence=math.exp(sum(request.logprobs))) if stopped else answer

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        requests = [Request(index, ids, self._limit(ids, max_new_tokens), GREEDY) for index, ids in enumerate(prompts)]
        return ((request.index, request.ids) for request in self.engine.sample(requests))

    def token_losses(self, sequences: Sequence[TokenSequence]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        return ((index, -logprobs) for index, logprobs in self.engine.logprobs(sequences))

    def _limit(self, prompt: Ids, max_new_tokens: int) -> int:
        return min(max_new_tokens, self.context - len(prompt)) if self.context else max_new_tokens


def prompt_key(example: Example) -> str:
    return digest([example.prompt, example.tools, example.is_sent_as_written])


def answer_each(
    generator: Generator, examples: Sequence[Example], limit: int, on_answer: Callable[[Prediction, int], object]
) -> list[Prediction]:
    """Returns the greedy answers in the examples' order. A prompt that recurs is asked once.

    `on_answer` gets each answer as it comes, with the number of examples that asked for it.
    """
    keys = list(map(prompt_key, examples))
    distinct = {key: replace(example, id=key) for key, example in zip(keys, examples, strict=True)}
    answers, askers = {}, Counter(keys)
    for answer in clocked(generator.generate(list(distinct.values()), limit)) if distinct else ():
        answers[answer.id] = answer
        on_answer(answer, askers[answer.id])
    return [answers[key] for key in keys]


def clocked(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    """One that already has its share of the time, from when it was first asked for, keeps that."""
    started = time.perf_counter()
    for prediction in predictions:
        is_new = prediction.share_of_time is None
        yield replace(prediction, share_of_time=time.perf_counter() - started) if is_new else prediction
        started = time.perf_counter()
