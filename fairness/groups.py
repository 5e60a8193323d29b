"""Rows' demographic groups, which come from a column and never from a name, and the order that makes groups meet."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from data_prep.readers.records import as_text, cell
from retort.config.schema import Config
from retort.engine.packing import Indices
from retort.errors import InputError, suggest
from retort.example import Example

NO_GROUP = ""
FEWEST_A_STEP = 4


def groups_of(examples: Iterable[Example], column: str) -> list[str]:
    """Values that differ only in case are one group."""
    spelled: dict[str, str] = {}
    groups, columns = [], dict[str, None]()
    for example in examples:
        value = as_text(cell(example.meta, column)).strip()
        groups.append(spelled.setdefault(value.casefold(), value))
        columns |= dict.fromkeys(example.meta)
    if not (found := set(groups) - {NO_GROUP}):
        hint = f" {suggest(column, columns)}" if columns else ""
        raise InputError(
            f"data.group: no row has a value in a column {column}, apart from its prompt and answer.{hint}"
        )
    if len(found) == 1:
        raise InputError(f"data.group: every row's {column} is {found.pop()}, so there are no groups to compare.")
    return groups


def refuse_small_steps(groups: Sequence[str], config: Config, task_share: float) -> None:
    counts = Counter(group for group in groups if group != NO_GROUP)
    name, count = counts.most_common()[-1]
    if count < FEWEST_A_STEP:
        raise InputError(
            f"data.group: only {count} training rows are in the group {name}. Merge it with another, or blank it."
        )
    share = (counts.total() / len(counts) if config.fairness.balance else count) / len(groups) * task_share
    if config.train.batch_size * share < FEWEST_A_STEP - 1e-9:
        balancing = "" if config.fairness.balance else ", or fairness.balance=true"
        raise InputError(
            f"train.batch_size={config.train.batch_size} leaves under {FEWEST_A_STEP} examples a Step for the "
            f"group {name}, too few to see a gap. "
            f"Set train.batch_size={math.ceil(FEWEST_A_STEP / share)} or more{balancing}."
        )


def interleaved(groups: Sequence[str], rng: np.random.RandomState, *, balance: bool) -> Indices:
    """An epoch with each group spread evenly. With `balance` groups are equally frequent, and small ones repeat."""
    labels = np.array(groups, dtype=object)
    names = sorted(set(groups))
    members = {name: np.flatnonzero(labels == name) for name in names}
    sizes = {name: len(rows) for name, rows in members.items()}
    if balance:
        grouped = [name for name in names if name != NO_GROUP]
        each, spare = divmod(sum(sizes[name] for name in grouped), len(grouped))
        sizes |= {name: each + (rank < spare) for rank, name in enumerate(grouped)}
    rows = np.concatenate([np.resize(rng.permutation(members[name]), sizes[name]) for name in names])
    places = np.concatenate([(np.arange(sizes[name]) + 0.5) / sizes[name] for name in names])
    order: Indices = rows[np.argsort(places, kind="stable")]
    return order
