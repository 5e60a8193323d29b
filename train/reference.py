"""The reference stage: each answer's log-probability under the model that DPO starts from.

They are computed once and stored, so no second model is in memory during training.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from data_prep.prepared import Prepared
from data_prep.spool import Selection
from retort.config.schema import Config
from retort.errors import RunError
from retort.inference.local import TokenGenerator
from retort.inference.models import LocalModel
from retort.io.console import Advance, progress
from retort.io.files import clear_unfinished
from retort.runs.folder import RunFolder
from retort.tokenization.encoder import Encoded, TokenSequence
from train.sampler import Steps

FILE = "logprobs.npy"
PAIRS_A_PART = 1024  # a killed run loses at most one part
ENTRY = np.dtype([("key", np.uint64), ("logprob", np.float64)])


@dataclass(frozen=True)
class ReferenceLogProbs:
    """A table by a hash of each sequence's tokens."""

    keys: NDArray[np.uint64]  # sorted
    logprobs: NDArray[np.float64]

    @staticmethod
    def of_entries(entries: NDArray[Any]) -> "ReferenceLogProbs":
        order = np.argsort(entries["key"], kind="stable")
        return ReferenceLogProbs(entries["key"][order], entries["logprob"][order])

    def of(self, sequences: Sequence[TokenSequence]) -> NDArray[np.float64]:
        keys = np.array(list(map(_key, sequences)), np.uint64)
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        if not np.array_equal(self.keys[places], keys):
            raise RunError("The stored reference log-probabilities are of other tokens. Delete the run's reference/.")
        return self.logprobs[places]


NO_REFERENCE = ReferenceLogProbs.of_entries(np.empty(0, ENTRY))  # for planning


def entries_of(pairs: Iterable[Encoded], scorer: TokenGenerator, advance: Advance = lambda *_: None) -> NDArray[Any]:
    """Returns the table's entries for both answers of each pair."""
    sequences = [sequence for pair in pairs for sequence in pair.with_rejected]
    entries = np.array([(_key(sequence), 0) for sequence in sequences], ENTRY)
    for at, losses in scorer.token_losses(sequences):
        entries["logprob"][at] = -losses.sum(dtype=np.float64)
        advance(at % 2, "pairs")
    return entries


def stored_reference(
    config: Config, start: LocalModel, data: Prepared, steps: Steps, validation: Sequence[Encoded], folder: RunFolder
) -> ReferenceLogProbs:
    """Covers the pairs that the run will use. The model is loaded only if a part is missing."""
    covering = steps if steps.mix.balance else islice(steps, steps.per_epoch)  # balancing draws anew each epoch
    used = sorted({at for step in covering for at in step.indices})
    sources = [Selection(data.train.encoded, used), validation]
    parts = [rows[at : at + PAIRS_A_PART] for rows in sources for at in range(0, len(rows), PAIRS_A_PART)]
    stages = [folder.reference / f"part-{number}" for number in range(len(parts))]
    clear_unfinished(folder.reference)
    if missing := sum(len(part) for part, stage in zip(parts, stages, strict=True) if not folder.is_sound(stage)):
        probes = [*data.train.examples[:2], data.train.examples[int(np.argmax(data.train.lengths))]]
        with start.load(probes, 0, config) as scorer, progress("reference", missing) as advance:
            for part, stage in zip(parts, stages, strict=True):
                folder.store(stage, partial(_write, part, scorer, advance))
    return ReferenceLogProbs.of_entries(np.concatenate([np.load(stage / FILE) for stage in stages]))


def _write(pairs: Iterable[Encoded], scorer: TokenGenerator, advance: Advance, folder: Path) -> None:
    np.save(folder / FILE, entries_of(pairs, scorer, advance))


def _key(sequence: TokenSequence) -> int:
    return xxhash.xxh3_64_intdigest(sequence.ids.tobytes(), seed=sequence.supervised_tokens)
