"""Findings carry their ids in MITRE ATLAS and OWASP's Top 10, in every format that has room for them."""

import re

import pytest

from redteam.plugin.attack import load_attack
from tests.render import readers
from tests.render.certificates import example

REBUILT = {"AML.T0024.002", "AML.T0048.004", "LLM10:2025", "LLM06:2026"}


def declaring(certificate):
    own = {"mia": load_attack("mia").standards, "plain": ("CWE-200",)}
    return certificate.replace(
        attacks=[a.replace(standards=own.get(a.name, ())) for a in certificate.attacks]
    )


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("fail-bottom-1", {*REBUILT, "AML.T0005.001"}),
        ("fail-k-proj", REBUILT),
        ("leak", {"AML.T0035", "AML.T0044", "LLM02:2025", "LLM02:2026"}),
        ("metric-over", {"AML.T0024.000", "LLM02:2025", "LLM02:2026", "CWE-200"}),
        ("pass-both-ends", set()),
        ("unsettled", set()),
    ],
)
def test_each_format_has_the_findings_ids_and_no_others(name, ids):
    certificate = declaring(example(name))
    for form in ("html", "markdown"):
        assert set(re.findall(r"AML\.T[\d.]+\d|LLM\d\d:\d+|CWE-\d+", readers.words(certificate, form))) == ids
    run = readers.sarif(certificate)
    assert {tag for result in run["results"] for tag in result.get("properties", {}).get("tags", ())} == ids
    rules = run["tool"]["driver"]["rules"]
    assert {tag for rule in rules for tag in rule["properties"].get("tags", ())} - {"security"} == ids
