"""Getting answers from a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from retort.encoding import Encoder
from retort.example import Example
from retort.forward import Runner
from retort.kv_cache import KVCache
from retort.packing import Ids, Tree, group, shared_lengths

# A cached token takes at most about this fraction of the memory of a token in training.
CACHED_TOKENS_PER_PACK_TOKEN = 10


@dataclass(frozen=True)
class Prediction:
    id: str
    text: str
    stopped: bool  # by itself, not at the token limit
    tokens: int


class Generator(Protocol):
    def generate(self, examples: Sequence[Example], max_new_tokens: int) -> Iterator[Prediction]:
        """An answer to each example's prompt, in the order they finish."""


class LocalGenerator:
    """Greedy decoding in batches, with each batch's shared prompt computed once."""

    def __init__(self, runner: Runner, encoder: Encoder, pack_tokens: int) -> None:
        self.runner, self.encoder, self.pack_tokens = runner, encoder, pack_tokens
        self.stops = set(runner.causal_lm.generation_config.eos_token_id)
        self.context = getattr(runner.causal_lm.config.get_text_config(), "max_position_embeddings", None)

    def generate(self, examples: Sequence[Example], max_new_tokens: int) -> Iterator[Prediction]:
        prompts = [np.array(self.encoder.prompt_ids(example), dtype=np.int32) for example in examples]
        for index, ids in self.continue_prompts(prompts, max_new_tokens):
            stopped = ids[-1] in self.stops
            text = self.encoder.visible(self.encoder.decode(ids[:-1] if stopped else ids))
            yield Prediction(examples[index].id, text, stopped, len(ids))

    def continue_prompts(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index with its new tokens, the stop token included."""
        self.runner.model.eval()
        limits = [min(max_new_tokens, self.context - len(ids)) if self.context else max_new_tokens for ids in prompts]
        if not self.runner.fast:
            yield from enumerate(map(self._stock, prompts, limits))
            return
        for batch in self._batches(prompts, max_new_tokens):
            answers = self._decode([prompts[index] for index in batch], [limits[index] for index in batch])
            yield from zip(batch, answers, strict=True)

    def _batches(self, prompts: Sequence[Ids], max_new_tokens: int) -> Iterator[list[int]]:
        for members in group(prompts, self.pack_tokens):
            chosen = [prompts[index] for index in members]
            own_tokens = max(map(len, chosen)) - _shared_by_all(chosen) + max_new_tokens
            size = max(1, self.pack_tokens * CACHED_TOKENS_PER_PACK_TOKEN // own_tokens)
            yield from (members[start : start + size] for start in range(0, len(members), size))

    @torch.no_grad()
    def _decode(self, prompts: Sequence[Ids], limits: Sequence[int]) -> list[list[int]]:
        runner, tree = self.runner, Tree.of(prompts)
        cache = KVCache(tree, _shared_by_all(prompts), torch.device(runner.device.place))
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
                if not going:
                    return answers
                if len(going) < len(active):
                    rows = runner.tensor(np.array(going))
                    cache.keep(rows)
                    tokens, active = tokens[rows], [active[row] for row in going]
                hidden = runner.hidden_states(tokens, cache.begin_step(), cache)

    def _stock(self, prompt: Ids, limit: int) -> list[int]:
        ids = self.runner.tensor(prompt.astype(np.int64))[None]
        with self.runner.precision(), self.runner.attention():
            output = self.runner.model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit
            )
        return list(output[0, len(prompt) :].tolist())


def _shared_by_all(prompts: Sequence[Ids]) -> int:
    return min(shared_lengths(prompts)[1:], default=0)
