"""Packs: sequences laid out as one flat row, with every common prefix stored once.

Sorted by their tokens, sequences are the depth-first walk of a prefix tree. Each adds to the row only the tokens
that the one before it didn't have, and its *path* lists where in the row all of its tokens lie.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from retort.tokenization.encoder import TokenSequence

Ids = NDArray[np.int32]
Indices = NDArray[np.int64]
PASS_COST = 32  # of one more forward pass, in tokens
PADDED_PASS_COST = 1 / 8  # of a full Pack, since recurrent layers launch many small kernels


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

    def adding_paths(self) -> list[Indices]:
        """Returns the paths that add tokens to the row. The others lie within the path before them."""
        ends = np.maximum.accumulate([-1, *(path[-1] for path in self.paths)])
        return [path for path, end in zip(self.paths, ends, strict=False) if path[-1] > end]


@dataclass(frozen=True)
class Pack:
    """One forward pass. For each supervised token, in sequence order: the place that predicts it, its id and weight."""

    sequences: list[TokenSequence]
    members: list[int]  # where each sequence stood in the list that was cut
    tree: Tree
    sources: Indices
    targets: Indices
    weights: NDArray[np.float32]

    @staticmethod
    def of(sequences: Sequence[TokenSequence], members: Sequence[int]) -> "Pack":
        chosen = [sequences[member] for member in members]
        tree = Tree.of([_read(sequence) for sequence in chosen])
        supervised = [np.flatnonzero(sequence.weights) for sequence in chosen]
        return Pack(
            sequences=chosen,
            members=list(members),
            tree=tree,
            sources=np.concatenate([path[at - 1] for path, at in zip(tree.paths, supervised, strict=True)]),
            targets=np.concatenate([t.ids[at] for t, at in zip(chosen, supervised, strict=True)]).astype(np.int64),
            weights=np.concatenate(
                [t.weights[at] * np.float32(t.scale) for t, at in zip(chosen, supervised, strict=True)]
            ),
        )

    def by_member(self, values: NDArray[np.float32]) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Splits a value for each supervised token among the members."""
        ends = np.cumsum([sequence.supervised_tokens for sequence in self.sequences])
        return zip(self.members, np.split(values, ends[:-1]), strict=bool(self.members))

    @staticmethod
    def idle() -> "Pack":
        """One token of no weight, for a rank that has to keep step with the others."""
        sequence = TokenSequence(np.zeros(2, np.int32), np.array([0, 1], np.float32), scale=0)
        return replace(Pack.of([sequence], [0]), members=[])


def packs_for_rank(
    sequences: Sequence[TokenSequence], pack_tokens: int, rank: int = 0, ranks: int = 1, padded: bool = False
) -> list[Pack]:
    """Every rank gets the same number, some of them idle, since the ranks go through a sharded model in step."""
    inputs = [_read(sequence) for sequence in sequences]
    starts = [at for at, sequence in enumerate(sequences) if not sequence.joins_previous]
    units = [range(*ends) for ends in pairwise([*starts, len(sequences)])]
    sized = [_as_one([inputs[at] for at in unit], padded) for unit in units]

    def cut(shard: list[int]) -> Iterator[list[int]]:
        for places in (group_by_length if padded else group)([sized[unit] for unit in shard], pack_tokens):
            members = [member for place in places for member in units[shard[place]]]
            yield members if padded else sorted(members, key=lambda member: inputs[member].tobytes())

    shards = [list(cut(shard)) for shard in partition(sized, ranks)]
    own = [Pack.of(sequences, members) for members in shards[rank]]
    return own + [Pack.idle() for _ in range(max(map(len, shards)) - len(own))]


def _as_one(sequences: Sequence[Ids], padded: bool) -> Ids:
    """Returns a stand-in for sequences that share a Pack, with as many tokens as they take there."""
    if len(sequences) == 1:
        return sequences[0]
    if padded:
        return np.tile(max(sequences, key=len), len(sequences))
    return np.concatenate([ids[kept:] for ids, kept in zip(sequences, shared_lengths(sequences), strict=True)])


def partition(sequences: Sequence[Ids], ranks: int) -> list[list[int]]:
    """Splits the indices among the ranks, with about as many tokens each. Sequences that share much stay together."""
    if ranks == 1:
        return [list(range(len(sequences)))]
    order, shared = in_order(sequences)
    common = min(shared[1:], default=0)
    added = [len(sequences[index]) - max(kept, common) for index, kept in zip(order, shared, strict=True)]
    fair, bundles, costs = sum(added) / ranks, list[list[int]](), list[int]()
    for index, kept, new in zip(order, shared, added, strict=True):
        if bundles and kept - common > new and costs[-1] + new <= fair:
            bundles[-1].append(index)
            costs[-1] += new
        else:
            bundles.append([index])
            costs.append(len(sequences[index]) - common + 1)
    shards, loads = [list[int]() for _ in range(ranks)], [0] * ranks
    for cost, bundle in sorted(zip(costs, bundles, strict=True), reverse=True):
        lightest = loads.index(min(loads))
        shards[lightest] += bundle
        loads[lightest] += cost
    return shards


def group(sequences: Sequence[Ids], limit: int) -> list[list[int]]:
    """Indices of sequences, in groups whose trees hold at most `limit` tokens. A longer sequence stands alone.

    A cut computes again what the sequences on its two sides share, so the cuts go where that adds up to the least.
    """
    order, shared = in_order(sequences)
    added = np.cumsum([0, *(len(sequences[index]) - kept for index, kept in zip(order, shared, strict=True))])
    # least[end] is the cheapest way to cut the first `end`, whose last group begins at begins[end].
    least, begins, repeated = np.zeros(len(added), np.int64), [0], np.array(shared, np.int64)
    first = 0
    for end in range(1, len(added)):
        while first < end - 1 and repeated[first] + added[end] - added[first] > limit:
            first += 1
        costs = least[first:end] + repeated[first:end]
        begins.append(first + int(costs.argmin()))
        least[end] = costs.min() + PASS_COST
    return _cut(order, begins)


def group_by_length(sequences: Sequence[Ids], limit: int) -> list[list[int]]:
    """Returns indices of sequences, in groups that hold at most `limit` tokens once padded to their longest.

    The cuts go where padding and further passes add up to the least.
    """
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    least, begins = np.zeros(len(order) + 1), [0]
    for end, width in enumerate((len(sequences[index]) for index in order), 1):
        first = max(0, end - max(1, limit // width))
        costs = least[first:end] + width * (end - np.arange(first, end))
        begins.append(first + int(costs.argmin()))
        least[end] = costs.min() + limit * PADDED_PASS_COST
    return _cut(order, begins)


def _cut(order: list[int], begins: list[int]) -> list[list[int]]:
    """Cuts `order` into groups, where the one that ends before `end` starts at begins[end]."""
    groups, end = [], len(order)
    while end:
        groups.append(order[begins[end] : end])
        end = begins[end]
    return groups[::-1]


def in_order(sequences: Sequence[Ids]) -> tuple[list[int], list[int]]:
    """The indices in prefix order, and what each shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    return order, shared_lengths([sequences[index] for index in order])


def shared_lengths(sequences: Sequence[Ids]) -> list[int]:
    """How many leading tokens each sequence has in common with the one before."""
    return [common_prefix(before, sequence) for before, sequence in pairwise([np.empty(0, np.int32), *sequences])]


def distinct_tokens(sequences: Sequence[Ids]) -> int:
    """Returns the size of the sequences' prefix tree."""
    return sum(map(len, sequences)) - sum(in_order(sequences)[1])


def shared_by_all(sequences: Sequence[Ids]) -> int:
    return min(shared_lengths(sequences)[1:], default=0)


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _read(sequence: TokenSequence) -> Ids:
    """The last token is predicted, but predicts nothing."""
    return sequence.ids[:-1]
