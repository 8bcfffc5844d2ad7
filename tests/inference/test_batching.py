import torch
from hypothesis import given
from hypothesis import strategies as st

from redteam.data.tokens import TokenRow
from redteam.inference.batching import Batcher, by_length, pad_rows

LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=20)


@given(LENGTHS, st.integers(1, 200))
def test_padded_batches_fit_and_take_the_longest_rows_first(lengths, most):
    found = list(by_length(lengths, most))
    assert [row for batch in found for row in batch] == sorted(range(len(lengths)), key=lambda n: -lengths[n])
    assert all(len(batch) == 1 or len(batch) * lengths[batch[0]] <= most for batch in found)
    assert all(lengths[batch[0]] <= 2 * lengths[batch[-1]] + 16 for batch in found)


@given(LENGTHS, st.integers(64, 400), st.integers(0, 20))
def test_each_job_runs_once_in_batches_that_shrink_to_the_memory(lengths, memory, padding):
    def run(batch):
        if len(batch) * batch[0] > memory:
            raise MemoryError
        return [-length for length in batch]

    found = list(Batcher(1000).map(run, lengths, lambda length: (1, length), padding=padding))
    assert [pair for batch in found for pair in batch] == [(n, -n) for n in sorted(lengths, reverse=True)]
    assert all(batch[0][0] - batch[-1][0] <= padding for batch in found)


def test_rows_are_padded_on_either_side_and_token_zero_is_real():
    rows, cpu = [TokenRow([0, 7, 8]), (9,)], torch.device("cpu")
    right, left = ([each.tolist() for each in pad_rows(rows, cpu, left=side)] for side in (False, True))
    assert right == [[[0, 7, 8], [9, 0, 0]], [[True, True, True], [True, False, False]]]
    assert left == [[[0, 7, 8], [0, 0, 9]], [[True, True, True], [False, False, True]]]
