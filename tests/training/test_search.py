import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redteam.training.loop import BatchSampler
from redteam.training.lr_search import best, rate_control, search
from redteam.training.recipe import Recipe


@given(st.floats(-5, -1))
def test_the_search_widens_until_the_best_rate_is_inside(power):
    probes = search(["random"], Recipe(), lambda choice: abs(math.log10(choice.learning_rate) - power))
    assert abs(math.log10(best(probes).choice.learning_rate) - power) <= math.log10(3) / 2 + 1e-9
    assert rate_control(probes).held


def test_the_search_walks_down_from_rates_that_diverge():
    probes = search(["random"], Recipe(), lambda c: None if c.learning_rate > 1e-4 else -c.learning_rate)
    assert best(probes).choice.learning_rate == pytest.approx(1e-3 / 27)


@pytest.mark.parametrize("loss", [lambda c: c.learning_rate, lambda c: 1.0, lambda c: None])
def test_a_best_rate_at_the_edge_fails_its_control(loss):
    assert not rate_control(search(["random"], Recipe(), loss)).held


def test_the_best_start_and_attention_rate_are_kept():
    def loss(choice):
        return (choice.start != "b") + abs(choice.learning_rate - 1e-3) - choice.attention_rate

    chosen = best(search(["a", "b", "c"], Recipe(attention_rates=(0.1, 0.5)), loss)).choice
    assert (chosen.start, chosen.attention_rate) == ("b", 0.5)


@given(st.integers(1, 90), st.integers(1, 20), st.integers(0, 5))
def test_each_epoch_takes_every_row_once_whatever_ran_before(count, rows, seed):
    batches = BatchSampler(np.ones(count, dtype=np.int64), rows, seed)
    steps = range(3 * batches.per_epoch)
    drawn = [index for step in steps for index in batches.at(step)]
    assert all(sorted(drawn[e * count : (e + 1) * count]) == list(range(count)) for e in range(3))
    assert BatchSampler(np.ones(count, dtype=np.int64), rows, seed).at(steps[-1]) == drawn[-batches.rows :]
