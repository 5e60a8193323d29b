"""Getting answers from a model."""

import time
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from retort.encoding import Encoder, Thread
from retort.example import Example
from retort.forward import Runner
from retort.kv_cache import KVCache
from retort.packing import Ids, Tree, group, shared_by_all
from retort.replies import Prediction, ReplyReader

# A cached token takes at most about this fraction of the memory of a token in training.
CACHED_TOKENS_PER_PACK_TOKEN = 10


class Generator(Protocol):
    def generate(self, examples: Sequence[Example], max_new_tokens: int) -> Iterator[Prediction]:
        """An answer to each example's prompt, in the order they finish."""


@runtime_checkable
class TokenGenerator(Generator, Protocol):
    """One whose model also takes token ids, as a chat endpoint doesn't."""

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index with its new tokens, the stop token included."""

    def token_losses(self, threads: Sequence[Thread]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Each thread's index with the losses of its supervised tokens."""


class LocalGenerator:
    """Greedy decoding in batches, with each batch's shared prompt computed once."""

    def __init__(self, runner: Runner, encoder: Encoder, pack_tokens: int) -> None:
        self.runner, self.encoder, self.pack_tokens = runner, encoder, pack_tokens
        self.stops = set(runner.causal_lm.generation_config.eos_token_id)
        self.context = getattr(runner.causal_lm.config.get_text_config(), "max_position_embeddings", None)

    def generate(self, examples: Sequence[Example], max_new_tokens: int) -> Iterator[Prediction]:
        prompts = [np.array(self.encoder.prompt_ids(example), dtype=np.int32) for example in examples]
        fitting = [index for index, ids in enumerate(prompts) if not self.context or len(ids) < self.context]
        for index in sorted(set(range(len(prompts))) - set(fitting)):
            yield Prediction.failed(examples[index].id, "the prompt is longer than the model reads")
        reader = ReplyReader(self.encoder)
        for at, ids, seconds in self._timed([prompts[index] for index in fitting], max_new_tokens):
            index, stopped = fitting[at], ids[-1] in self.stops
            text, reasoning, calls = reader.read(examples[index], ids, stopped)
            yield Prediction(
                examples[index].id, text, stopped, len(ids), calls, reasoning, seconds, len(prompts[index])
            )

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        return ((index, ids) for index, ids, _ in self._timed(prompts, max_new_tokens))

    def token_losses(self, threads: Sequence[Thread]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        return self.runner.token_losses(threads, self.pack_tokens)

    def _timed(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int], float]]:
        self.runner.model.eval()
        limits = [min(max_new_tokens, self.context - len(ids)) if self.context else max_new_tokens for ids in prompts]
        batches = self._batches(prompts, max_new_tokens) if self.runner.fast else ([i] for i in range(len(prompts)))
        for batch in batches:
            started = time.perf_counter()
            decode = self._decode if self.runner.fast else self._stock
            for row, ids in decode([prompts[index] for index in batch], [limits[index] for index in batch]):
                yield batch[row], ids, time.perf_counter() - started

    def _batches(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[list[int]]:
        for members in group(prompts, self.pack_tokens):
            chosen = [prompts[index] for index in members]
            own_tokens = max(map(len, chosen)) - shared_by_all(chosen) + max_new_tokens
            size = max(1, self.pack_tokens * CACHED_TOKENS_PER_PACK_TOKEN // own_tokens)
            yield from (members[start : start + size] for start in range(0, len(members), size))

    @torch.no_grad()
    def _decode(self, prompts: Sequence[Ids], limits: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        runner, tree = self.runner, Tree.of(prompts)
        cache = KVCache(tree, shared_by_all(prompts), torch.device(runner.device.place))
        answers: list[list[int]] = [[] for _ in prompts]
        active = list(range(len(prompts)))
        with runner.precision():
            hidden = runner.hidden_states(runner.tensor(tree.ids), runner.tensor(tree.positions), cache)
            hidden = hidden[runner.tensor(np.array([path[-1] for path in tree.paths]))]
            while True:
                tokens = torch.cat([runner.head.logits(hidden[rows]).argmax(-1) for rows in runner.head.chunks(hidden)])
                going = []
                for row, (index, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
                    answers[index].append(token)
                    if token not in self.stops and len(answers[index]) < limits[index]:
                        going.append(row)
                    else:
                        yield index, answers[index]
                if not going:
                    return
                if len(going) < len(active):
                    rows = runner.tensor(np.array(going))
                    cache.keep(rows)
                    tokens, active = tokens[rows], [active[row] for row in going]
                hidden = runner.hidden_states(tokens, cache.begin_step(), cache)

    def _stock(self, prompts: Sequence[Ids], limits: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        (prompt,), (limit,) = prompts, limits
        ids = self.runner.tensor(prompt.astype(np.int64))[None]
        with self.runner.precision(), self.runner.attention():
            output = self.runner.model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit
            )
        yield 0, output[0, len(prompt) :].tolist()
