"""On-policy distillation: the student writes some answers itself, and learns the teacher's view of its own tokens."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from distill.losses import Divergence, TeacherLoader
from retort.config.schema import TeacherConfig
from retort.engine.engine import Engine
from retort.engine.head import Chunk, Loss
from retort.engine.packing import Pack
from retort.engine.sampling import Request, Sampling
from retort.engine.step import Step, loss_with, summed_cross_entropy
from retort.example import Example
from retort.runs.history import LOSS
from retort.tokenization.encoder import Encoded, TokenSequence


@dataclass
class OnPolicy:
    """An Objective, as in generalized knowledge distillation (Agarwal et al., 2024).

    On the student's own answers the loss is the divergence from the teacher. On the others it is cross-entropy, unless
    that is off, plus any KL term. The mean is over all their tokens.
    """

    load_teacher: TeacherLoader
    config: TeacherConfig
    max_length: int
    vocabulary: int  # of the tokenizer, since a head may have spare rows that the teacher lacks
    validation_rows: Mapping[str, Example]
    _terms: list[Divergence] = field(default_factory=list)  # on the student's answers, then any on the others
    _counts: dict[str, float] = field(default_factory=dict)
    _weight: float = 1

    @property
    def new_tokens(self) -> int:
        return min(self.config.max_new_tokens, self.max_length) if self.config.on_policy else 0

    @contextmanager
    def loaded(self) -> Iterator["OnPolicy"]:
        config = self.config
        with self.load_teacher() as teacher:
            own = Divergence(teacher, "on_policy_divergence", beta=config.on_policy_beta)
            given = Divergence(teacher, "kl", config.kl_weight, config.kl_temperature)
            yield replace(self, _terms=[own, given] if config.kl_weight else [own])

    def most_examples(self, batch_size: int) -> int:
        return batch_size

    def prepare(self, step: Step, engine: Engine) -> Step:
        rng = random.Random(step.seed)
        count = math.floor(self.config.on_policy * len(step.rows) + rng.random())
        written = self._written(step.examples[:count], engine, rng)
        rows = [row.last_turn() if at < count else row for at, row in enumerate(step.rows)]
        step = self._begun(replace(step, examples=[*written, *step.examples[count:]], rows=rows), count, engine)
        sampled = sum(example.supervised_tokens for example in written)
        self._counts = {"supervised_tokens": step.supervised_tokens, "sampled_tokens": sampled}
        return step

    def loss(self) -> Loss:
        return loss_with(self._terms)

    def normalizer(self, step: Step) -> float:
        return self._weight

    def logged_loss(self, passes: Sequence[tuple[Pack, Tensor]], engine: Engine) -> Tensor:
        return sum((term.weight * term.total for term in self._terms), summed_cross_entropy(passes, engine))

    def figures(self) -> dict[str, float]:
        return self._counts | {name: value for term in self._terms for name, value in term.figures().items()}

    @torch.no_grad()
    def validate(self, rows: Sequence[Encoded], engine: Engine) -> dict[str, float]:
        """Returns the same loss along the teacher's answers, which costs no sampling and has no noise."""
        step = Step(list(rows), list(range(len(rows))), 0, [self.validation_rows[row.id] for row in rows])
        step, total = self._begun(step, round(self.config.on_policy * len(rows)), engine), 0.0
        with engine.mode(training=False):
            for pack in engine.packs(step.sequences):
                states, targets, weights = engine.states(pack), engine.tensor(pack.targets), engine.tensor(pack.weights)
                loss = loss_with(self._terms)(pack)
                for chunk in engine.head.chunks(states):
                    logits = engine.logits(states[chunk])
                    logprobs = logits.log_softmax(-1).gather(1, targets[chunk, None])[:, 0]
                    total += float(loss(Chunk(chunk, logits, logprobs, weights[chunk])))
        return {LOSS: sum(engine.group.all_gather(lambda: total)) / self._weight}

    def row_loss(self, sequences: Sequence[TokenSequence], logprobs: Sequence[float]) -> float:
        """Returns NaN, since a row's own answer may not have been what was trained on."""
        return math.nan

    def _begun(self, step: Step, count: int, engine: Engine) -> Step:
        """The first `count` examples get only the divergence. Replayed ones, at the end, get only cross-entropy."""
        untrained = count if self.config.cross_entropy else len(step.rows)
        self._weight = step.weight
        for term, places in zip(self._terms, (range(count), range(count, len(step.rows))), strict=False):
            term.follow(step, places, engine)
        return replace(
            step, examples=[row.scaled(0) if at < untrained else row for at, row in enumerate(step.examples)]
        )

    def _written(self, examples: Sequence[Encoded], engine: Engine, rng: random.Random) -> list[Encoded]:
        """Has the student sample a new last answer for each. Every rank ends with all of them."""
        requests = []
        for at, example in enumerate(examples):
            sequence = example.sequences[-1]
            prompt = sequence.ids[: len(sequence) - len(sequence.answers()[-1])]
            limit = min(self.config.max_new_tokens, self.max_length - len(prompt))
            requests.append(Request(at, prompt, limit, Sampling(1, 1, rng.getrandbits(32))))
        own = {request.index: request.ids for request in engine.sample(requests)} if requests else {}
        answers = {at: ids for part in engine.group.all_gather(lambda: own) for at, ids in part.items()}
        written = []
        for example, request in zip(examples, requests, strict=True):
            answer = np.array(answers[request.index])
            answer[answer >= self.vocabulary] = engine.stops[0]
            sequence = replace(TokenSequence.answered(request.prompt, answer), scale=example.sequences[-1].scale)
            written.append(Encoded(example.id, (sequence,)))
        return written
