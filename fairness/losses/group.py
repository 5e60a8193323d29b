"""fairness=group: the gap between groups' mean predictions, taken over a whole Step.

An example's prediction is its softmax, averaged over its answer's tokens. The gap of two groups is the squared distance
between their mean predictions. Squaring a sample's mean would add its noise, so each group is dealt into folds, and
only different folds are multiplied: that estimate is unbiased, and can fall below zero.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairness.groups import NO_GROUP
from retort.engine.attention import to_device
from retort.engine.engine import Engine
from retort.engine.head import ChunkLoss
from retort.engine.packing import Pack
from retort.engine.step import Step
from retort.tokenization.encoder import TokenSequence

FOLDS = 8  # at most; memory goes with this, and not with the Step's size
Cell = tuple[str, str]  # a label, if gaps are taken within labels, and a group


class GroupTerm:
    added_per_example = 0

    def __init__(self, cells: Sequence[Cell], weight: float) -> None:
        self.cells, self.weight = cells, weight
        self._folds: list[int] = []  # of each of the Step's sequences
        self._shares: list[NDArray[np.float32]] = []  # of each supervised token in its fold's mean
        self._direction: Tensor | None = None
        self._gap = 0.0

    def begin(self, step: Step, engine: Engine) -> Step:
        """The gap and its gradient at the folds' means, without the model's gradients."""
        folds = self._deal(step)
        self._direction, self._gap = None, 0.0
        pairs = [(a, b) for a, b in combinations(sorted(folds), 2) if a[0] == b[0]]
        if not pairs:
            return step
        means = self._fold_means(step, engine, max(map(max, folds.values())) + 1).requires_grad_()
        gap = torch.stack([_squared_distance(means[folds[a]], means[folds[b]]) for a, b in pairs]).mean()
        (gradient,) = torch.autograd.grad(gap, means)
        self._direction, self._gap = gradient * self.weight * step.weight, gap.item()
        return step

    def for_pack(self, pack: Pack) -> ChunkLoss:
        """Linear in the predictions, with the gap's own gradient."""
        if (direction := self._direction) is None:
            return lambda chunk: chunk.logits.new_zeros(())
        folds, shares = self._tokens(pack, direction.device)
        return lambda chunk: (chunk.logits.softmax(-1) * direction[folds[chunk.rows]]).sum(-1) @ shares[chunk.rows]

    def figures(self) -> dict[str, float]:
        return {"fairness": self._gap}

    def _deal(self, step: Step) -> dict[Cell, list[int]]:
        """The folds of each cell that has two examples or more."""
        cells = [self.cells[index] for index in step.indices]
        sizes = {cell: size for cell, size in Counter(cells).items() if size > 1 and cell[1] != NO_GROUP}
        folds: dict[Cell, list[int]] = {}
        for cell, size in sizes.items():
            first = sum(map(len, folds.values()))
            folds[cell] = list(range(first, first + min(size, FOLDS)))
        seen: Counter[Cell] = Counter()
        dealt: list[int | None] = []
        for cell in cells:
            dealt.append(folds[cell][seen[cell] % FOLDS] if cell in folds else None)
            seen[cell] += 1
        fold_sizes = Counter(dealt)
        self._folds, self._shares = [], []
        for example, fold in zip(step.examples, dealt + [None] * (len(step.examples) - len(dealt)), strict=True):
            said = [_said(sequence) for sequence in example.sequences]
            share = 0 if fold is None else 1 / fold_sizes[fold] / max(1, sum(part.sum() for part in said))
            self._folds += [fold or 0] * len(said)
            self._shares += [(part * share).astype(np.float32) for part in said]
        return folds

    @torch.no_grad()
    def _fold_means(self, step: Step, engine: Engine, count: int) -> Tensor:
        means = torch.zeros(count, engine.head.vocabulary, device=engine.place)
        for pack in engine.packs(step.task_sequences):
            states = engine.states(pack)
            if not pack.members:
                continue
            folds, shares = self._tokens(pack, means.device)
            for rows in engine.head.chunks(states):
                means.index_add_(0, folds[rows], engine.logits(states[rows]).softmax(-1) * shares[rows, None])
        return engine.group.all_reduce(means)

    def _tokens(self, pack: Pack, device: torch.device) -> tuple[Tensor, Tensor]:
        shares = [self._shares[member] for member in pack.members]
        folds = np.repeat([self._folds[member] for member in pack.members], list(map(len, shares)))
        return to_device(folds, device), to_device(np.concatenate(shares), device)


def _said(sequence: TokenSequence) -> NDArray[np.bool_]:
    """Which supervised tokens are the answers' own. The token that ends each says nothing about anyone."""
    return np.concatenate([np.arange(len(answer)) < len(answer) - 1 for answer in sequence.answers()])


def _squared_distance(first: Tensor, second: Tensor) -> Tensor:
    def squared_mean(folds: Tensor) -> Tensor:
        return (folds.sum(0).square().sum() - folds.square().sum()) / (len(folds) * (len(folds) - 1))

    return squared_mean(first) + squared_mean(second) - 2 * first.mean(0) @ second.mean(0)
