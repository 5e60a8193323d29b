"""The rows that a gate is judged on: their twins, their slices, and whether a model has seen them."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from data_prep import twins
from data_prep.records import as_text, cell, column_key
from retort.engine.packing import Indices
from retort.errors import InputError, suggest
from retort.example import Example
from retort.files import digest
from retort.privacy.scrub import Scrubber, texts_of
from retort.privacy.stand_ins import STAND_IN

TEST, TRAINED, REPLAY = "test", "train", "replay"
ANSWER = "answer"  # as a column to slice by
EMPTY = "(empty)"
MOST_SLICES = 200
RECALL_ROWS = 200
RECALL_CHARACTERS = 160


@dataclass(frozen=True, eq=False)
class Rows:
    name: str  # TEST, TRAINED, or a gate's own data
    examples: Sequence[Example]
    answer_columns: Collection[str] = ()
    keep_together: str | None = None
    answered_by_teacher: bool = False

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def fingerprint(self) -> str:
        return digest([example.as_row() for example in self.examples])

    @cached_property
    def groups(self) -> Indices:
        """A number for each row, shared with its twins and with the rows of its keep_together value."""
        asked = [twins.asked(example, with_system=True) or "(empty)" for example in self.examples]
        _, distinct, prompt_of = np.unique(np.array(asked, dtype=object), return_index=True, return_inverse=True)
        signatures = [
            twins.signatures_of(twins.asked(self.examples[at], with_system=False) or "(empty)") for at in distinct
        ]
        first = distinct[twins.twin_groups(signatures, lambda prompt: asked[distinct[prompt]])[prompt_of]]
        owners: dict[str, int] = {}
        owned = (as_text(cell(example.meta, self.keep_together or "")).strip().casefold() for example in self.examples)
        second = [
            owners.setdefault(owner, at) if owner and self.keep_together else at for at, owner in enumerate(owned)
        ]
        return twins.linked(len(self), np.tile(np.arange(len(self)), 2), np.concatenate([first, second]))

    def slices(self, columns: Sequence[str]) -> list[str]:
        """Each row's slice. Values that differ only in case are one."""
        spelled: dict[str, str] = {}
        names = [" / ".join(values) for values in zip(*map(self._column, columns), strict=True)]
        names = [spelled.setdefault(name.casefold(), name) for name in names]
        if len(spelled) > MOST_SLICES or len(spelled) == len(self) > 10:
            raise InputError(
                f"by: {', '.join(columns)} has {len(spelled):,} values in {len(self):,} rows. Name a coarser column."
            )
        return names

    def seen_among(self, trained: Iterable[Example], scrubber: Scrubber) -> list[str]:
        """The ids of the rows that repeat a trained prompt, or its question and answer under another system prompt."""
        ids: dict[str, list[str]] = {}
        scrubber.expect(text for example in self.examples for _, text in texts_of(example))
        for example in self.examples:
            # Training saw the row with stand-ins for its contacts.
            for key in {*_sameness(example), *_sameness(scrubber.scrub(example).example)}:
                ids.setdefault(key, []).append(example.id)
        return list(dict.fromkeys(id for example in trained for key in _sameness(example) for id in ids.pop(key, ())))

    def _column(self, column: str) -> list[str]:
        cells = [cell(example.meta, column, missing=...) for example in self.examples]
        if all(value is ... for value in cells):
            if column_key(column) not in {ANSWER, *map(column_key, self.answer_columns)}:
                known = dict.fromkeys(
                    [*(name for row in self.examples for name in row.meta), *self.answer_columns, ANSWER]
                )
                raise InputError(f"by: no row has a column {column}. {suggest(column, known)}")
            cells = [example.answer["content"] for example in self.examples]
        return [("" if value is ... else as_text(value).strip()) or EMPTY for value in cells]


def recall_rows(trained: Iterable[Example]) -> Rows:
    """A fixed sample of long answers. One that training repeats was meant to be learned by heart, and is left out."""
    counts: Counter[str] = Counter()

    def first_sightings() -> Iterable[Example]:
        for example in trained:
            if len(text := example.answer["content"]) >= RECALL_CHARACTERS:
                counts[digest(text)] += 1
                if counts[digest(text)] == 1:
                    yield example

    sample = heapq.nsmallest(10 * RECALL_ROWS, first_sightings(), key=lambda row: digest(row.answer["content"]))
    return Rows(TRAINED, [row for row in sample if counts[digest(row.answer["content"])] == 1][:RECALL_ROWS])


def _sameness(example: Example) -> list[str]:
    keys = [digest(twins.asked(example, with_system=True))]
    if example.has_answer:
        answer = [STAND_IN.sub("@", example.answer["content"].strip()), example.answer.get("tool_calls")]
        keys.append(digest([twins.asked(example, with_system=False), answer]))
    return keys
