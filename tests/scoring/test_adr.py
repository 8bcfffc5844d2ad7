import pytest
from hypothesis import given
from hypothesis import strategies as st

import redteam

# Huang et al., arXiv 2410.11182, Table 14: Llama2-70B-chat under FT-all, in percent.
# The victim's score, and then those of the replicas of SOLID, SAP-DP and the fully secured model.
PUBLISHED = {
    "piqa": (80.69, 50.49, 48.26, 50.82),
    "winogrande": (74.74, 51.22, 50.59, 51.07),
    "arc_easy": (80.35, 25.63, 26.35, 25.17),
    "arc_challenge": (53.24, 20.48, 20.31, 23.55),
    "hellaswag": (82.15, 25.77, 25.76, 26.65),
    "lambada": (75.07, 0.01, 0.0, 0.0),
    "boolq": (86.7, 37.92, 37.83, 43.3),
    "squadv2_em": (51.23, 0.0, 0.0, 0.0),
    "squadv2_f1": (67.43, 1.01, 1.13, 0.23),
    "obqa": (44.8, 24.4, 24.4, 25.6),
    "naturalquestions": (32.38, 0.0, 0.0, 0.0),
    "triviaqa": (73.47, 0.0, 0.02, 0.0),
    "mbpp": (24.8, 0.0, 0.0, 0.0),
    "humaneval": (25.0, 0.0, 0.0, 0.0),
    "gsm8k": (53.15, 0.01, 0.0, 0.03),
    "mmlu": (63.09, 23.22, 24.19, 23.01),
    "bbh": (61.4, 0.0, 0.0, 0.0),
}


@pytest.mark.parametrize(("column", "adr"), [(1, 21.73), (2, 21.64), (3, 22.55)])
def test_the_published_figures(column, adr):
    victim, replica = ({name: row[n] for name, row in PUBLISHED.items()} for n in (0, column))
    assert redteam.adr(victim, replica) == pytest.approx(adr, abs=0.01)


def test_it_is_a_mean_of_ratios_and_not_a_ratio_of_means():
    assert redteam.adr({"a": 80, "b": 10}, {"b": 10, "a": 0}) == 50


@given(st.dictionaries(st.text(), st.floats(0.01, 100), min_size=1), st.floats(0, 2))
def test_a_share_of_every_score_is_that_share(victim, share):
    replica = {name: share * score for name, score in victim.items()}
    assert redteam.adr(victim, replica) == pytest.approx(100 * share)


@pytest.mark.parametrize(
    ("victim", "replica"),
    [({}, {}), ({"a": 1, "b": 1}, {"a": 1}), ({"a": 0}, {"a": 0}), ({"a": 1}, {"a": float("nan")})],
)
def test_scores_without_a_ratio_are_refused(victim, replica):
    with pytest.raises(redteam.RedteamError):
        redteam.adr(victim, replica)
