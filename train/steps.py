"""Which examples each update learns from. Step n is a pure function of the data, the seed and n."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from retort.config import TrainConfig
from retort.encoding import Encoded
from retort.files import digest
from retort.packing import Indices
from retort.step import Step


class Steps:
    """Each epoch shuffles every example anew; its last Step may be smaller. Indexed from 0."""

    def __init__(self, examples: Sequence[Encoded], config: TrainConfig, seed: int) -> None:
        self.examples, self.batch_size, self.seed = examples, config.batch_size, seed
        self.per_epoch = math.ceil(len(examples) / config.batch_size)
        self._count = config.max_steps or math.ceil(config.epochs * self.per_epoch)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Step:
        if not 0 <= index < len(self):
            raise IndexError(index)
        epoch, place = divmod(index, self.per_epoch)
        chosen = _shuffled(len(self.examples), self.seed, epoch)[place * self.batch_size :][: self.batch_size]
        return Step([self.examples[i] for i in chosen], chosen.tolist(), seed=int(digest([self.seed, index])[:8], 16))


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> Indices:
    # NumPy promises that this generator, unlike its newer ones, gives the same stream in every release.
    return np.random.RandomState([seed, epoch]).permutation(count)
