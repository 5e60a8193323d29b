"""The rows that a gate is judged on: their near-duplicates, their slices, and whether a model has seen them."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from data_prep import dedup
from data_prep.labels import answer_of, are_short, is_json, recurring
from data_prep.readers.records import as_text, cell, column_key
from data_prep.seen import Hashes, hashes_of_row, holds_most_text
from eval.metrics.definition import Unfit, listed
from retort.engine.packing import Indices
from retort.errors import InputError, suggest
from retort.example import Example
from retort.io.files import digest
from retort.privacy.scrub import Scrubber, texts_of

TEST, TRAINED, REPLAY = "test", "train", "replay"
ANSWER = "answer"  # as a column to slice by
REFERENCES = "references"
EMPTY = "(empty)"
MOST_SLICES = 200
PROBED_ROWS = 200
PROBED_CHARACTERS = 160


@dataclass(frozen=True, eq=False)
class Rows:
    name: str  # TEST, TRAINED, or a gate's own data
    examples: Sequence[Example]
    answer_columns: Collection[str] = ()
    keep_together: str | None = None
    answered_by_teacher: bool = False
    lost: Sequence[tuple[Example, str]] = ()  # test prompts that the teacher left with no reference, and why
    source: "Rows | None" = None  # that these were made from, by pooling or with another system prompt

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint if self.source else digest([example.as_row() for example in self.examples])

    @cached_property
    def groups(self) -> Indices:
        """A number for each row, shared with its near-duplicates, its source row and its keep_together value."""
        asked = [dedup.asked(example, with_system=True) or "(empty)" for example in self.examples]
        similar = dedup.prompt_groups(
            np.array(asked, dtype=object),
            lambda at: dedup.signatures_of(dedup.asked(self.examples[at], with_system=False) or "(empty)"),
            asked.__getitem__,
        )
        documents = dedup.joined(similar, (row.source_id * (row.source_id != row.id) for row in self.examples))
        return dedup.joined(documents, self.owners)

    @property
    def owners(self) -> list[str]:
        """Each row's value in the keep_together column, which may be blank."""
        cells = (cell(row.meta, self.keep_together) if self.keep_together else "" for row in self.examples)
        return [as_text(value).strip().casefold() for value in cells]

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

    def seen_among(self, trained: Hashes, scrubber: Callable[[], Scrubber]) -> list[str]:
        """The ids of the rows that repeat a trained prompt, or its question and answer under another system prompt."""
        if not len(trained):
            return []
        scrubbing = scrubber()
        scrubbing.expect(text for example in self.examples for _, text in texts_of(example))
        # Training saw the row with stand-ins for its contacts.
        owned = [
            (example.id, value)
            for example in self.examples
            for value in {*hashes_of_row(example), *hashes_of_row(scrubbing.scrub(example).example)}
        ]
        is_seen = np.isin(np.array([value for _, value in owned], dtype=np.uint64), trained)
        texts = (example.id for example in self.examples if holds_most_text(trained, example))
        return list(dict.fromkeys([*(id for id, _ in compress(owned, is_seen)), *texts]))

    def pooled(self, by: Sequence[str]) -> "Rows":
        """Makes one case of the rows that have the same prompt and slice. Labels that conflict stay apart."""
        names, answered = self.slices(by) if by else [""] * len(self), [row for row in self.examples if row.has_answer]
        cases: dict[str, list[Example]] = {}
        for example, name in zip(self.examples, names, strict=True):
            is_prose = example.has_answer and not example.answer.get("tool_calls") and not is_json(answer_of(example))
            cases.setdefault(digest([example.prompt, example.tools, name] if is_prose else example.id), []).append(
                example
            )
        if len(cases) == len(self) or are_short(answered):
            return self
        labels, pooled = recurring(answered), []
        for rows in cases.values():
            pooled += rows if labels.issuperset(map(answer_of, rows)) else [_with_references(rows)]
        return self if len(pooled) == len(self) else replace(self, examples=pooled, source=self)

    def with_system(self, system: str, instead_of: str) -> "Rows":
        """Gives each row `system` in place of `instead_of`. A row's own system prompt stays."""

        def changed(example: Example) -> Example:
            has_one = example.messages[0]["role"] == "system"
            if example.is_text or (has_one and example.messages[0]["content"].strip() != instead_of.strip()):
                return example
            opening = [{"role": "system", "content": system}] if system else []
            return replace(example, messages=[*opening, *example.messages[has_one:]])

        if system.strip() == instead_of.strip():
            return self
        return replace(self, examples=list(map(changed, self.examples)), source=self.source or self)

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


def lost_prompts(prepared: Iterable[Example], reasons: Mapping[str, str]) -> list[tuple[Example, str]]:
    """Returns the test rows that the teacher stage set aside. `reasons` are its own, by the rows' ids."""
    return [(example, reasons[example.id]) for example in prepared if example.id in reasons] if reasons else []


def memorization_rows(trained: Iterable[Example]) -> Rows:
    """A fixed sample of long answers. One that training repeats was meant to be learned by heart, and is left out."""
    counts: Counter[str] = Counter()

    def first_sightings() -> Iterable[Example]:
        for example in trained:
            if len(text := example.answer["content"]) >= PROBED_CHARACTERS:
                counts[digest(text)] += 1
                if counts[digest(text)] == 1:
                    yield example

    sample = heapq.nsmallest(10 * PROBED_ROWS, first_sightings(), key=lambda row: digest(row.answer["content"]))
    return Rows(TRAINED, [row for row in sample if counts[digest(row.answer["content"])] == 1][:PROBED_ROWS])


def _with_references(rows: Sequence[Example]) -> Example:
    first, *others = rows
    if not others:
        return first
    try:
        references = [*map(answer_of, others), *(text for row in rows for text in listed(cell(row.meta, REFERENCES)))]
    except Unfit as problem:
        raise InputError(f"a row with the prompt of {first.id} {problem}.") from problem
    meta = {key: value for key, value in first.meta.items() if column_key(key) != REFERENCES}
    return replace(first, meta=meta | {REFERENCES: list(dict.fromkeys(references))})
