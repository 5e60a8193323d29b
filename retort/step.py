"""One update's examples, and what a further loss term must do to join in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from retort.encoding import Encoded, Thread
from retort.example import Example
from retort.forward import Runner
from retort.head import TokenTerm
from retort.packing import Pack


@dataclass(frozen=True)
class Step:
    examples: list[Encoded]
    indices: list[int]  # of its first examples among the training rows; the others are replayed, or twins
    seed: int  # for dropout
    rows: Sequence[Example] = ()  # that those first examples were encoded from

    @property
    def threads(self) -> list[Thread]:
        return [thread for example in self.examples for thread in example.threads]

    @property
    def task_threads(self) -> list[Thread]:
        return [thread for example in self.examples[: len(self.indices)] for thread in example.threads]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.threads))

    @property
    def supervised_tokens(self) -> int:
        return sum(example.supervised_tokens for example in self.examples)

    @property
    def weight(self) -> float:
        return sum(float(thread.weights.sum()) * thread.scale for thread in self.threads)


class Term(Protocol):
    """Its sums over the Packs, divided by the Step's weight, are added to the cross-entropy."""

    def begin(self, step: Step, runner: Runner, pack_tokens: int) -> Step:
        """It may add examples to the Step's end."""

    def for_pack(self, pack: Pack) -> TokenTerm: ...

    def figures(self) -> dict[str, float]:
        """For metrics.jsonl, over all ranks, once the Step's last Pack is done."""
