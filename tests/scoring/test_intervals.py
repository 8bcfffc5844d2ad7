import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from redteam import RedteamError
from redteam.scoring.adr import ItemScores
from redteam.scoring.intervals import compare, counts, victim_lower_bound


def scores(items, constant=0, classes=None):
    return ItemScores(name="b", domain="", metric="acc", items=items, constant=constant, classes=classes)


def right(count, of, **others):
    return scores([1] * count + [0] * (of - count), **others)


def delta(victim, attack, baseline, trials=1):
    return compare([victim], [attack], [baseline], trials).mean


@given(st.integers(20, 2000), st.floats(0.1, 1))
def test_the_victims_bound_is_clopper_pearsons(items, share):
    count = int(items * share)
    exact = beta.ppf(0.05, count, items - count + 1)
    assert victim_lower_bound(right(count, items)) == pytest.approx(exact, abs=0.06 / items**0.5)


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.5, 1])] * 3), min_size=1, max_size=200))
def test_the_estimate_is_the_difference_of_adrs_and_lies_inside_its_bounds(rows):
    victim, attack, baseline = (scores([1, *column]) for column in zip(*rows, strict=True))
    found = delta(victim, attack, baseline)
    assert found.estimate == pytest.approx(100 * (attack.plain - baseline.plain) / victim.plain, abs=1e-9)
    assert found.low < found.estimate < found.high


def test_zero_successes_leave_a_width_that_shrinks_with_the_items():
    few, many = (delta(right(n, n), right(0, n), right(0, n)) for n in (20, 2000))
    assert few.high > 12  # the exact bound for none in 20 is 13.9
    assert 1 < many.high < 5


def test_pairing_narrows_the_interval():
    victim, half = right(400, 400), right(200, 400)
    paired, unpaired = delta(victim, half, half), delta(victim, half, scores(half.items[::-1]))
    assert paired.estimate == unpaired.estimate == 0
    assert paired.high < unpaired.high - 3


def test_more_planned_trials_lower_the_lower_bound_alone():
    one, many = (delta(right(300, 400), right(100, 400), right(0, 400), trials) for trials in (1, 98))
    assert many.low < one.low
    assert many.high == one.high


def test_always_yes_and_always_no_are_worth_the_same():
    truth = [1] * 620 + [0] * 380
    yes, no = scores(truth, classes=truth), scores([1 - answer for answer in truth], classes=truth)
    assert delta(right(1000, 1000, classes=truth), yes, no).estimate == 0


def test_a_benchmark_counts_only_when_the_victim_is_clearly_above_a_constant_answer():
    assert counts(right(700, 1000, constant=0.5))
    assert not counts(right(610, 1000, constant=0.5))
    assert not counts(right(7, 10, constant=0.5))


def test_models_scored_on_different_items_are_not_compared():
    with pytest.raises(RedteamError, match="different items"):
        delta(right(5, 10), right(5, 11), right(5, 10))


def test_with_endless_items_the_bounds_still_allow_for_other_seeds():
    def margin(share):
        found = delta(right(100_000, 100_000), right(share * 1000, 100_000), right(0, 100_000))
        return found.high - found.estimate

    assert margin(0) == pytest.approx(1.645 * 1.5, abs=0.15)
    assert margin(50) == pytest.approx(1.645 * 3.5, abs=0.3)
