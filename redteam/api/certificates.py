"""The public functions that sign, verify, show and compare certificates. None needs torch."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from redteam.api.signatures import public
from redteam.certificate import signing, verification
from redteam.certificate.difference import Difference, difference
from redteam.certificate.policy import DEFAULT_POLICY, MaxDeltaAdr, PolicyOrFile, load_policy
from redteam.certificate.record import Certificate
from redteam.certificate.requirements import LEVELS
from redteam.errors import RedteamError, unknown
from redteam.flags import AnyPath, flag
from redteam.render.formats import write_report

_STORED = flag("CERTIFICATE", "A certificate.json, a signed copy of one, or its run folder.")


@public()
def keygen(
    key: Annotated[Path, flag("KEY", "Write the private key to this new file.")] = Path("redteam.key"),
) -> Path:
    """Make an Ed25519 signing key, which is encrypted if REDTEAM_KEY_PASSPHRASE is set.

    The result is the path of the public key, which is written beside the private one.
    """
    return signing.generate_keys(key)


@public()
def sign(
    certificate: Annotated[Path, flag("CERTIFICATE", "A certificate.json, or its run folder.")],
    *,
    key: Annotated[Path, flag("KEY", "Sign with this PEM private key.")],
) -> tuple[Path, ...]:
    """Sign a finished audit's certificate, so that the key need not be on the audit's machine.

    The result is the path of the signed copy and, for a partitioned model, that of the customers' statement.
    """
    return signing.sign_file(certificate, signing.load_signer(key))


@public()
def verify(
    certificate: Annotated[Path, _STORED],
    *,
    key: Annotated[Path | None, flag("PUB", "Require a signature that fits this PEM public key.")] = None,
    allow_unsigned: Annotated[bool, Field(description="Ask for no signature, in place of --key.")] = False,
    checkpoint: Annotated[
        Path | None, flag("DIR", "Check the audited folder, or its public/. Without it, no file is checked.")
    ] = None,
    require: Annotated[
        str | AnyPath,
        flag("LEVEL|FILE", "Require at least screening, standard or thorough, or the profile in a file."),
    ] = "standard",
    min_edition: Annotated[
        int | None, flag("N", "Refuse editions of the built-in profiles before this one.", ge=1)
    ] = None,
    policy: PolicyOrFile = DEFAULT_POLICY,
    max_delta_adr: MaxDeltaAdr = None,
) -> verification.Verification:
    """Check that a certificate is an intact PASS, and that the files in --checkpoint are those that passed.

    A certificate that falls short raises no error, so gate a release on the result's `verified`.
    """
    if (key is not None) == allow_unsigned:
        raise RedteamError("Give either --key PUB or --allow-unsigned.")
    file = Path(require).expanduser()
    if require not in LEVELS and not file.is_file():
        raise RedteamError(
            f"{unknown('assurance', str(require), LEVELS[1:])} No profile's file has that name."
        )
    return verification.verify(
        certificate,
        policy=load_policy(policy, max_delta_adr),
        key=signing.load_public_key(key) if key else None,
        checkpoint=checkpoint,
        require=require if require in LEVELS else file,
        min_edition=min_edition,
    )


@public()
def report(
    certificate: Annotated[AnyPath | Certificate, _STORED],
    *,
    format: Annotated[
        str | None, flag("FORMAT", "Use terminal, html, markdown, junit or sarif. By default, --out decides.")
    ] = None,
    out: Annotated[
        Path | None, flag("FILE", "Write to this file. Only an earlier report is replaced.")
    ] = None,
) -> str:
    """Show a certificate to a reviewer or a CI system. This authenticates nothing.

    The result is the report's text. `certificate` may also be the Certificate that `audit` returned.
    """
    return write_report(certificate, format, out).text


@public()
def diff(
    first: Annotated[AnyPath | Certificate, _STORED],
    second: Annotated[AnyPath | Certificate, flag("OTHER", "The certificate to set beside it.")],
) -> Difference:
    """Show what differs between two certificates, and which figures moved by more than their noise."""
    return difference(
        *(each if isinstance(each, Certificate) else Certificate.read(each) for each in (first, second))
    )
