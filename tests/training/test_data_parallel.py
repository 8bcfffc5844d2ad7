from hypothesis import given
from hypothesis import strategies as st

from redteam.training.data_parallel import split


@given(st.lists(st.integers(1, 60), min_size=1, max_size=20), st.integers(1, 8))
def test_devices_share_a_batch_evenly(lengths, count):
    shares = split(range(len(lengths)), lengths, count)
    assert [row for share in shares for row in share] == list(range(len(lengths)))
    assert all(sum(lengths[row] for row in share) <= sum(lengths) / count + max(lengths) for share in shares)
