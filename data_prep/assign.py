"""Giving each usable row its part, so that nothing held out has a near-duplicate in train."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from data_prep import dedup
from data_prep.near_duplicates import TEMPLATE_PROMPTS
from data_prep.overlap import Overlap, overlaps, refuse_large_overlap
from data_prep.screen import Row
from data_prep.split import Group, split
from data_prep.spool import Spool
from retort.config.schema import DataConfig
from retort.engine.packing import Indices
from retort.errors import InputError
from retort.example import Example

MOST_HELD_OUT = 0.5


@dataclass(frozen=True, slots=True)
class Placed:
    row: Row
    place: str  # its part, or the reason it has none
    match: Row | None = None  # the held-out row that it overlaps


def assign(
    rows: Sequence[Row], examples: Spool[Example], data: DataConfig, shares: Mapping[str, float], seed: int
) -> Iterator[Placed]:
    """Yields every row. The order depends on the rows' contents alone."""
    rows = sorted(rows, key=lambda row: (row.content_key, row.meta_key))
    alike = _alike(rows, examples)
    found: dict[int, Overlap] = overlaps(rows, alike.tolist(), examples, data)
    refuse_large_overlap(rows, found, data)
    repeats = _repeats(rows) if data.deduplicate else set()

    pool: dict[int, list[Row]] = {}
    for at, (row, label) in enumerate(zip(rows, _relatives(rows, alike).tolist(), strict=True)):
        if at in found:
            yield Placed(row, "twin_of_held_out", found[at].match)
        elif at in repeats:
            yield Placed(row, "duplicate")
        elif row.is_inherited and row.part != "train":
            yield Placed(row, "trained_on_by_parent")
        elif row.part == "train":
            pool.setdefault(label, []).append(row)
        else:
            yield Placed(row, row.part)

    own = [row for members in pool.values() for row in members if not row.trains_only]
    for label in [label for label, members in pool.items() if any(r.trains_only or r.is_inherited for r in members)]:
        yield from (Placed(row, "train") for row in pool.pop(label))
    shares = _of_the_rest(shares, len(own), sum(map(len, pool.values())))
    groups = [Group(members[0].content_key, len(members), _usual_stratum(members)) for members in pool.values()]
    if len({group.stratum for group in groups}) > max(1, sum(group.size for group in groups) / 2):
        raise InputError(
            f"data.stratify: most rows have a value of {data.stratify} all their own. Name a coarser column."
        )
    for members, part in zip(pool.values(), split(groups, shares, seed), strict=True):
        yield from (Placed(row, part) for row in members)


def _of_the_rest(shares: Mapping[str, float], rows: int, rest: int) -> Mapping[str, float]:
    """Raises the shares where only some rows may be held out. Half of those still train, or as many as were to."""
    if not 0 < rest < rows or not (total := sum(shares.values())):
        return shares
    return {part: share * max(1, min(rows / rest, MOST_HELD_OUT / total)) for part, share in shares.items()}


def _repeats(rows: Sequence[Row]) -> set[int]:
    """Returns the places of the copies to drop. A prompt's different answers keep their proportions exactly."""
    counts = Counter(row.task_key for row in rows)
    repeated = [at for at, row in enumerate(rows) if counts[row.task_key] > 1]

    def prompt(at: int) -> tuple[str, int]:
        return rows[at].part, rows[at].task_key

    dropped: set[int] = set()
    for _, places in groupby(sorted(repeated, key=prompt), key=prompt):
        kinds = [list(copies) for _, copies in groupby(places, key=lambda at: rows[at].content_key)]
        divisor = math.gcd(*map(len, kinds))
        has_one_answer = len({rows[copies[0]].answer_key for copies in kinds}) == 1
        dropped.update(at for copies in kinds for at in copies[1 if has_one_answer else len(copies) // divisor :])
    return dropped


def _usual_stratum(members: Sequence[Row]) -> str:
    return members[0].stratum if len(members) == 1 else Counter(row.stratum for row in members).most_common(1)[0][0]


def _alike(rows: Sequence[Row], examples: Spool[Example]) -> Indices:
    """Returns a number for each row, which it shares with those whose prompts are like its own."""
    keys = np.array([row.folded_key for row in rows], dtype=np.uint64)
    similar = dedup.prompt_groups(
        keys, lambda at: rows[at].signatures, lambda at: dedup.asked(examples[rows[at].index], with_system=True)
    )
    # MinHash can miss a short prompt that is only punctuated otherwise. Where many are, punctuation is their subject.
    pairs = np.array([(row.letters_key, row.folded_key) for row in rows], dtype=np.uint64)
    spellings, places = np.unique(pairs, axis=0, return_index=True)
    _, starts, sizes = np.unique(spellings[:, 0], return_index=True, return_counts=True)
    groups, is_few = similar[places], np.repeat(sizes < TEMPLATE_PROMPTS, sizes)
    return dedup.linked(len(rows), groups[is_few], np.repeat(groups[starts], sizes)[is_few])[similar]


def _relatives(rows: Sequence[Row], alike: Indices) -> Indices:
    """Rows are related by alike prompts, by the keep_together column, or by one being the start of the other."""
    whole = {row.content_key: at for at, row in enumerate(rows)} if any(row.earlier_keys for row in rows) else {}
    starts = [(at, whole[key]) for at, row in enumerate(rows) for key in row.earlier_keys if key in whole]
    return dedup.joined(alike, (row.together for row in rows), starts)
