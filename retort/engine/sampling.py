"""Choosing the next token. A sample depends on its own seed alone, not on the answers being written beside it."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0  # greedy
    top_p: float = 1
    seed: int = 0

    def draw(self, logits: Tensor, step: int) -> Tensor:
        chances = (logits.double() / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked = chances.sort(descending=True).values
            least = ranked[(ranked.cumsum(0) - ranked < self.top_p).sum() - 1]
            chances = chances * (chances >= least)
        running = chances.cumsum(0)
        point = running[-1] * random.Random(f"{self.seed} {step}").random()
        return torch.searchsorted(running, point, right=True).clamp(max=len(running) - 1)


GREEDY = Sampling()
