import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redteam.planning.recommend import conclude, search


def searched(start, truth):
    """`truth` holds the verdicts of bottom:1, bottom:2, ..."""
    asked = {}

    def verdict(layers):
        assert 1 <= layers <= len(truth)
        assert layers not in asked
        asked[layers] = truth[layers - 1]
        return asked[layers]

    search(start, len(truth), verdict)
    return asked


def passing(asked):
    return [layers for layers, verdict in asked.items() if verdict == "pass"]


@given(st.integers(1, 100), st.integers(0, 40), st.integers(0, 3), st.integers(1, 40))
def test_it_finds_the_smallest_pass_in_few_audits(start, failing, unclear, passes):
    truth = ["fail"] * failing + ["inconclusive"] * unclear + ["pass"] * passes
    asked = searched(start, truth)
    assert min(passing(asked)) == failing + unclear + 1
    assert len(asked) <= 2 * math.log2(len(truth)) + 2
    assert conclude(asked, len(truth), out_of_time=False) == "found"


@given(st.integers(1, 40), st.lists(st.sampled_from(["pass", "fail", "inconclusive"]), max_size=40))
def test_whatever_the_verdicts_it_claims_only_what_they_show(start, truth):
    asked = searched(start, truth)
    outcome = conclude(asked, len(truth), out_of_time=False)
    assert (outcome == "found") == bool(passing(asked))
    if outcome == "found":
        fewest = min(passing(asked))
        assert fewest == 1 or fewest - 1 in asked
    assert (outcome == "none") == (not passing(asked) and truth[-1:] in ([], ["fail"]))


def test_a_right_prediction_costs_one_pass_and_one_fail():
    assert searched(5, ["fail"] * 4 + ["pass"] * 26) == {5: "pass", 4: "fail"}


def test_it_gallops_to_the_largest_set_before_it_says_none():
    assert list(searched(1, ["fail"] * 30)) == [1, 2, 4, 8, 16, 30]


@pytest.mark.parametrize("verdicts", [{}, {1: "fail"}, {2: "pass"}, {4: "fail"}])
def test_a_search_cut_short_is_inconclusive(verdicts):
    assert conclude(verdicts, 4, out_of_time=True) == "inconclusive"
