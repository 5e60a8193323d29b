"""Partitioning whole groups of rows into train, validation and test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from retort.io.files import digest


@dataclass(frozen=True, slots=True)
class Group:
    key: int  # taken from its rows' contents, so that their order in the file doesn't matter
    size: int
    stratum: str = ""


def split(groups: Sequence[Group], shares: Mapping[str, float], seed: int) -> list[str]:
    """The part of each group. Every stratum gives each held-out part its share, and keeps a group for training."""
    order = sorted(range(len(groups)), key=lambda i: (groups[i].stratum, digest([seed, groups[i].key])))
    parts = ["train"] * len(groups)
    # What a stratum can't give, because its groups are too large or too few, the next ones make up.
    owed = {part: 0.0 for part, share in shares.items() if share}
    if not owed:
        return parts
    for _, run in groupby(order, key=lambda index: groups[index].stratum):
        members = list(run)
        for part in owed:
            owed[part] += shares[part] * sum(groups[index].size for index in members)
        largest = max(reversed(members), key=lambda index: groups[index].size)
        for index in members:
            part = max(owed, key=owed.__getitem__)
            if index != largest and groups[index].size <= owed[part] + 0.5:
                parts[index] = part
                owed[part] -= groups[index].size
    for part in sorted(set(owed) - set(parts)):
        spare = [index for index in order if parts[index] == "train"]
        if len(spare) > 1:
            parts[min(spare, key=lambda index: groups[index].size)] = part
    return parts
