"""Learning the teacher's whole distribution over each answer token, by a divergence between the two models."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, count

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retort.config.schema import Config, TeacherConfig
from retort.distributed.process_group import SINGLE_PROCESS
from retort.engine.engine import Engine
from retort.engine.head import Chunk, ChunkLoss
from retort.engine.packing import Pack
from retort.engine.step import Step
from retort.errors import InputError
from retort.example import Example
from retort.inference.cached_model import CachedModel
from retort.inference.local import LocalGenerator
from retort.inference.models import LocalModel
from retort.inference.multi_device import Loader
from retort.tokenization.encoder import HELLO, Encoder, TokenSequence


@dataclass(frozen=True)
class LoadedTeacher:
    model: CachedModel
    generator: LocalGenerator

    def reads(self, turn: Example, answer: np.ndarray) -> TokenSequence:
        """Returns its own prompt, with its own template and system prompt, and then the student's tokens."""
        prompt = self.generator.encoder.prompt_ids(self.model.as_asked(turn))
        return TokenSequence.answered(prompt, answer)


TeacherLoader = Callable[[], AbstractContextManager[LoadedTeacher]]


def refuse_unfit_teacher(teacher: CachedModel, student: Encoder, key: str = "teacher.kl_weight") -> None:
    model = teacher.model
    if not isinstance(model, LocalModel):
        raise InputError(f"{key} needs the teacher's logits, so a model that runs in this process.")
    if model.encoder.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise InputError(f"{key} needs a teacher with the student's vocabulary. Set it to 0.")
    if (end := model.encoder.renderer.end_of_turn) != student.end_of_turn:
        raise InputError(
            f"{key}: the teacher ends an answer with {end or 'no token'} and the student with "
            f"{student.end_of_turn}, so it would learn not to stop. Give both one template."
        )
    theirs, ours = (encoder.renderer.turn(HELLO).answer.strip() for encoder in (model.encoder, student))
    if theirs != ours:
        raise InputError(
            f"{key}: the teacher writes an answer as {theirs!r} and the student as {ours!r}, so the "
            "teacher would score tokens out of place. Give both one template, and set teacher.template_args as "
            "model.template_args."
        )


def teacher_loader(teacher: CachedModel, rows: Sequence[Example], config: Config) -> TeacherLoader:
    """Every rank calls the result, and holds the whole teacher for the block."""
    assert isinstance(teacher.model, LocalModel)  # any other was refused
    longest = max(rows, key=lambda row: len(repr(row.messages)))
    probes = teacher.model.probes([teacher.as_asked(row) for row in (rows[0], rows[-1], longest)])
    return partial(_loaded, teacher, partial(teacher.model.load_here, probes, 0, config))


@contextmanager
def _loaded(teacher: CachedModel, load: Loader) -> Iterator[LoadedTeacher]:
    with load() as generator:
        yield LoadedTeacher(teacher, generator)


@contextmanager
def kl_term(load: TeacherLoader, config: TeacherConfig) -> Iterator["Divergence"]:
    with load() as teacher:
        yield Divergence(teacher, "kl", config.kl_weight, config.kl_temperature)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Returns each row's divergence, from log-probabilities.

    It is KL(teacher ‖ student) at beta 0, KL(student ‖ teacher) at 1, and the generalized Jensen-Shannon one between.
    """

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return functional.kl_div(second, first, reduction="none", log_target=True).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


class Divergence:
    """A Term: weight × temperature² × the divergence, averaged over the Step's trained tokens as the loss is."""

    added_per_example = 0

    def __init__(
        self, teacher: LoadedTeacher, name: str, weight: float = 1, temperature: float = 1, beta: float = 0
    ) -> None:
        self.teacher, self.name, self.weight, self.temperature, self.beta = teacher, name, weight, temperature, beta
        self._sequences: dict[int, list[TokenSequence]] = {}  # the teacher's, for those of the Step's that it follows
        self._scales: dict[int, float] = {}  # their rows' weights
        self.total, self._tokens, self._group = torch.zeros(()), 1.0, SINGLE_PROCESS

    def begin(self, step: Step, engine: Engine) -> Step:
        """The teacher has nothing to say of replayed examples or counterfactuals."""
        self.follow(step, range(len(step.rows)), engine)
        return step

    def follow(self, step: Step, places: range, engine: Engine) -> None:
        """Begins a Step, of which it covers only the examples in these places."""
        self._sequences, self._scales, members = {}, {}, count()
        for at, (row, encoded) in enumerate(zip(step.rows, step.examples, strict=False)):
            turns = iter(row.turns())
            for sequence, member in zip(encoded.sequences, members, strict=False):
                if at in places:
                    self._sequences[member] = [self.teacher.reads(next(turns), ids) for ids in sequence.answers()]
                    self._scales[member] = sequence.scale
        self.total, self._tokens, self._group = torch.zeros((), device=engine.place), step.weight, engine.group

    def for_pack(self, pack: Pack) -> ChunkLoss:
        engine, temperature = self.teacher.generator.engine, self.temperature
        known = [member in self._sequences for member in pack.members]
        if not any(known):
            return lambda chunk: chunk.logits.new_zeros(())
        sequences = [sequence for member in compress(pack.members, known) for sequence in self._sequences[member]]
        states = engine.all_states(sequences)
        sizes = [sequence.supervised_tokens for sequence in pack.sequences]
        scales = np.repeat(np.array([self._scales.get(member, 0) for member in pack.members], np.float32), sizes)
        unscaled = np.concatenate([sequence.weights[sequence.weights != 0] for sequence in pack.sequences])
        places, weights = engine.tensor(np.cumsum(np.repeat(known, sizes)) - 1), engine.tensor(unscaled * scales)

        def term(chunk: Chunk) -> Tensor:
            logits, rows = chunk.logits, chunk.rows
            with torch.no_grad():
                taught = engine.logits(states[places[rows]])
            shared = min(logits.shape[1], taught.shape[1])  # models pad their heads to different sizes
            ours, theirs = (functional.log_softmax(each[:, :shared] / temperature, -1) for each in (logits, taught))
            found = temperature**2 * divergence(ours, theirs, self.beta) @ weights[rows]
            self.total = self.total + found.detach()
            return self.weight * found

        return term

    def figures(self) -> dict[str, float]:
        return {self.name: float(self._group.all_reduce(self.total.clone())) / self._tokens}
