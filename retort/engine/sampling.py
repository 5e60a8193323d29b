"""Choosing the next token. A sample depends on its own seed alone, not on the answers being written beside it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from retort.engine.packing import Ids


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0  # greedy
    top_p: float = 1
    seed: int = 0


GREEDY = Sampling()


@dataclass(eq=False)
class Request:
    """A prompt to continue by at most `limit` tokens, and what has been written for it so far."""

    index: int
    prompt: Ids
    limit: int
    sampling: Sampling = GREEDY
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the model's own, before temperature, top-p and `allowed`
    started: float = 0
    allowed: Mapping[tuple[int, ...], Sequence[int]] | None = None  # the tokens that may follow each start of an answer

    @property
    def tokens(self) -> Ids:
        return np.concatenate([self.prompt, np.array(self.ids, np.int32)])


def extend(requests: Sequence[Request], logits: Tensor) -> None:
    """Adds a token to each request, from its row of the logits. It waits for the device once."""
    own, logits = logits, _allowed_only(requests, logits)
    tokens = logits.argmax(-1)
    if any(request.sampling.temperature for request in requests):
        settings = [
            (r.sampling.temperature, r.sampling.top_p, random.Random(f"{r.sampling.seed} {len(r.ids)}").random())
            for r in requests
        ]
        temperature, top_p, point = torch.tensor(settings, dtype=torch.float64).to(logits.device, non_blocking=True).T
        probabilities = (logits.double() / temperature.where(temperature > 0, 1)[:, None]).softmax(-1)
        if any(request.sampling.top_p < 1 for request in requests):
            _keep_nucleus(probabilities, top_p)
        running = probabilities.cumsum_(-1)
        drawn = torch.searchsorted(running, (running[:, -1] * point)[:, None], right=True)[:, 0]
        tokens = drawn.clamp(max=logits.shape[1] - 1).where(temperature > 0, tokens)
    logprobs = own.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    for request, token, logprob in zip(
        requests, *torch.stack([tokens.double(), logprobs.double()]).tolist(), strict=True
    ):
        request.ids.append(int(token))
        request.logprobs.append(logprob)


def _allowed_only(requests: Sequence[Request], logits: Tensor) -> Tensor:
    if not any(request.allowed for request in requests):
        return logits
    is_barred = np.zeros(logits.shape, bool)
    for row, request in zip(is_barred, requests, strict=True):
        if request.allowed:
            row[:] = True
            row[request.allowed[tuple(request.ids)]] = False
    return logits.masked_fill(torch.from_numpy(is_barred).to(logits.device, non_blocking=True), -torch.inf)


def _keep_nucleus(probabilities: Tensor, top_p: Tensor) -> None:
    """Zeroes all but each row's likeliest tokens, the fewest whose probabilities add up to its top_p."""
    ranked = probabilities.sort(descending=True).values
    kept = (ranked.cumsum(-1).sub_(ranked) < top_p.where(top_p < 1, 2)[:, None]).sum(-1, keepdim=True)
    probabilities.mul_(probabilities >= ranked.gather(1, kept - 1))
