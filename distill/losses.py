"""The KL term: the student also learns the teacher's whole distribution over each answer token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import compress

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


def refuse_unfit_teacher(teacher: CachedModel, student: Encoder) -> None:
    model = teacher.model
    if not isinstance(model, LocalModel):
        raise InputError("teacher.kl_weight needs the teacher's logits, so a model that runs in this process.")
    if model.encoder.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise InputError("teacher.kl_weight needs a teacher with the student's vocabulary. Set it to 0.")
    if (end := model.encoder.renderer.end_of_turn) != student.end_of_turn:
        raise InputError(
            f"teacher.kl_weight: the teacher ends an answer with {end or 'no token'} and the student with "
            f"{student.end_of_turn}, so it would learn not to stop. Give both one template."
        )
    theirs, ours = (encoder.renderer.turn(HELLO).answer.strip() for encoder in (model.encoder, student))
    if theirs != ours:
        raise InputError(
            f"teacher.kl_weight: the teacher writes an answer as {theirs!r} and the student as {ours!r}, so the "
            "teacher would score tokens out of place. Give both one template, and set teacher.template_args as "
            "model.template_args."
        )


def term_maker(
    teacher: CachedModel, rows: Sequence[Example], config: Config
) -> Callable[[], AbstractContextManager["LogitTerm"]]:
    """Every rank calls the result, and holds the whole teacher for the block."""
    assert isinstance(teacher.model, LocalModel)  # any other was refused
    longest = max(rows, key=lambda row: len(repr(row.messages)))
    probes = teacher.model.probes([teacher.as_asked(row) for row in (rows[0], rows[-1], longest)])
    return partial(_loaded_term, teacher, partial(teacher.model.load_here, probes, 0, config), config.teacher)


@contextmanager
def _loaded_term(teacher: CachedModel, load: Loader, config: TeacherConfig) -> Iterator["LogitTerm"]:
    with load() as loaded:
        yield LogitTerm(teacher, loaded, config.kl_weight, config.kl_temperature)


class LogitTerm:
    """weight × temperature² × KL(teacher ‖ student), averaged over the Step's trained tokens as the loss is."""

    name, added_per_example = "kl", 0

    def __init__(self, teacher: CachedModel, loaded: LocalGenerator, weight: float, temperature: float) -> None:
        self.teacher, self.loaded, self.weight, self.temperature = teacher, loaded, weight, temperature
        self._sequences: list[list[TokenSequence]] = []  # the teacher's, for each of the Step's
        self._total, self._tokens, self._group = torch.zeros(()), 1.0, SINGLE_PROCESS

    def begin(self, step: Step, engine: Engine) -> Step:
        self._sequences = []
        for row, encoded in zip(step.rows, step.examples, strict=False):
            turns = iter(row.turns())
            self._sequences += [
                [self._as_teacher_reads(next(turns), ids) for ids in sequence.answers()]
                for sequence in encoded.sequences
            ]
        self._total, self._tokens, self._group = torch.zeros((), device=engine.place), step.weight, engine.group
        return step

    def for_pack(self, pack: Pack) -> ChunkLoss:
        engine, temperature = self.loaded.engine, self.temperature
        # The teacher has nothing to say of replayed examples or counterfactuals.
        known = [member < len(self._sequences) for member in pack.members]
        if not any(known):
            return lambda chunk: chunk.logits.new_zeros(())
        sequences = [sequence for member in compress(pack.members, known) for sequence in self._sequences[member]]
        states = engine.all_states(sequences)
        counted = np.repeat(known, [sequence.supervised_tokens for sequence in pack.sequences])
        places, weights = engine.tensor(np.cumsum(counted) - 1), engine.tensor(pack.weights * counted)

        def term(chunk: Chunk) -> Tensor:
            logits, rows = chunk.logits, chunk.rows
            with torch.no_grad():
                taught = engine.logits(states[places[rows]])
            shared = min(logits.shape[1], taught.shape[1])  # models pad their heads to different sizes
            ours, theirs = (functional.log_softmax(each[:, :shared] / temperature, -1) for each in (logits, taught))
            divergence = (
                temperature**2
                * functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
                @ weights[rows]
            )
            self._total = self._total + divergence.detach()
            return self.weight * divergence

        return term

    def figures(self) -> dict[str, float]:
        return {self.name: float(self._group.all_reduce(self._total.clone())) / self._tokens}

    def _as_teacher_reads(self, turn: Example, answer: np.ndarray) -> TokenSequence:
        """Its own prompt, with its own template and system prompt, and then the student's tokens."""
        prompt = self.loaded.encoder.prompt_ids(self.teacher.as_asked(turn))
        ids = np.concatenate([prompt, answer]).astype(np.int32)
        return TokenSequence(ids, (np.arange(len(ids)) >= len(prompt)).astype(np.float32))
