import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from redteam.attacks.mia import roc
from redteam.attacks.mia.scores import blind_scores
from scipy import stats
from sklearn.metrics import roc_auc_score

SIDES = st.lists(st.integers(0, 6), min_size=2, max_size=30)


def holds(figure, value):
    return figure.low <= value <= figure.high


@given(SIDES, SIDES)
def test_auc_is_scikit_learns_and_never_without_width(ours, theirs):
    scores, members = np.array(ours + theirs, dtype=float), np.arange(len(ours + theirs)) < len(ours)
    area = roc.auc(scores, members)
    assert area.estimate == pytest.approx(roc_auc_score(members, scores))
    assert 0 <= area.low < area.high <= 1
    false, true = np.array(roc.curve(scores, members)).T
    assert np.trapezoid(true, false) == pytest.approx(area.estimate, abs=1e-3)


def test_choosing_among_useless_methods_does_not_inflate_the_auc():
    random, members = np.random.default_rng(0), np.arange(160) < 80
    chosen, best = [], []
    for seed in range(80):
        methods = {str(n): random.normal(size=160) for n in range(7)}
        chosen.append(roc.strongest_auc(roc.cross_fitted(methods, members, seed)[0], methods, members))
        best.append(max(stats.rankdata(scores)[members].mean() - 40.5 for scores in methods.values()) / 80)
    assert np.mean([area.estimate for area in chosen]) == pytest.approx(0.5, abs=0.02)
    assert np.mean([holds(area, 0.5) for area in chosen]) >= 0.95
    assert np.mean(best) > 0.55


def test_cross_fitting_finds_the_one_good_method():
    random, members = np.random.default_rng(0), np.arange(200) < 100
    methods = {"noise": random.normal(size=200), "good": random.normal(size=200) + 2 * members}
    scores, chosen = roc.cross_fitted(methods, members, 0)
    assert chosen == {"good": roc.FOLDS}
    assert roc.auc(scores, members) == roc.auc(methods["good"], members)


def test_the_true_positive_rate_is_covered_and_needs_enough_non_members():
    random, members = np.random.default_rng(0), np.arange(1200) < 600
    true = stats.norm.sf(stats.norm.isf(0.01) - 2)
    found = [
        roc.true_positive_rate(random.normal(size=1200) + 2 * members, members, 0.01) for _ in range(100)
    ]
    assert sum(holds(rate, true) for rate in found) >= 95
    assert np.mean([rate.estimate for rate in found]) == pytest.approx(true, abs=0.03)
    assert roc.true_positive_rate(random.normal(size=1200), members, 0.001) is None
    assert roc.true_positive_rate(np.zeros(1200), members, 0.01).estimate == 0


@pytest.mark.parametrize(("change", "differ"), [("{}", False), ("{} 2024", True), ("{}  ", True)])
def test_the_blind_classifier_sees_a_date_or_spacing(change, differ):
    random, members = np.random.default_rng(0), np.arange(120) < 60
    texts = [" ".join(f"w{word}" for word in random.integers(300, size=12)) for _ in members]
    texts = [change.format(text) if member else text for text, member in zip(texts, members, strict=True)]
    assert (roc.auc(blind_scores(texts, members, 0), members).low > 0.55) == differ
