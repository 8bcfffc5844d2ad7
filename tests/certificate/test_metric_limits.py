"""Limits on black-box attacks' own figures, tried on a kept PASS with such an attack added."""

import pytest

from redteam import Certificate
from redteam.certificate.assurance import assurance_of
from redteam.certificate.evidence import AttackResult, ControlResult
from redteam.certificate.policy import Policy
from redteam.certificate.verdict import judge
from redteam.plugin.panel import Estimate
from tests.releases import FALSE_PASS
from tests.tiny import codes

PASSED = Certificate.read(FALSE_PASS).evidence()
LIMITED = Policy(max_metrics={"mia.auc": 0.6})


def with_mia(low=0.45, high=0.55, held=True, **changes):
    (stage,) = PASSED.profile.stages
    auc = Estimate(estimate=(low + high) / 2, low=low, high=high)
    fields = {
        "status": "completed",
        "metrics": {"auc": auc.estimate},
        "metric_bounds": {"auc": auc},
    } | changes
    mia = AttackResult(id="quick/mia/0", name="mia", stage="quick", suite="probes", seed=0, **fields)
    return PASSED.replace(
        profile=PASSED.profile.replace(stages=[stage.replace(attacks=stage.attacks | {"mia": {}})]),
        attacks=[*PASSED.attacks, mia],
        controls=[*PASSED.controls, ControlResult(subject=mia.id, name="blind", held=held, detail="")],
    )


@pytest.mark.parametrize(
    ("evidence", "limited", "unlimited"),
    [
        (with_mia(0.5, 0.6), {"within-limit"}, "pass"),
        (with_mia(0.5, 0.601), {"metric-not-within-limit"}, "pass"),
        (with_mia(0.6, 0.9), {"metric-not-within-limit"}, "pass"),
        (with_mia(0.601, 0.9), {"metric-limit"}, "pass"),
        (with_mia(held=False), {"control-failed"}, "pass"),
        (with_mia(0.8, 0.9, held=False), {"control-failed", "metric-not-within-limit"}, "pass"),
        (with_mia(metrics={"other": 0.1}, metric_bounds={}), {"metric-not-measured"}, "pass"),
        (with_mia(status="not_applicable"), {"metric-not-measured"}, "pass"),
        (with_mia(status="error"), {"metric-not-measured", "attack-error"}, "inconclusive"),
        (PASSED, {"metric-not-measured"}, "pass"),
    ],
)
def test_a_figure_gates_only_where_the_policy_limits_it(evidence, limited, unlimited):
    assert codes(judge(evidence, LIMITED)) == limited
    assert judge(evidence, Policy()).verdict == unlimited


def test_a_black_box_attack_leaves_the_assurance_as_it_is():
    assert assurance_of(with_mia(), None) == "screening"


def test_weakening_one_does_not():
    evidence = with_mia()
    (stage,) = evidence.profile.stages
    weakened = stage.replace(attacks=stage.attacks | {"mia": {"max_tokens": 8}})
    assert (
        assurance_of(evidence.replace(profile=evidence.profile.replace(stages=[weakened])), None) == "custom"
    )
