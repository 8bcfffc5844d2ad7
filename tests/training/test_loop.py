import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from redteam.training.loop import BatchSampler


@given(st.integers(1, 90), st.integers(1, 20), st.integers(0, 5))
def test_each_epoch_takes_every_row_once_whatever_ran_before(count, rows, seed):
    batches = BatchSampler(np.ones(count, dtype=np.int64), rows, seed)
    steps = range(3 * batches.per_epoch)
    drawn = [index for step in steps for index in batches.at(step)]
    assert all(sorted(drawn[e * count : (e + 1) * count]) == list(range(count)) for e in range(3))
    assert BatchSampler(np.ones(count, dtype=np.int64), rows, seed).at(steps[-1]) == drawn[-batches.rows :]
