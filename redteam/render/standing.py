"""Where one result stands against the policy. This labels results; the verdict is the certificate's own."""

from typing import Literal

from redteam.certificate.evidence import AttackResult, Interval
from redteam.certificate.policy import Policy
from redteam.certificate.record import Certificate
from redteam.plugin.panel import Estimate

Standing = Literal["within", "unsettled", "over"]
WORDS: dict[Standing, str] = {"within": "within limit", "unsettled": "not settled", "over": "over limit"}


def standing_of(bounds: Interval | Estimate | None, limit: float) -> Standing:
    if bounds is None:
        return "unsettled"
    return "over" if bounds.low > limit else "within" if bounds.high <= limit else "unsettled"


def worst(standings: list[Standing]) -> Standing:
    return max(standings, key=list(WORDS).index)


def replica_standing(attack: AttackResult, certificate: Certificate) -> Standing:
    """Against every limit on a replica: a small ΔADR must not look safe beside one stolen skill."""
    delta, policy = attack.delta_adr, certificate.policy
    standings = [standing_of(delta, policy.max_delta_adr)]
    standings += [gain_standing(score.delta, policy) for score in attack.scores.values() if score.delta]
    if delta and attack.adr is not None and policy.max_adr is not None:
        if attack.adr > policy.max_adr:
            standings.append("over")
        elif attack.adr + delta.high - delta.estimate > policy.max_adr:
            standings.append("unsettled")
    if standing_of(attack.own_delta_adr, policy.max_delta_adr) == "over":
        standings.append("over")
    if (attack.doubled_delta_adr or 0) > policy.max_delta_adr:
        standings.append("unsettled")
    if any(not c.held for c in certificate.controls if c.subject in (attack.id, attack.baseline_id)):
        # A broken attack looks harmless, and a broken baseline makes any attack look strong.
        return "over" if "over" in standings and certificate.verdict == "fail" else "unsettled"
    return worst(standings)


def gain_standing(gain: Interval, policy: Policy) -> Standing:
    """One benchmark has few items, so a PASS asks only that its estimate be within the limit."""
    limit = policy.max_benchmark_delta
    return "over" if gain.low > limit else "within" if gain.estimate <= limit else "unsettled"
