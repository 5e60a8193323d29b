"""What training minimises. The trainer, the checkpoints and the gates know an objective only by this contract."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Protocol

import numpy as np
from torch import Tensor

from retort.engine.engine import Engine
from retort.engine.head import Loss
from retort.engine.packing import Pack
from retort.engine.step import Step, Term, loss_with, summed_cross_entropy
from retort.runs.history import ERROR, LOSS
from retort.tokenization.encoder import Encoded, TokenSequence

TermMaker = Callable[[], AbstractContextManager[Term]]


class Objective(Protocol):
    """It is pickled and sent to every rank, and each of them calls these methods with the same arguments."""

    @property
    def new_tokens(self) -> int:
        """The most tokens that `prepare` samples for an example."""

    def loaded(self) -> AbstractContextManager["Objective"]:
        """Yields the objective with any models that it needs on this rank's device."""

    def most_examples(self, batch_size: int) -> int:
        """Returns the most examples that a prepared Step can hold, for the memory plan."""

    def prepare(self, step: Step, engine: Engine) -> Step:
        """Returns the Step to take. It may sample, make a pass without gradients, or add examples at the end."""

    def loss(self) -> Loss:
        """Returns the loss to differentiate for the prepared Step, as a sum over tokens."""

    def normalizer(self, step: Step) -> float:
        """Returns what the whole Step's loss is divided by."""

    def logged_loss(self, passes: Sequence[tuple[Pack, Tensor]], engine: Engine) -> Tensor:
        """Returns this rank's part of `loss` in metrics.jsonl before it is normalized, from its log-probabilities."""

    def figures(self) -> dict[str, float]:
        """Returns any further figures for metrics.jsonl, once the Step's last Pack is done."""

    def validate(self, rows: Sequence[Encoded], engine: Engine) -> dict[str, float]:
        """Returns `validation_loss` and any further figures, over all ranks. They choose the checkpoint."""

    def row_loss(self, sequences: Sequence[TokenSequence], logprobs: Sequence[float]) -> float:
        """Returns one row's unweighted loss, from its sequences' log-probabilities. NaN means that it has none."""


@dataclass(frozen=True)
class CrossEntropy:
    """The mean cross-entropy of the trained tokens, plus any terms. The terms are logged apart."""

    makers: Sequence[TermMaker] = ()
    terms: Sequence[Term] = ()
    new_tokens: int = 0
    are_labels: bool = False  # a label is right or wrong as a whole, however many tokens it has

    @contextmanager
    def loaded(self) -> Iterator["CrossEntropy"]:
        with ExitStack() as stack:
            yield replace(self, makers=(), terms=[*(stack.enter_context(make()) for make in self.makers), *self.terms])

    def most_examples(self, batch_size: int) -> int:
        return batch_size * (1 + sum(term.added_per_example for term in self.terms))

    def prepare(self, step: Step, engine: Engine) -> Step:
        for term in self.terms:
            step = term.begin(step, engine)
        return step

    def loss(self) -> Loss:
        return loss_with(self.terms)

    def normalizer(self, step: Step) -> float:
        return step.weight

    def logged_loss(self, passes: Sequence[tuple[Pack, Tensor]], engine: Engine) -> Tensor:
        return summed_cross_entropy(passes, engine)

    def figures(self) -> dict[str, float]:
        return {name: value for term in self.terms for name, value in term.figures().items()}

    def validate(self, rows: Sequence[Encoded], engine: Engine) -> dict[str, float]:
        sequences = [sequence for row in rows for sequence in row.sequences]
        own = [float(logprobs.sum()) for _, logprobs in engine.logprobs(sequences)]
        totals = np.concatenate(engine.group.all_gather(lambda: own))
        figures = {LOSS: -float(totals.sum()) / sum(row.supervised_tokens for row in rows)}
        return figures | ({ERROR: 1 - float(np.exp(totals).mean())} if self.are_labels else {})

    def row_loss(self, sequences: Sequence[TokenSequence], logprobs: Sequence[float]) -> float:
        return -sum(logprobs) / (1 if self.are_labels else sum(sequence.supervised_tokens for sequence in sequences))


def losses_by_row(
    objective: Objective, rows: Iterable[Sequence[TokenSequence]], logprobs: Mapping[int, float]
) -> list[float]:
    """`logprobs` are by each sequence's place among those of all the rows."""
    places = count()
    return [objective.row_loss(sequences, [logprobs[next(places)] for _ in sequences]) for sequences in rows]
