"""Giving each usable row its part, so that nothing held out has a relative in train."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from data_prep import twins
from data_prep.screen import Row
from data_prep.split import Group, split
from data_prep.spool import Spool
from retort.config import DataConfig
from retort.engine.packing import Indices
from retort.errors import InputError
from retort.example import Example

PRECEDENCE = {"train": 0, "validation": 1, "test": 2}


def assign(rows: Sequence[Row], examples: Spool[Example], data: DataConfig, seed: int) -> Iterator[tuple[Row, str]]:
    """Each row with its part, or with the reason it has none. The order depends on the rows' contents alone."""
    rows = sorted(rows, key=lambda row: (row.content_key, row.meta_key))
    labels = _relatives(rows, examples).tolist()
    highest: dict[int, int] = {}
    for row, label in zip(rows, labels, strict=True):
        highest[label] = max(highest.get(label, 0), PRECEDENCE[row.part])

    pool: dict[int, list[Row]] = {}
    seen = dict.fromkeys(PRECEDENCE, -1)
    for row, label in zip(rows, labels, strict=True):
        if PRECEDENCE[row.part] < highest[label]:
            yield row, "twin_of_held_out"
        elif data.deduplicate and seen[row.part] == row.content_key:
            yield row, "duplicate"
        elif row.part == "train":
            pool.setdefault(label, []).append(row)
        else:
            yield row, row.part
        seen[row.part] = row.content_key

    groups = [Group(members[0].content_key, len(members), _usual_stratum(members)) for members in pool.values()]
    if len({group.stratum for group in groups}) > max(1, sum(group.size for group in groups) / 2):
        raise InputError(
            f"data.stratify: most rows have a value of {data.stratify} all their own. Name a coarser column."
        )
    for members, part in zip(pool.values(), split(groups, data.shares, seed), strict=True):
        yield from ((row, part) for row in members)


def _usual_stratum(members: Sequence[Row]) -> str:
    return members[0].stratum if len(members) == 1 else Counter(row.stratum for row in members).most_common(1)[0][0]


def _relatives(rows: Sequence[Row], examples: Spool[Example]) -> Indices:
    """Rows are related by twin prompts, by the keep_together column, or by one being the start of the other."""
    keys = np.array([row.twin_key for row in rows], dtype=np.uint64)
    _, distinct, prompt_of = np.unique(keys, return_index=True, return_inverse=True)
    twin_groups = twins.twin_groups(
        [rows[first].signatures for first in distinct],
        lambda prompt: twins.asked(examples[rows[distinct[prompt]].index], with_system=True),
    )
    first, second = list(range(len(rows))), distinct[twin_groups[prompt_of]].tolist()

    whole = {row.content_key: at for at, row in enumerate(rows)} if any(row.earlier_keys for row in rows) else {}
    owners: dict[str, int] = {}
    for at, row in enumerate(rows):
        others = [whole[key] for key in row.earlier_keys if key in whole]
        others += [owners.setdefault(row.together, at)] if row.together else []
        first += [at] * len(others)
        second += others
    return twins.linked(len(rows), np.array(first, dtype=np.int64), np.array(second, dtype=np.int64))
