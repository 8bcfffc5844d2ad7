"""What an audit wrote is consistent, and an edit to any figure that the verdict rests on is not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redteam import Certificate
from redteam.certificate.consistency import inconsistencies
from redteam.certificate.evidence import Score
from redteam.scoring.adr import ItemScores
from redteam.scoring.intervals import Interval, compare
from tests.releases import FALSE_PASS, KEPT, scored_first


def read(path):
    certificate = Certificate.read(path)
    return certificate.replace(attacks=scored_first(certificate.attacks))


@pytest.fixture(scope="module")
def kept():
    return read(FALSE_PASS)


def with_first(certificate, part, **changes):
    first, *rest = getattr(certificate, part)
    return certificate.replace(**{part: [first.replace(**changes), *rest]})


def messages(certificate):
    return " ".join(problem.message for problem in inconsistencies(certificate))


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_a_real_certificate_is_consistent_until_a_score_changes(path):
    certificate = read(path)
    assert inconsistencies(certificate) == []
    counted = [b.name for b in certificate.stages[0].benchmarks if b.counted]
    for part in ("attacks", "baselines"):
        trial = getattr(certificate, part)[0]
        for name in counted:
            score = trial.scores[name].replace(score=abs(trial.scores[name].score - 0.01))
            assert name in messages(with_first(certificate, part, scores=trial.scores | {name: score}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"adr": 50}, "ADR of quick/skip/0 is recorded as 50"),
        ({"plain_adr": None}, "plain ADR of quick/skip/0 is recorded as none"),
        ({"adr": None}, "a ΔADR and no ADR"),
        ({"delta_adr": None}, "ΔADR of quick/skip/0 is recorded as none"),
        ({"delta_adr": Interval(low=-9, estimate=-5, high=0)}, "ΔADR of quick/skip/0 is recorded as -5"),
        ({"delta_adr": Interval(low=-4, estimate=0, high=1)}, "closer to the estimate"),
        ({"doubled_delta_adr": -1}, "twice the budget"),
        ({"scores": {}}, "exactly the benchmarks"),
        ({"scores": {}, "adr": None, "delta_adr": None}, "with no results"),
        ({"status": "not_applicable"}, "has results"),
        ({"baseline_id": None}, "no completed baseline"),
        ({"id": "quick/sem/0"}, "recorded 2 times"),
        ({"name": "sem"}, "is recorded as sem"),
        ({"stage": "other"}, "no recorded stage"),
    ],
)
def test_an_edited_trial_is_named(kept, changes, cause):
    assert cause in messages(with_first(kept, "attacks", **changes))


@pytest.mark.parametrize("changes", [{"counted": False}, {"victim": 0}, {"victim": 50}, {"constant": 95}])
def test_an_edited_benchmark_is_named(kept, changes):
    first, *rest = kept.stages[0].benchmarks
    assert first.name in messages(with_first(kept, "stages", benchmarks=[first.replace(**changes), *rest]))


def test_the_heading_must_follow_from_the_results(kept):
    assert "deciding_trial" in messages(kept.replace(delta_adr=Interval(low=-9, estimate=-5, high=0)))
    assert "reasons" in messages(kept.replace(reasons=[]))
    assert "not those of the profile" in messages(kept.replace(stages=[]))


@settings(max_examples=12)
@given(st.sampled_from([3, 20, 400, 5000]), st.tuples(*[st.sampled_from([0, 0.01, 0.3, 0.99, 1])] * 2))
def test_no_real_interval_is_too_narrow(kept, items, rates):
    random, name = np.random.default_rng(0), kept.stages[0].benchmarks[0].name
    victim, *replicas = (
        ItemScores(name=name, domain="", metric="", constant=0, items=(random.random(items) < rate).tolist())
        for rate in (0.9, *rates)
    )
    comparison = compare([victim], *([replica] for replica in replicas), planned_trials=1)
    attack = kept.attacks[0]
    scores = attack.scores | {name: Score(score=0, plain=0, delta=comparison.by_benchmark[name])}
    benchmarks = [b.replace(counted=b.name == name) for b in kept.stages[0].benchmarks]
    scores[name] = scores[name].replace(score=100 * replicas[0].gate)
    baseline = kept.baselines[0].scores | {name: Score(score=100 * replicas[1].gate, plain=0)}
    benchmarks[0] = benchmarks[0].replace(victim=100 * victim.gate)
    certificate = kept.replace(attacks=[attack.replace(scores=scores, delta_adr=comparison.mean)])
    certificate = with_first(
        with_first(certificate, "stages", benchmarks=benchmarks), "baselines", scores=baseline
    )
    found = messages(certificate)
    assert "ΔADR of" not in found
    assert f"on {name}" not in found
