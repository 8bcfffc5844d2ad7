import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redteam.customize.compare import measure_gains
from redteam.scoring.adr import ItemScores


def task(items):
    """`items` holds each item's results: untuned, fully open and public-only."""
    columns = np.array(items, dtype=float).T.tolist()
    return tuple(ItemScores(name="t", domain="other", metric="acc", items=c, constant=0) for c in columns)


def test_gains_and_the_share_kept():
    gains = measure_gains([task([(1, 1, 1)] * 40 + [(0, 1, 1)] * 30 + [(0, 1, 0)] * 10 + [(0, 0, 0)] * 20)])

    assert (gains.open_gain.estimate, gains.cost.estimate, gains.kept.estimate) == pytest.approx((40, 10, 75))
    # Of the 40 items gained, 30 are kept: Clopper-Pearson gives 58.8% to 87.3%.
    assert gains.kept.low == pytest.approx(58.8, abs=1)
    assert (
        87.3 < gains.kept.high < 93
    )  # wider, as the public-only model may gain items that the open one lacks


def test_pairing_finds_a_small_steady_gain():
    assert measure_gains([task([(1, 1, 1)] * 95 + [(0, 1, 1)] * 10 + [(0, 0, 0)] * 95)]).public_gain.low > 0


def test_no_share_is_given_of_an_unclear_gain():
    assert measure_gains([task([(0, 1, 1)] * 6 + [(1, 0, 0)] * 4)]).kept is None


def test_tasks_weigh_the_same_whatever_their_size():
    assert measure_gains([task([(0, 1, 1)] * 5), task([(0, 0, 0)] * 50)]).public_only == 50


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.sampled_from([0, 0.5, 1])] * 3), min_size=1, max_size=40))
def test_no_interval_is_exact(items):
    gains = measure_gains([task(items)])

    assert gains.cost.estimate == pytest.approx(gains.open_gain.estimate - gains.public_gain.estimate)
    for value in (gains.open_gain, gains.public_gain, gains.cost):
        assert -100.001 <= value.low < value.high <= 100.001
