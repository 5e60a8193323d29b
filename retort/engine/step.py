"""One update's examples, and what a further loss term must do to join in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from retort.engine.engine import Engine
from retort.engine.head import ChunkLoss, cross_entropy
from retort.engine.packing import Pack
from retort.example import Example
from retort.tokenization.encoder import Encoded, TokenSequence


@dataclass(frozen=True)
class Step:
    examples: list[Encoded]
    indices: list[int]  # of its first examples among the training rows; the others are replayed, or counterfactuals
    seed: int  # for dropout
    rows: Sequence[Example] = ()  # that those first examples were encoded from

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for example in self.examples for sequence in example.sequences]

    @property
    def task_sequences(self) -> list[TokenSequence]:
        return [sequence for example in self.examples[: len(self.indices)] for sequence in example.sequences]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def supervised_tokens(self) -> int:
        return sum(example.supervised_tokens for example in self.examples)

    @property
    def weight(self) -> float:
        return sum(float(sequence.weights.sum()) * sequence.scale for sequence in self.sequences)


class Term(Protocol):
    """Its sums over the Packs, divided by the Step's weight, are added to the cross-entropy."""

    added_per_example: int  # at most

    def begin(self, step: Step, engine: Engine) -> Step:
        """Returns the Step, with any examples that the term adds at its end."""

    def for_pack(self, pack: Pack) -> ChunkLoss: ...

    def figures(self) -> dict[str, float]:
        """For metrics.jsonl, over all ranks, once the Step's last Pack is done."""


def loss_with(terms: Sequence[Term]) -> Callable[[Pack], ChunkLoss]:
    """Returns cross-entropy plus these terms, which must have begun the Step."""

    def for_pack(pack: Pack) -> ChunkLoss:
        own, others = cross_entropy(pack), [term.for_pack(pack) for term in terms if pack.members]
        return lambda chunk: sum((other(chunk) for other in others), own(chunk))

    return for_pack


def summed_cross_entropy(passes: Sequence[tuple[Pack, Tensor]], engine: Engine) -> Tensor:
    """Returns the weighted cross-entropy of the Packs that `forward_backward` gave."""
    return -torch.stack([logprobs @ engine.tensor(pack.weights) for pack, logprobs in passes]).sum()
