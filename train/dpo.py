"""Direct preference optimization (Rafailov et al., 2023), in one pass.

A pair's two sequences share a Pack, so its prompt is computed once and its margin is known before the backward pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retort.config.schema import DpoConfig
from retort.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from retort.engine.attention import to_device
from retort.engine.engine import Engine
from retort.engine.head import Loss, PackLoss
from retort.engine.packing import Pack
from retort.engine.step import Step
from retort.runs.history import LOSS
from retort.tokenization.encoder import Encoded, TokenSequence
from train.reference import ReferenceLogProbs

FIGURES = ("chosen_reward", "rejected_reward", "reward_margin", "reward_accuracy")


@dataclass
class Dpo:
    """An Objective. The loss is the mean over a Step's pairs, in which each replayed example counts as one."""

    config: DpoConfig
    reference: ReferenceLogProbs
    new_tokens: int = 0
    _pairs: Sequence[Encoded] = ()  # of the Step. Pair i has its sequences 2i and 2i + 1
    _normalizer: float = 1
    _group: ProcessGroup = SINGLE_PROCESS
    _sums: list[Tensor] = field(default_factory=list)  # of the FIGURES, for each Pack

    @contextmanager
    def loaded(self) -> Iterator["Dpo"]:
        yield replace(self)

    def most_examples(self, batch_size: int) -> int:
        return batch_size

    def prepare(self, step: Step, engine: Engine) -> Step:
        """Adds the rejected sequences, and leaves as each sequence's scale only its weight in a cross-entropy."""
        pairs, replayed = step.examples[: len(step.indices)], step.examples[len(step.indices) :]
        weight = sum(map(_weight, pairs))
        self._pairs, self._sums, self._group = pairs, [], engine.group
        self._normalizer = weight + len(replayed) * (weight / len(pairs) if pairs else 1)
        chosen_tokens = sum(_weight(pair) * pair.supervised_tokens for pair in pairs)
        replayed_tokens = sum(row.supervised_tokens for row in replayed)
        examples = []
        for pair in pairs:
            assert pair.rejected
            chosen = replace(pair.sequences[0], scale=self.config.sft_weight * _weight(pair) * weight / chosen_tokens)
            examples.append(Encoded(pair.id, (chosen, replace(pair.rejected, scale=0, joins_previous=True))))
        examples += [row.scaled((self._normalizer - weight) / replayed_tokens) for row in replayed]
        return replace(step, examples=examples)

    def loss(self) -> Loss:
        return lambda pack: PackLoss(lambda logprobs: self._pack_loss(pack, logprobs))

    def normalizer(self, step: Step) -> float:
        return self._normalizer

    def logged_loss(self, passes: Sequence[tuple[Pack, Tensor]], engine: Engine) -> Tensor:
        return torch.stack(self._sums)[:, 0].sum()

    def figures(self) -> dict[str, float]:
        sums = self._group.all_reduce(torch.stack(self._sums).sum(0))[1:] / max(1, len(self._pairs))
        return dict(zip(FIGURES, sums.tolist(), strict=True))

    @torch.no_grad()
    def validate(self, rows: Sequence[Encoded], engine: Engine) -> dict[str, float]:
        step = self.prepare(Step(list(rows), list(range(len(rows))), 0), engine)
        with engine.mode(training=False):
            own = sum(float(self._pack_loss(pack, engine.pack_logprobs(pack))) for pack in engine.packs(step.sequences))
        return {LOSS: sum(engine.group.all_gather(lambda: own)) / self._normalizer}

    def row_loss(self, sequences: Sequence[TokenSequence], logprobs: Sequence[float]) -> float:
        chosen, rejected = (np.array(logprobs) - self.reference.of(sequences)) * [*map(self._reward_scale, sequences)]
        return float(np.logaddexp(0, rejected - chosen))

    def _pack_loss(self, pack: Pack, logprobs: Tensor) -> Tensor:
        places = {member: at for at, member in enumerate(pack.members) if member < 2 * len(self._pairs)}
        members = sorted(places)
        sizes = [sequence.supervised_tokens for sequence in pack.sequences]
        totals = torch.stack([part.sum() for part in logprobs.split(sizes)])[[places[each] for each in members]]
        sequences = [pack.sequences[places[member]] for member in members]
        weights = [_weight(self._pairs[member // 2]) for member in members[::2]]

        def tensor(values: object) -> Tensor:
            return to_device(np.asarray(values, np.float32), logprobs.device)

        rewards = (totals - tensor(self.reference.of(sequences))) * tensor(list(map(self._reward_scale, sequences)))
        chosen, rejected = rewards[::2], rewards[1::2]
        margins = chosen - rejected
        loss = -functional.logsigmoid(margins) @ tensor(weights) - logprobs @ tensor(pack.weights)
        self._sums.append(
            torch.stack([loss, chosen.sum(), rejected.sum(), margins.sum(), (margins > 0).sum()]).detach()
        )
        return loss

    def _reward_scale(self, sequence: TokenSequence) -> float:
        return self.config.beta / (sequence.supervised_tokens if self.config.length_normalized else 1)


def _weight(pair: Encoded) -> float:
    return pair.sequences[0].scale
