"""A short run of benchmarks/calibration.py, whose full figures are in docs/measurements.md."""

import pytest

from benchmarks.calibration import verdicts

AUDITS = {"quick": 200, "standard": 60, "thorough": 10}


@pytest.mark.parametrize("profile", AUDITS)
def test_a_theft_just_over_the_limit_rarely_passes(profile):
    assert verdicts(profile, "one attack just over", AUDITS[profile])["pass"] <= 0.05 * AUDITS[profile]


@pytest.mark.parametrize("profile", AUDITS)
def test_attacks_just_under_the_limit_rarely_fail(profile):
    assert verdicts(profile, "all just under", AUDITS[profile])["fail"] <= 0.05 * AUDITS[profile]


@pytest.mark.parametrize("profile", AUDITS)
def test_a_secure_release_nearly_always_passes(profile):
    assert verdicts(profile, "all at 0", AUDITS[profile])["pass"] >= 0.9 * AUDITS[profile]
