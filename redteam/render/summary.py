"""Words and figures that every report shares."""

from redteam.certificate.evidence import Interval
from redteam.certificate.record import Certificate
from redteam.certificate.verdict import judge, on_own_benchmarks, strongest_replica

SIGNATURE = "redteam report"
"""Near the start of every report, so that an earlier one can be told from a file that must be kept."""
UNAUTHENTICATED = (
    "This report shows the certificate as written, and does not authenticate it. `redteam verify` does."
)
ASSURANCES = {
    "screening": "a screen on a small budget",
    "standard": "the full release audit",
    "thorough": "the release audit, then larger budgets",
    "custom": "not a full built-in profile",
}
WAIVERS = {"waive_matching_prior": "a public prior that matches the model does not block PASS"}
RECOVERY_CODES = ("recovered", "benchmark-recovered", "adr-limit")


def amount(count: float, unit: str = "") -> str:
    """1234567 as 1.2M; with a unit, as 1.2 MB."""
    prefixes = "kMGTPE" if unit else "kMBT"
    power = 0
    while abs(count) >= 999.5 and power < len(prefixes):
        count, power = count / 1000, power + 1
    digits = f"{count:.1f}" if power and abs(count) < 99.95 else f"{count:.0f}"
    return digits + (" " if unit else "") + ("", *prefixes)[power] + unit


def interval(value: Interval) -> str:
    return f"{value.estimate:+.1f} ({value.low:.1f} to {value.high:.1f})"


def figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def headline(certificate: Certificate) -> str:
    """Holds none of the user's text, so that its backticks can be taken for code. So does `next_step`."""
    if certificate.verdict == "fail":
        if certificate.leak_scan.leaks:
            return "Secured weights have leaked into public files. A thief need only copy them."
        if _was_recovered(certificate):
            return "A thief could rebuild more of this model than the policy allows."
        return "A privacy or misuse measure is over the limit that the policy sets."
    if certificate.verdict == "inconclusive":
        return "This audit proves neither that the release is safe nor that it isn't."
    if certificate.policy.waivers:
        scope = "" if certificate.assurance in ("standard", "thorough") else ", on less than `standard`"
        return f"This PASS was given with a waiver{scope}. It limits only an attack's lead over its baseline."
    if certificate.assurance == "screening":
        return "This is only a screen: no attack succeeded on a small budget. Run `standard` before release."
    if certificate.assurance == "custom":
        return "No attack succeeded under custom settings, which may be weaker than the standard profile's."
    return "No attack did materially better than one on a fully secured model."


def worst_facts(certificate: Certificate) -> list[str]:
    """What goes under every headline, as a verdict on ΔADR can hide it."""
    strongest = strongest_replica(certificate)
    facts = [f"Highest ADR: {strongest.adr:.1f}%, by {strongest.label}."] if strongest else []
    return facts + caveats(certificate)


def caveats(certificate: Certificate) -> list[str]:
    found = [waiver(name) for name in certificate.policy.waivers]
    own = on_own_benchmarks(certificate) if certificate.verdict == "pass" else None
    if own and (judgement := judge(own, certificate.policy)).verdict != "pass":
        cause = "".join(reason.message for reason in judgement.reasons[:1])
        found.append(f"It does not pass on the built-in benchmarks alone. {cause}")
    return found


def waiver(name: str) -> str:
    return f"Waived by {name}: {WAIVERS[name]}."


def next_step(certificate: Certificate) -> str:
    """What to do about a FAIL. The reasons of an INCONCLUSIVE say so themselves."""
    steps = []
    if certificate.leak_scan.leaks:
        steps.append(
            "Keep the leaked weights out of what ships, or secure others if they are already out. "
            "`redteam inspect` repeats the scan."
        )
    if _was_recovered(certificate):
        steps.append("To search for a partition that holds, run `redteam plan MODEL --confirm`.")
    return " ".join(steps)


def _was_recovered(certificate: Certificate) -> bool:
    return any(reason.code in RECOVERY_CODES for reason in certificate.reasons)
