"""Packs: threads laid out as one flat row, with every common prefix stored once.

Sorted by their tokens, threads are the depth-first walk of a prefix tree. Each adds to the row only the tokens
that the one before it didn't have, and its *path* lists where in the row all of its tokens lie.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from retort.encoding import Thread

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Token sequences merged into one row. paths[i] indexes the row, so that ids[paths[i]] is sequence i."""

    ids: Indices
    positions: Indices
    paths: list[Indices]

    @staticmethod
    def of(sequences: Sequence[Ids]) -> "Tree":
        """Any order is right; sorted order shares the most."""
        size = 0
        paths, pieces, positions = [], [], []
        path = np.empty(0, dtype=np.int64)
        for sequence, shared in zip(sequences, shared_lengths(sequences), strict=True):
            added = len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(size, size + added)])
            paths.append(path)
            pieces.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            size += added
        return Tree(np.concatenate(pieces).astype(np.int64), np.concatenate(positions), paths)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Pack:
    """One forward pass. For each supervised token, in thread order: the place that predicts it, its id and weight."""

    threads: list[Thread]
    members: list[int]  # where each thread stood in the list that was cut
    tree: Tree
    sources: Indices
    targets: Indices
    weights: NDArray[np.float32]

    @staticmethod
    def of(threads: Sequence[Thread], members: Sequence[int]) -> "Pack":
        chosen = [threads[member] for member in members]
        tree = Tree.of([_read(thread) for thread in chosen])
        supervised = [np.flatnonzero(thread.weights) for thread in chosen]
        return Pack(
            threads=chosen,
            members=list(members),
            tree=tree,
            sources=np.concatenate([path[at - 1] for path, at in zip(tree.paths, supervised, strict=True)]),
            targets=np.concatenate([t.ids[at] for t, at in zip(chosen, supervised, strict=True)]).astype(np.int64),
            weights=np.concatenate(
                [t.weights[at] * np.float32(t.scale) for t, at in zip(chosen, supervised, strict=True)]
            ),
        )


def cut_into_packs(threads: Sequence[Thread], pack_tokens: int) -> list[Pack]:
    return [Pack.of(threads, members) for members in group([_read(thread) for thread in threads], pack_tokens)]


def group(sequences: Sequence[Ids], limit: int) -> Iterator[list[int]]:
    """Indices of sequences, in groups whose trees hold at most `limit` tokens. A longer sequence stands alone."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    members: list[int] = []
    size = 0
    for index, shared in zip(order, shared_lengths([sequences[index] for index in order]), strict=True):
        size += len(sequences[index]) - shared
        if members and size > limit:
            yield members
            members, size = [], len(sequences[index])
        members.append(index)
    if members:
        yield members


def shared_lengths(sequences: Sequence[Ids]) -> list[int]:
    """How many leading tokens each sequence has in common with the one before."""
    return [common_prefix(before, sequence) for before, sequence in pairwise([np.empty(0, np.int32), *sequences])]


def shared_by_all(sequences: Sequence[Ids]) -> int:
    return min(shared_lengths(sequences)[1:], default=0)


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _read(thread: Thread) -> Ids:
    """The last token is predicted, but predicts nothing."""
    return thread.ids[:-1]
