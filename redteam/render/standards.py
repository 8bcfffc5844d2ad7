"""A certificate's findings, under their ids in MITRE ATLAS 5.6.1 and OWASP's Top 10 for LLM applications."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from redteam.certificate.record import Certificate
from redteam.render.metrics_view import measured_attacks
from redteam.render.stage_view import replica_standing

INTRODUCTION = (
    "Ids that start with AML are MITRE ATLAS's, and those with LLM are OWASP's, with their edition."
)
_LEAK = ("AML.T0035", "AML.T0044", "LLM02:2025", "LLM02:2026")
_REBUILT = ("AML.T0024.002", "AML.T0048.004", "LLM10:2025", "LLM06:2026")
_TRAINED, _FROM_A_PRIOR = "AML.T0005.001", "AML.T0005.002"


class Tagged(NamedTuple):
    kind: Literal["leak", "rebuilt", "over", "measured"]
    finding: str
    ids: tuple[str, ...]


def tagged_findings(certificate: Certificate) -> list[Tagged]:
    return [each for each in dict.fromkeys(_tagged(certificate)) if each.ids]


def ids_of(findings: Iterable[Tagged], kind: str) -> list[str]:
    return sorted({each for finding in findings if finding.kind == kind for each in finding.ids})


def _tagged(certificate: Certificate) -> Iterator[Tagged]:
    if certificate.leak_scan.leaks:
        yield Tagged("leak", "Secured weights have leaked.", _LEAK)
    with_prior = {baseline.id for baseline in certificate.baselines if baseline.prior}
    for attack in certificate.attacks:
        if attack.delta_adr and replica_standing(attack, certificate) == "over":
            ids = {*_REBUILT, *attack.standards}
            ids.update(
                [_TRAINED] * bool(attack.training), [_FROM_A_PRIOR] * (attack.baseline_id in with_prior)
            )
            yield Tagged("rebuilt", f"{attack.name} rebuilt more than the policy allows.", tuple(sorted(ids)))
    for measured in measured_attacks(certificate):
        name, own = measured.attack.name, measured.attack.standards
        if "over" in measured.standings:
            yield Tagged("over", f"{name} is over a limit of the policy.", own)
        else:
            yield Tagged("measured", f"{name} was measured.", own)
