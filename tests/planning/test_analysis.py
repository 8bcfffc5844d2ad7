import csv
import io

import pytest

from redteam.planning.analysis import correlations, find_transition
from redteam.planning.export import to_csv
from redteam.planning.results import AttackFigure, Point
from redteam.scoring.intervals import Interval
from redteam.solid.results import Difficulty


def point(layer, delta, dd=1.0, **changes):
    bounds = Interval(estimate=delta, low=delta - 2, high=delta + 2)
    return Point(
        **{"label": str(layer), "spec": str(layer), "layer": layer, "parameters": 1, "bytes": 2},
        attacks={"sem": AttackFigure(adr=delta + 20, plain_adr=None, delta_adr=bounds)},
        strongest="sem",
        dd=Difficulty(mean=dd, error=0, by_seed=[dd]),
        **{"complete": True} | changes,
    )


@pytest.mark.parametrize(
    ("deltas", "outcome", "layer", "said"),
    [
        ([0, 1, 40, 80], "found", 2, "within 5 at layer 1"),
        ([0, 5, 40], "found", 2, "may start between"),
        ([0, 40, 0], "found", 1, "again at layer 2"),
        ([0, 1, 2], "none", None, "every placement"),
        ([60, 0, 90], "none", None, "already over"),
        ([0, 5, 6], "inconclusive", None, "No placement is proven"),
        ([5, 40], "inconclusive", None, "no lower placement"),
    ],
)
def test_the_transition_rests_on_the_bounds(deltas, outcome, layer, said):
    found = find_transition([point(number, delta) for number, delta in enumerate(deltas)], 5)
    assert (found.outcome, found.layer) == (outcome, layer)
    assert said in found.message


@pytest.mark.parametrize("flaw", [{"complete": False}, {"caveat": "A control failed."}, {"verdict": "fail"}])
def test_a_broken_attack_is_not_taken_for_a_safe_layer(flaw):
    assert find_transition([point(0, 0, **flaw), point(1, 50)], 5).outcome == "inconclusive"
    assert find_transition([point(0, 0), point(1, 0, **flaw)], 5).outcome == "inconclusive"


def test_a_weaker_attack_with_wide_bounds_keeps_a_layer_from_counting_as_safe():
    wide = AttackFigure(adr=0, plain_adr=None, delta_adr=Interval(estimate=-1, low=-9, high=8))
    safe = point(0, 0)
    assert find_transition([safe.replace(attacks=safe.attacks | {"skip": wide})], 5).outcome == "inconclusive"


def test_layers_that_were_not_tried_leave_the_transition_open():
    assert find_transition([point(8, 50), point(9, 60)], 5).outcome == "inconclusive"


def test_correlations_are_over_the_complete_points():
    points = [point(0, 10, dd=1), point(1, 1, dd=2), point(2, 0, dd=3), point(3, 90, dd=9, complete=False)]
    (found,) = correlations(points)
    assert found.points == 3
    assert found.spearman == pytest.approx(-1)
    assert found.pearson == pytest.approx(-10 / (2 * 182 / 3) ** 0.5)


@pytest.mark.parametrize(
    ("points", "why"),
    [
        ([point(0, 0, dd=1), point(1, 9, dd=2)], "3 points"),
        ([point(n, 7, dd=n) for n in range(3)], "ADR is the same"),
        ([point(n, n) for n in range(3)], "DD is the same"),
    ],
)
def test_an_undefined_correlation_says_why(points, why):
    (found,) = correlations(points)
    assert (found.pearson, found.spearman) == (None, None)
    assert why in found.undefined


def test_text_in_a_csv_is_never_a_formula_and_numbers_stay_numbers():
    cells = [
        "=1+1",
        "+x",
        "-x",
        "@x",
        " =x",
        "\t=x",
        "a;=x",
        "\uff1dx",
        "a\n=x",
        'a,"b"',
        -1.5,
        -2,
        None,
        True,
    ]
    heading, row = csv.reader(io.StringIO(to_csv([{f"={n}": cell for n, cell in enumerate(cells)}])))
    assert heading[0] == "'=0"
    assert row[:9] == ["'=1+1", "'+x", "'-x", "'@x", "' =x", r"\t=x", "a;'=x", "'\uff1dx", r"a\n=x"]
    assert row[9:] == ['a,"b"', "-1.5", "-2", "", "true"]
