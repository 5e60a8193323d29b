"""fairness=paired: each example meets its counterfactual, and their predictions are drawn together.

The term is the mean of the two KL divergences, on the answer tokens that the two have in common. It is averaged over
those tokens in the Step. The counterfactual's own answer is not trained on.
"""

from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np
import torch
from torch import Tensor

from fairness.counterfactuals import Swapper
from retort.engine.engine import Engine
from retort.engine.head import Chunk, ChunkLoss
from retort.engine.packing import Indices, Pack
from retort.engine.step import Step
from retort.example import Example
from retort.model.base import BaseModel
from retort.tokenization.encoder import Encoded

ALONE = -1


class PairedTerm:
    added_per_example = 1

    def __init__(self, swapper: Swapper, base: BaseModel, weight: float) -> None:
        self.swapper, self.base, self.weight = swapper, base, weight
        self._partners: list[Indices] = []  # for each sequence's supervised tokens, the row of their partner's state
        self._states = self._total = torch.zeros(())
        self._scale = self._aligned = 0.0
        self._engine: Engine | None = None

    def begin(self, step: Step, engine: Engine) -> Step:
        """Adds the counterfactuals to the Step. Each side later meets the other's state from this no-grad pass."""
        counterfactuals = {
            at: counterfactual
            for at, row in enumerate(step.rows)
            if (counterfactual := self._counterfactual(row, step.seed))
        }
        partners = [
            np.full(example.supervised_tokens, ALONE) for example in [*step.examples, *counterfactuals.values()]
        ]
        paired, rows = [], 0
        for number, (at, counterfactual) in enumerate(counterfactuals.items(), len(step.examples)):
            example = step.examples[at]
            ours, theirs = _aligned(example, counterfactual)
            partners[at][ours], partners[number][theirs] = rows + example.supervised_tokens + theirs, rows + ours
            paired += [*example.sequences, *counterfactual.sequences]
            rows += example.supervised_tokens + counterfactual.supervised_tokens
        step = replace(
            step, examples=[*step.examples, *(counterfactual.scaled(0) for counterfactual in counterfactuals.values())]
        )
        ends = np.cumsum([sequence.supervised_tokens for sequence in step.sequences])
        self._partners = np.split(np.concatenate(partners), ends[:-1])
        self._aligned = sum(int(np.count_nonzero(part != ALONE)) for part in partners) / 2
        self._scale, self._engine = self.weight * step.weight / max(1, self._aligned), engine
        self._total = torch.zeros((), device=engine.place)
        self._states = engine.all_states(paired) if paired else torch.zeros(())
        return step

    def for_pack(self, pack: Pack) -> ChunkLoss:
        engine = self._engine
        assert engine
        partners = engine.tensor(np.concatenate([self._partners[member] for member in pack.members]))

        def term(chunk: Chunk) -> Tensor:
            logits, rows = chunk.logits, chunk.rows
            if not self._aligned:
                return logits.new_zeros(())
            with torch.no_grad():
                theirs = engine.logits(self._states[partners[rows]]).log_softmax(-1)
            ours = logits.log_softmax(-1)
            divergence = (((ours.exp() - theirs.exp()) * (ours - theirs)).sum(-1) * (partners[rows] != ALONE)).sum() / 2
            self._total = self._total + divergence.detach() / 2  # each pair is met from both sides
            return self._scale * divergence

        return term

    def figures(self) -> dict[str, float]:
        assert self._engine
        return {"fairness": float(self._engine.group.all_reduce(self._total.clone())) / max(1, self._aligned)}

    def _counterfactual(self, row: Example, seed: int) -> Encoded | None:
        counterfactual = self.swapper.counterfactual(row, seed)
        encoded = self.base.encoder.encode(counterfactual) if counterfactual else None
        return encoded if encoded and encoded.length <= (self.base.context_length or encoded.length) else None


def _aligned(example: Encoded, counterfactual: Encoded) -> tuple[Indices, Indices]:
    """The places, among each one's supervised tokens, of those that they share. Swapped words are not among them."""
    ours, theirs = (
        [int(id) for t in each.sequences for id in t.ids[t.weights > 0]] for each in (example, counterfactual)
    )
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    first, second = (
        np.concatenate([np.arange(block[side], block[side] + block.size) for block in blocks]) for side in (0, 1)
    )
    return first, second
