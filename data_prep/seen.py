"""trained_on.npy: hashes of the rows that weights and their ancestors were trained on. It travels with the weights."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data_prep import dedup
from retort.errors import InputError
from retort.example import Example
from retort.inference.models import LocalModel, Model
from retort.io.files import digest, is_complete
from retort.model.base import BaseModel
from retort.model.provenance import Provenance
from retort.privacy.stand_ins import STAND_IN
from retort.runs.stored import StoredRun

FILE = "trained_on.npy"
Hashes = NDArray[np.uint64]
NONE: Hashes = np.empty(0, dtype=np.uint64)
SHORTEST_SENTENCE, SEEN_SENTENCES = 30, 0.5  # in bytes, and as a share of a text's
_SENTENCE_END = re.compile(r"[.!?]\s|[\n。]")


def hashes_of_row(example: Example) -> list[int]:
    """Two rows share one if they have the same prompt, or the same question and answer under any system prompt.

    Stored weights hold these hashes, so what goes into them must not change.
    """
    keys = [digest(dedup.asked(example, with_system=True))]
    if example.has_answer:
        answer = [STAND_IN.sub("@", example.answer["content"].strip()), example.answer.get("tool_calls")]
        keys.append(digest([dedup.asked(example, with_system=False), answer]))
    return [int(key[:16], 16) for key in keys]


def hashes_of_rows(examples: Iterable[Example]) -> Hashes:
    """Every trained turn of a conversation counts, and every sentence of a text."""
    turns = (turn for example in examples for turn in example.turns())
    hashes = chain.from_iterable([*hashes_of_row(turn), *_hashes_of_sentences(turn)] for turn in turns)
    return np.unique(np.fromiter(hashes, dtype=np.uint64))


def holds(hashes: Hashes, example: Example) -> bool:
    """Says whether sorted hashes have a turn of this row, with either answer of a pair, or most of its text."""
    if not len(hashes):
        return False
    own = [value for side in example.sides() for turn in side.turns() for value in hashes_of_row(turn)]
    return bool(_are_among(own, hashes).any()) or holds_most_text(hashes, example)


def holds_most_text(hashes: Hashes, example: Example) -> bool:
    """A document may have been edited since, or cut into other windows. A shared footer is not enough."""
    sentences = _hashes_of_sentences(example)
    return bool(sentences) and bool(_are_among(sentences, hashes).mean() >= SEEN_SENTENCES)


def _hashes_of_sentences(example: Example) -> list[int]:
    """Stored weights hold these too."""
    sentences = map(dedup.folded, _SENTENCE_END.split(example.answer["content"]) if example.is_text else ())
    return [int(digest(["sentence", each])[:16], 16) for each in sentences if len(each.encode()) >= SHORTEST_SENTENCE]


def _are_among(values: list[int], hashes: Hashes) -> NDArray[np.bool_]:
    own = np.array(values, np.uint64)
    found: NDArray[np.bool_] = hashes[np.searchsorted(hashes, own) % len(hashes)] == own
    return found


def inherited(base: BaseModel) -> Hashes:
    """Returns what Retort has trained a base and its adapter on, wherever their files are now. It is sorted."""
    adapters = of_folder(base.adapter) if base.adapter else NONE
    if not base.commit:
        return np.union1d(adapters, of_folder(Path(base.name)))
    return np.union1d(adapters, _read(path) if (path := base.find_file(FILE)) else NONE)


def of_model(model: Model) -> Hashes:
    own = of_folder(model.run.model) if model.run else NONE
    if not isinstance(model, LocalModel):
        return own
    return np.union1d(of_folder(model.tuned) if model.tuned and not model.run else own, inherited(model.base))


def of_folder(folder: Path) -> Hashes:
    """The first release wrote no such file, so for its weights the hashes come from their run, if it is around them."""
    if run := StoredRun.around(str(folder)):
        folder = folder.resolve() if is_complete(folder) and run.path in folder.resolve().parents else run.model
        folder = run.checked(folder) if is_complete(folder) else folder
    if (folder / FILE).is_file():
        return _read(folder / FILE)
    if not run:
        return NONE
    own, provenance = hashes_of_rows(chain(run.examples("train"), run.replayed("train"))), Provenance.read(folder)
    parent = Path(provenance.base) if provenance and not provenance.revision else run.path
    return own if parent.is_relative_to(run.path) else np.union1d(own, of_folder(parent))


def write(hashes: Hashes, folder: Path) -> None:
    np.save(folder / FILE, hashes)


def _read(path: Path) -> Hashes:
    try:
        return np.array(np.load(path, mmap_mode="r"), dtype=np.uint64).ravel()
    except (ValueError, EOFError, TypeError):
        raise InputError(f"{path} is damaged, so nothing shows which rows these weights were trained on.") from None
