from itertools import combinations, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from retort.engine.packing import PASS_COST, group, packs_for_rank, partition
from retort.tokenization.encoder import TokenSequence


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=12), st.integers(1, 40))
def test_packs_hold_every_sequence_once_and_every_prefix_once(rows, limit):
    sequences = [
        TokenSequence(np.array(row, np.int32), np.array([0] + [1] * (len(row) - 1), np.float32)) for row in rows
    ]
    packs = packs_for_rank(sequences, limit)
    assert sorted(member for pack in packs for member in pack.members) == list(range(len(rows)))
    for pack in packs:
        held = [rows[member] for member in pack.members]
        assert len(pack.tree) <= limit or len(held) == 1
        assert len(pack.tree) == len({tuple(row[:end]) for row in held for end in range(1, len(row))})
        assert pack.targets.tolist() == [token for row in held for token in row[1:]]
        assert pack.tree.ids[pack.sources].tolist() == [token for row in held for token in row[:-1]]
        assert pack.tree.positions[pack.sources].tolist() == [place for row in held for place in range(len(row) - 1)]


ROWS = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=8)


@given(ROWS, st.integers(1, 20), st.integers(2, 5))
def test_ranks_hold_every_sequence_once_between_them_in_as_many_packs_each(rows, limit, ranks):
    sequences = [
        TokenSequence(np.array(row, np.int32), np.array([0] + [1] * (len(row) - 1), np.float32)) for row in rows
    ]
    shares = [packs_for_rank(sequences, limit, rank, ranks) for rank in range(ranks)]
    assert len(set(map(len, shares))) == 1
    assert sorted(member for share in shares for pack in share for member in pack.members) == list(range(len(rows)))
    assert sum(pack.weights.sum() for share in shares for pack in share) == sum(len(row) - 1 for row in rows)


@given(ROWS, st.integers(9, 20))
def test_no_other_cuts_would_compute_less(rows, limit):
    rows = sorted(rows)

    def size(some):
        return len({tuple(row[:end]) for row in some for end in range(1, len(row) + 1)})

    ways = (
        [size(rows[start:end]) for start, end in pairwise([0, *cuts, len(rows)])]
        for count in range(len(rows))
        for cuts in combinations(range(1, len(rows)), count)
    )
    least = min(sum(sizes) + PASS_COST * len(sizes) for sizes in ways if max(sizes) <= limit)
    groups = group([np.array(row, np.int32) for row in rows], limit)
    assert sum(size([rows[at] for at in members]) + PASS_COST for members in groups) == least


def test_the_questions_on_one_document_stay_on_one_rank():
    sequences = [np.array([7] * 50 + [at % 4] * 100 + [at] * 5, np.int32) for at in range(16)]
    assert sorted(len({at % 4 for at in hand}) for hand in partition(sequences, 2)) == [2, 2]
