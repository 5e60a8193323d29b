"""Which examples each update learns from. Step n is a pure function of the data, the seed and n."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from fairness.groups import interleaved
from retort.config.schema import TrainConfig
from retort.engine.packing import Indices, distinct_tokens
from retort.engine.step import Step
from retort.errors import InputError
from retort.example import Example
from retort.io.files import digest
from retort.tokenization.encoder import Encoded

SAMPLED_STEPS = 4
EPOCHS = 2
# Labels go on improving for longer than free text does, but a large set needs no more passes.
LABEL_EPOCHS, LABEL_EXAMPLES = 5, 50_000


@dataclass(frozen=True)
class Mix:
    """What goes into Steps besides a plain shuffle of the task's rows."""

    replay: Sequence[Encoded] = ()
    ratio: float = 0
    groups: Sequence[str] | None = None  # of the task's rows, to be spread evenly
    balance: bool = False
    weights: NDArray[np.float64] | None = None  # of the task's rows


class Steps(Sequence[Step]):
    """Each epoch shuffles every example anew; its last Step may be smaller. Indexed from 0."""

    def __init__(
        self,
        examples: Sequence[Encoded],
        config: TrainConfig,
        seed: int,
        mix: Mix = Mix(),
        rows: Sequence[Example] = (),
    ) -> None:
        """`rows` are what the examples were encoded from."""
        self.rows = rows
        self.examples, self.batch_size, self.seed, self.mix = examples, config.batch_size, seed, mix
        most = math.ceil(len(examples) / (1 - mix.ratio)) + 1
        self.per_epoch = bisect_left(range(most), len(examples), key=self._task_before)
        self._count = config.max_steps or math.ceil((config.epochs or EPOCHS) * self.per_epoch)
        self._order = lru_cache(maxsize=1)(self._task_order)
        if mix.replay and all(len(step.examples) == len(step.indices) for step in self):
            raise InputError(f"replay.ratio={mix.ratio:g} puts no general row into so short a run. Raise it.")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Step:  # type: ignore[override]
        if not 0 <= index < len(self):
            raise IndexError(index)
        epoch, place = divmod(index, self.per_epoch)
        chosen = self._order(epoch)[self._task_before(place) : self._task_before(place + 1)].tolist()
        task = [self.examples[row] for row in chosen]
        if (weights := self.mix.weights) is not None:
            task = [example.scaled(float(weights[row])) for example, row in zip(task, chosen, strict=True)]
        first = epoch * self._replay_before(self.per_epoch) + self._replay_before(place)
        count = self._replay_before(place + 1) - self._replay_before(place)
        count = round(count * len(task) / (self.batch_size - count)) if task else count  # fewer in a last, short Step
        replay = [self._replayed(at) for at in range(first, first + count)]
        rows = [self.rows[row] for row in chosen] if self.rows else []
        return Step(task + _weighed(replay, task), chosen, int(digest([self.seed, index])[:8], 16), rows)

    @cached_property
    def usual_tokens(self) -> float:
        """The mean tokens that the first few Steps compute, with a shared prefix counted once."""
        sample = (self[index].sequences for index in range(min(len(self), SAMPLED_STEPS)))
        return fmean(distinct_tokens([sequence.ids for sequence in sequences]) for sequences in sample)

    def _replay_before(self, place: int) -> int:
        return math.floor(place * self.batch_size * self.mix.ratio + 1e-9)

    def _task_before(self, place: int) -> int:
        return place * self.batch_size - self._replay_before(place)

    def _task_order(self, epoch: int) -> Indices:
        # NumPy promises that this generator, unlike its newer ones, gives the same stream in every release.
        rng, mix = np.random.RandomState([self.seed, epoch]), self.mix
        return interleaved(mix.groups, rng, balance=mix.balance) if mix.groups else rng.permutation(len(self.examples))

    def _replayed(self, at: int) -> Encoded:
        round_, place = divmod(at, len(self.mix.replay))
        return self.mix.replay[_replay_order(len(self.mix.replay), self.seed, round_)[place]]


def epochs_for_labels(rows: int) -> int:
    return max(EPOCHS, min(LABEL_EPOCHS, round(LABEL_EXAMPLES / rows)))


def _weighed(replay: list[Encoded], task: list[Encoded]) -> list[Encoded]:
    """So that the replayed examples' share of the loss is their share of the Step, however long they are."""
    if not replay or not task:
        return replay
    task_tokens, replay_tokens = (Step(rows, [], 0).weight / len(rows) for rows in (task, replay))
    return [row.scaled(task_tokens / replay_tokens) for row in replay]


@lru_cache(maxsize=2)
def _replay_order(count: int, seed: int, round_: int) -> Indices:
    return np.random.RandomState([seed, round_, 1]).permutation(count)
