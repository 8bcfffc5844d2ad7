"""`redteam keygen`, `redteam sign` and `redteam verify`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from redteam.cli.checkpoints import JsonOption
from redteam.cli.output import show, show_result
from redteam.errors import RedteamError, unknown


def keygen(
    key: Annotated[Path, Argument(metavar="KEY", help="The private key's new file.")] = Path("redteam.key"),
) -> None:
    """Make an Ed25519 signing key, encrypted if REDTEAM_KEY_PASSPHRASE is set."""
    from redteam.certificate.keys import generate_keys, load_public_key

    public = generate_keys(key)
    show(f"Private key: {key}. Keep it secret, and out of version control.")
    show(f"Public key:  {public}, with id {load_public_key(public).keyid[:12]}. Give it to verifiers.")


def sign(
    certificate: Annotated[
        Path, Argument(metavar="CERTIFICATE", help="certificate.json, or its run folder.")
    ],
    key: Annotated[Path, Option("--key", metavar="KEY", help="A PEM private key.")],
) -> None:
    """Sign a finished audit's certificate, so that the key need not be on the audit's machine."""
    from redteam.certificate.consistency import inconsistencies
    from redteam.certificate.documents import read_document
    from redteam.certificate.envelope import is_envelope
    from redteam.certificate.record import FILE_NAME, Certificate
    from redteam.certificate.signing import load_signer, sign_beside

    signer = load_signer(key)
    file = certificate / FILE_NAME if certificate.is_dir() else certificate
    if is_envelope(document := read_document(file)):
        raise RedteamError(f"{file} is an envelope. Give the certificate that it was made from.")
    content = Certificate.parse(document, file)
    if problems := inconsistencies(content):
        listing = " ".join(problem.message for problem in problems)
        raise RedteamError(f"{file} contradicts itself, so it was not signed. {listing}")
    full, *short = sign_beside(content, signer, file)
    show(f"Signed {content.verdict.upper()} ({content.assurance}): {full}")
    show(f"For customers: {short[0]}" if short else "The model is not partitioned, so none for customers.")


def verify(
    certificate: Annotated[
        Path, Argument(metavar="CERTIFICATE", help="certificate.json, a signed envelope, or a run folder.")
    ],
    key: Annotated[Path | None, Option(metavar="PUB", help="The signer's PEM public key.")] = None,
    allow_unsigned: Annotated[bool, Option("--allow-unsigned", help="Ask for no signature.")] = False,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="DIR", help="The audited folder, or its public/. Without it, no file is checked."),
    ] = None,
    require: Annotated[
        str, Option(metavar="ASSURANCE", help="The least to accept: custom, screening, standard, thorough.")
    ] = "standard",
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="Limits in place of the default ones.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a certificate, and that the files in --checkpoint are those that passed.

    Exits 0 only for an intact PASS.
    """
    from redteam.certificate import verification
    from redteam.certificate.keys import load_public_key
    from redteam.certificate.policy import Policy
    from redteam.certificate.requirements import LEVELS
    from redteam.data.yamlfile import read_yaml
    from redteam.render.verification import verification_report

    if (key is not None) == allow_unsigned:
        raise RedteamError("Give either --key PUB or --allow-unsigned.")
    if require not in LEVELS:
        raise unknown("assurance", require, LEVELS)
    result = verification.verify(
        certificate,
        key=load_public_key(key) if key else None,
        checkpoint=checkpoint,
        require=require,
        policy=read_yaml(policy, Policy) if policy else None,
    )
    show_result(result, verification_report, as_json)
    raise typer.Exit(result.exit_code)
