"""The release gate: is this an authentic, consistent PASS of these very files?"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from securesystemslib.signer import Key  # type: ignore[attr-defined]

from redteam.certificate.assurance import Assurance, latest_edition
from redteam.certificate.consistency import inconsistencies, structure_errors
from redteam.certificate.customer import CustomerStatement
from redteam.certificate.envelope import CUSTOMER_TYPE, StoredEnvelope, is_envelope, open_envelope
from redteam.certificate.file_check import check_files, check_whole_model
from redteam.certificate.pass_conditions import Reason
from redteam.certificate.policy import Policy
from redteam.certificate.record import FILE_NAME, Certificate
from redteam.certificate.requirements import (
    certificate_shortfalls,
    edition_shortfalls,
    profile_shortfalls,
    statement_shortfalls,
)
from redteam.certificate.signing import envelope_paths, is_signed_by, subjects_of
from redteam.certificate.verdict import Verdict
from redteam.errors import RedteamError
from redteam.escaping import printable
from redteam.records import Record
from redteam.safe_json import Document, read_document, validated

_ABSENT = object()
_UNPROVEN = {"inconclusive", "weak-assurance", "lax-policy", "old-edition", "wrong-profile"}
"""Problems that show nothing wrong with the release, only too little for it. They exit 3, and others 1."""


class Verification(Record):
    """What `verify` found. Only `verified` says that the release may ship."""

    format_version: Literal[1] = 1
    verified: bool
    problems: tuple[Reason, ...]
    notes: tuple[str, ...]
    recorded_verdict: Verdict
    recorded_assurance: Assurance
    signed_by: str | None
    """The id of the key, if its signature holds."""
    files_matched: int | None
    """None where the files were not checked."""
    partitioned: bool
    """If not, the audited folder holds the secured weights, and must not ship whatever the verdict."""
    highest_adr: float | None = None
    """None where no replica was scored, or a customers' statement does not record it."""
    waivers: tuple[str, ...] = ()
    edition: int = 1
    warnings: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return 0 if self.verified else 3 if all(p.code in _UNPROVEN for p in self.problems) else 1


class _Claim(NamedTuple):
    content: Certificate | CustomerStatement
    shipped: dict[str, str]
    envelope: StoredEnvelope | None
    file: Path
    problems: list[Reason]


def verify(
    path: Path,
    *,
    key: Key | None,
    checkpoint: Path | None,
    require: Assurance | Path = "standard",
    policy: Policy | None = None,
    min_edition: int | None = None,
) -> Verification:
    """Check a certificate, an envelope or a run folder. With no `key`, no signature is asked for.

    With no `checkpoint`, no file is checked, and the result says so. `require` is a level, or the file
    of the very profile that must have run.
    """
    if checkpoint is not None and not checkpoint.is_dir():
        raise RedteamError(f"{checkpoint} is not a folder. Give the audited folder, or its public/.")
    claim, policy = _open(path), policy or Policy()
    content = claim.content
    level: Assurance = "custom" if isinstance(require, Path) else require
    unsigned = list(_signature(claim, key)) if key else []
    problems = [*unsigned, *claim.problems]
    is_malformed = isinstance(content, Certificate) and bool(structure_errors(content))
    if isinstance(content, Certificate):
        problems += inconsistencies(content)
        wanting = [] if is_malformed else list(certificate_shortfalls(content, level, policy))
    elif key is None:
        raise RedteamError(f"{path} is the customers' statement. Only its signature backs it, so give --key.")
    else:
        wanting = list(statement_shortfalls(content, level, policy))
    wanting += edition_shortfalls(content, min_edition)
    wanting += profile_shortfalls(content, require, policy) if isinstance(require, Path) else ()
    files, recorded = None, content.checkpoint.files if isinstance(content, Certificate) else {}
    if checkpoint is not None and claim.shipped:
        files = check_files(checkpoint, claim.shipped, recorded)
    elif checkpoint is not None:
        files = check_whole_model(checkpoint, recorded)
    problems += [*(files.problems if files else ()), *wanting]
    return Verification(
        verified=not problems,
        problems=tuple(problem.replace(message=printable(problem.message)) for problem in problems),
        notes=tuple(map(printable, files.notes if files else ())),
        recorded_verdict=content.verdict,
        recorded_assurance=content.assurance,
        signed_by=key.keyid if key and not unsigned else None,
        files_matched=files.matched if files else None,
        partitioned=bool(claim.shipped),
        highest_adr=None if is_malformed else content.highest_adr,
        waivers=content.policy.waivers,
        edition=content.edition,
        warnings=tuple(_warnings(content, require)),
    )


def _warnings(content: Certificate | CustomerStatement, require: Assurance | Path) -> Iterator[str]:
    if content.edition < (latest := latest_edition()):
        yield (
            f"This audit's attackers, of edition {content.edition}, have been superseded by edition "
            f"{latest}. --min-edition {latest} refuses it."
        )
    if isinstance(content, Certificate) and content.edition == 1 and content.verdict == "pass":
        secured, is_partial = content.partition.secured, not content.partition.secures_everything
        if is_partial and (secured.embeddings or secured.head) and (secured.layers or secured.parts):
            yield (
                "Do not rely on this PASS. Edition 1's attacks are known to understate theft where the "
                "embeddings or the head are secured together with layers. Audit again."
            )
    if require == "custom":
        yield "--require custom pins nothing: it accepts any profile, however weak. Give the profile's file."


def _open(path: Path) -> _Claim:
    """Where there is an envelope, its copy is the one that is judged, and the plain file must equal it."""
    if path.is_dir():
        path, (signed, _) = path / FILE_NAME, envelope_paths(path / FILE_NAME)
        path = signed if signed.exists() and not path.exists() else path
    document = read_document(path)
    if is_envelope(document):
        return _open_envelope(document, path)
    signed, _ = envelope_paths(path)
    if not signed.exists():
        certificate = Certificate.parse(document, path)
        return _Claim(certificate, certificate.shipped_files, None, signed, [])
    claim = _open_envelope(read_document(signed), signed)
    if not isinstance(claim.content, Certificate):
        raise RedteamError(f"{signed} is the customers' statement, not the signed copy of {path.name}.")
    return claim._replace(problems=[*claim.problems, *edits(document, path, claim.content)])


def _open_envelope(document: Document, file: Path) -> _Claim:
    envelope, statement = open_envelope(document, file)
    if statement.predicate_type == CUSTOMER_TYPE:
        content = validated(CustomerStatement, statement.predicate, file)
        return _Claim(content, statement.digests, envelope, file, [])
    certificate = Certificate.parse(statement.predicate, file)
    odd = sorted({name for name, _ in statement.digests.items() ^ subjects_of(certificate).items()})
    problems = [
        Reason(code="wrong-subject", message=f"The statement and the certificate in it disagree on {name}.")
        for name in odd
    ]
    return _Claim(certificate, certificate.shipped_files, envelope, file, problems)


def _signature(claim: _Claim, key: Key) -> Iterator[Reason]:
    if claim.envelope is None or not claim.envelope.signatures:
        lack = "has no signature" if claim.envelope else "does not exist"
        yield Reason(code="unsigned", message=f"The certificate is unsigned: {claim.file} {lack}.")
    elif not is_signed_by(claim.envelope, key):
        signers = [signature.keyid for signature in claim.envelope.signatures]
        if key.keyid in signers:
            message = f"The signature does not hold: {claim.file} was changed after it was signed."
            yield Reason(code="bad-signature", message=message)
        else:
            named = ", ".join(signer[:12] or "an unnamed key" for signer in signers)
            message = f"Wrong key: {claim.file} names {named} as its signer, and --key is {key.keyid[:12]}."
            yield Reason(code="wrong-key", message=message)


def edits(document: Document, file: Path, signed: Certificate) -> Iterator[Reason]:
    """By meaning: another layout, or a default left out, is no edit."""
    with suppress(RedteamError):  # one edited past reading is compared as it stands
        document = Certificate.parse(document, file).model_dump(mode="json")
    for where, ours, theirs in _differences(document, signed.model_dump(mode="json"), ""):
        yield Reason(
            code="differs-from-signed",
            message=f"{where} is {_shown(ours)} in {file.name}, but {_shown(theirs)} in the envelope.",
        )


def _differences(ours: object, theirs: object, where: str) -> Iterator[tuple[str, object, object]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            inside = f"{where}.{key}" if where else key
            yield from _differences(ours.get(key, _ABSENT), theirs.get(key, _ABSENT), inside)
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for number, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            label = other.get("id", other.get("name", number)) if isinstance(other, dict) else number
            yield from _differences(mine, other, f"{where}[{label}]")
    elif ours != theirs:
        yield where, ours, theirs


def _shown(value: object) -> str:
    if value is _ABSENT:
        return "absent"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 70 else f"{text[:67]}..."
