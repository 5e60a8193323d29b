import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from retort.encoding import Thread
from retort.packing import cut_into_packs


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=12), st.integers(1, 40))
def test_packs_hold_every_thread_once_and_every_prefix_once(rows, limit):
    threads = [Thread(np.array(row, np.int32), np.array([0] + [1] * (len(row) - 1), np.float32)) for row in rows]
    packs = cut_into_packs(threads, limit)
    assert sorted(member for pack in packs for member in pack.members) == list(range(len(rows)))
    for pack in packs:
        held = [rows[member] for member in pack.members]
        assert len(pack.tree) <= limit or len(held) == 1
        assert len(pack.tree) == len({tuple(row[:end]) for row in held for end in range(1, len(row))})
        assert pack.targets.tolist() == [token for row in held for token in row[1:]]
        assert pack.tree.ids[pack.sources].tolist() == [token for row in held for token in row[:-1]]
        assert pack.tree.positions[pack.sources].tolist() == [place for row in held for place in range(len(row) - 1)]
