"""What `redteam verify` found. Each problem is one line, for a CI log, and no text is taken for markup."""

from collections import Counter

from rich.text import Text

from redteam.certificate.verification import Verification
from redteam.render.wording import waiver

_MAX_OF_A_KIND = 25
_NO_FILES = "No files were checked. Give --checkpoint DIR to prove that a folder holds those that passed."
# ci/gate.sh refuses a release on the words "must not ship".
_WHOLE_MODEL = (
    "WARNING: the audited folder is not partitioned. It holds the secured weights and must not ship. "
    "For a release, run `redteam partition` and audit its output."
)


def verification_report(verification: Verification) -> Text:
    signer, matched = verification.signed_by, verification.files_matched
    level, adr = verification.recorded_assurance, verification.highest_adr
    edition = "" if level == "custom" else f", edition {verification.edition}"
    lines = [
        _heading(verification),
        Text(f"  Recorded:  {verification.recorded_verdict.upper()}, {level}{edition}"),
        Text(f"  Highest ADR: {'not recorded' if adr is None else f'{adr:.1f}%'}"),
        *(Text(f"  {waiver(name)}", "bold yellow") for name in verification.waivers),
        Text(f"  Signature: holds, for key {signer[:12]}") if signer else Text("  Signature: NOT VERIFIED"),
        Text("  Files:     NOT CHECKED" if matched is None else f"  Files:     {matched} match"),
    ]
    seen: Counter[str] = Counter()
    for problem in verification.problems:
        seen[problem.code] += 1
        if seen[problem.code] <= _MAX_OF_A_KIND:
            lines.append(Text.assemble((f"- {problem.code}: ", "bold"), problem.message))
    for code, count in seen.items():
        if count > _MAX_OF_A_KIND:
            lines.append(Text(f"- {code}: {count - _MAX_OF_A_KIND:,} more, which --json lists."))
    lines += [Text(warning, "yellow") for warning in verification.warnings]
    if matched is None:
        lines.append(Text(_NO_FILES, "yellow"))
    if not verification.partitioned:
        lines.append(Text(_WHOLE_MODEL, "bold yellow"))
    return Text("\n").join([*lines, *(Text(note, "dim") for note in verification.notes)])


def _heading(verification: Verification) -> Text:
    if count := len(verification.problems):
        colour = "red" if verification.exit_code == 1 else "yellow"
        return Text(f"NOT VERIFIED: {count:,} problem{'s' * (count > 1)}.", f"bold {colour}")
    kind = "a signed" if verification.signed_by else "an unsigned"
    scope = ", with no files checked" if verification.files_matched is None else " for these files"
    return Text(f"VERIFIED: {kind} PASS{scope}.", "bold green")
