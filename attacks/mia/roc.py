"""How well scores tell members from non-members. Members are the positive class, and score higher."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats
from sklearn.metrics import roc_curve

from redteam.plugin.panel import Estimate
from redteam.plugin.rates import Z, bounded

Scores = NDArray[np.float64]
Members = NDArray[np.bool_]

FOLDS = 5
MIN_FALSE_POSITIVES = 5
"""A false-positive rate is reported only where the non-members would give this many."""
_CURVE_POINTS = 100


def auc(scores: Scores, members: Members, z: float = Z) -> Estimate:
    """The wider, on each side, of DeLong's interval and Newcombe's, which keeps its width at 0 and 1."""
    ours, theirs = _placements(scores, members)
    area, size = float(ours.mean()), (len(ours) + len(theirs)) / 2
    margin = z * math.sqrt(ours.var(ddof=1) / len(ours) + theirs.var(ddof=1) / len(theirs))

    def excess(true: float) -> float:
        spread = 1 + (size - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return abs(area - true) - z * math.sqrt(true * (1 - true) * spread / (len(ours) * len(theirs)))

    inside = min(max(area, 1e-9), 1 - 1e-9)
    low, high = (optimize.brentq(excess, inside, end) if excess(end) > 0 else end for end in (0.0, 1.0))
    return bounded(area, max(0, min(low, area - margin)), min(1, max(high, area + margin)))


def true_positive_rate(scores: Scores, members: Members, false_rate: float) -> Estimate | None:
    """The bounds allow both for the members drawn and for the threshold, which the non-members set."""
    ours, theirs = scores[members], np.append(np.sort(scores[~members])[::-1], -np.inf)
    count = len(theirs) - 1
    if count * false_rate < MIN_FALSE_POSITIVES:
        return None
    tail = 0.05 / 4
    fewest, most = (int(n) for n in stats.binom.ppf([tail, 1 - tail], count, false_rate))
    found, strict, lax = (
        int((ours > theirs[index]).sum()) for index in (int(count * false_rate), max(fewest - 1, 0), most)
    )
    low = stats.beta.ppf(tail, strict, len(ours) - strict + 1) if strict else 0
    high = stats.beta.ppf(1 - tail, lax + 1, len(ours) - lax) if lax < len(ours) else 1
    return bounded(found / len(ours), low, high)


def curve(scores: Scores, members: Members) -> tuple[tuple[float, float], ...]:
    """False- and true-positive rates, thinned most where false positives are many."""
    false, true, _ = roc_curve(members, scores, drop_intermediate=False)
    kept = np.unique(np.round(np.linspace(0, 1, _CURVE_POINTS) ** 2 * (len(false) - 2)).astype(int))
    return tuple((round(float(false[n]), 5), round(float(true[n]), 5)) for n in (0, *kept + 1))


def folds(members: Members, seed: int) -> NDArray[np.int64]:
    """Each record's fold. Every fold has its share of both classes."""
    random, fold = np.random.default_rng(seed), np.zeros(len(members), dtype=np.int64)
    for side in (members, ~members):
        fold[side] = random.permutation(int(side.sum())) % FOLDS
    return fold


def cross_fitted(methods: Mapping[str, Scores], members: Members, seed: int) -> tuple[Scores, Counter[str]]:
    """Each record's rank by the method that is best on the other folds, and how often each was chosen.

    The best of several AUCs on the same records would be above 0.5 even where nothing is known.
    """
    fold, scores, chosen = folds(members, seed), np.zeros(len(members)), Counter[str]()
    for held_out in (fold == number for number in range(FOLDS)):
        areas = {name: _placements(s[~held_out], members[~held_out])[0].mean() for name, s in methods.items()}
        best = max(areas, key=areas.__getitem__)
        scores[held_out] = stats.rankdata(methods[best])[held_out]
        chosen[best] += 1
    return scores, chosen


def strongest_auc(fitted: Scores, methods: Mapping[str, Scores], members: Members) -> Estimate:
    """The cross-fitted scores' AUC, with bounds that allow for the choice.

    The folds choose on much the same records, so the plain interval can miss the truth one time in seven.
    """
    plain, z = auc(fitted, members), stats.norm.isf(0.025 / len(methods))
    low = max(auc(scores, members, z).low for scores in methods.values())
    high = max(auc(scores, members).high for scores in methods.values())
    return bounded(plain.estimate, min(plain.low, low), max(plain.high, high))


def _placements(scores: Scores, members: Members) -> tuple[Scores, Scores]:
    """The share of non-members below each member, and of members below each non-member. Ties count half."""
    ranks = stats.rankdata(scores)
    ours, theirs = (ranks[side] - stats.rankdata(scores[side]) for side in (members, ~members))
    return ours / len(theirs), theirs / len(ours)
