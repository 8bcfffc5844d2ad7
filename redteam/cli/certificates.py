"""`redteam keygen`, `sign`, `verify` and `report`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from redteam.cli.checkpoints import JsonOption
from redteam.cli.output import show, show_result
from redteam.errors import RedteamError, unknown

if TYPE_CHECKING:
    from redteam.certificate.record import Certificate
    from redteam.runner.options import Options


def keygen(
    key: Annotated[Path, Argument(metavar="KEY", help="The private key's new file.")] = Path("redteam.key"),
) -> None:
    """Make an Ed25519 signing key, encrypted if REDTEAM_KEY_PASSPHRASE is set."""
    from redteam.certificate.signing import generate_keys, load_public_key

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
    from redteam.certificate.envelope import is_envelope
    from redteam.certificate.record import FILE_NAME, Certificate
    from redteam.certificate.signing import load_signer, sign_beside
    from redteam.safe_json import read_document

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
        str,
        Option(metavar="LEVEL|FILE", help="At least screening, standard or thorough; or a profile's file."),
    ] = "standard",
    min_edition: Annotated[
        int | None, Option(metavar="N", min=1, help="Refuse earlier editions of the built-in profiles.")
    ] = None,
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="Limits in place of the default ones.")
    ] = None,
    as_json: JsonOption = False,
    max_delta_adr: Annotated[float | None, Option(metavar="N", help="In place of the policy's.")] = None,
) -> None:
    """Check a certificate, and that the files in --checkpoint are those that passed.

    Exits 0 only for an intact PASS.
    """
    from redteam.certificate import verification
    from redteam.certificate.policy import Policy
    from redteam.certificate.requirements import LEVELS
    from redteam.certificate.signing import load_public_key
    from redteam.data.yamlfile import read_yaml
    from redteam.render.terminal.verification import verification_report

    if (key is not None) == allow_unsigned:
        raise RedteamError("Give either --key PUB or --allow-unsigned.")
    file = Path(require).expanduser()
    if require not in LEVELS and not file.is_file():
        raise RedteamError(f"{unknown('assurance', require, LEVELS[1:])} No profile's file has that name.")
    limits = read_yaml(policy, Policy) if policy else Policy()
    if max_delta_adr is not None:
        limits = Policy.checked("--max-delta-adr", **dict(limits) | {"max_delta_adr": max_delta_adr})
    result = verification.verify(
        certificate,
        key=load_public_key(key) if key else None,
        checkpoint=checkpoint,
        require=require if require in LEVELS else file,
        policy=limits,
        min_edition=min_edition,
    )
    show_result(result, verification_report, as_json)
    raise typer.Exit(result.exit_code)


def verify_command(certificate: "Certificate", checkpoint: str, options: "Options", key: Path) -> str:
    """The command that checks a signed audit. A file that it needs and the user lacks goes in `--out`."""
    import yaml

    from redteam.atomic import write_text
    from redteam.certificate.profile_digest import shortcomings, with_absolute_paths
    from redteam.certificate.requirements import LEVELS, profile_shortfalls
    from redteam.certificate.signing import public_key_file
    from redteam.release.hub import locate
    from redteam.runner.setup import requested_profile

    def word(path: Path) -> str:
        return f"./{path}" if str(path).startswith("-") or str(path) in LEVELS else str(path)

    require: str = certificate.assurance
    profile, policy = Path(options.profile).expanduser(), certificate.policy
    if profile.suffix and profile.is_file() and not any(profile_shortfalls(certificate, profile, policy)):
        require = word(profile)
    elif require == "custom" and not shortcomings(certificate, policy):
        profile, ran = options.out / "audited-profile.yaml", with_absolute_paths(requested_profile(options))
        write_text(profile, yaml.safe_dump(ran.model_dump(mode="json"), sort_keys=False))
        require = word(profile)
    folder = Path("MODEL_FOLDER")
    with suppress(RedteamError):  # losing the hub now must not cost the verdict
        folder = locate(checkpoint, weights=False)
    public = public_key_file(key.expanduser(), options.out / "signer.pub")
    words = [word(options.out), "--key", word(public), "--checkpoint", word(folder), "--require", require]
    if isinstance(options.policy, Path):
        words += ["--policy", word(options.policy)]
    if options.max_delta_adr is not None:
        words += ["--max-delta-adr", repr(options.max_delta_adr).removesuffix(".0")]
    return shlex.join(["redteam", "verify", *words])


def report(
    certificate: Annotated[
        Path, typer.Argument(metavar="CERTIFICATE", help="A certificate, signed or not, or a run folder.")
    ],
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="terminal, html, markdown, junit or sarif. If unset, the name of --out decides.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here. Only an earlier report is replaced.")
    ] = None,
) -> None:
    """Show a certificate to a reviewer or a CI system.

    Exits 0 whatever the verdict, and authenticates nothing: gate a release on `redteam verify`.
    """
    from redteam.certificate.record import FILE_NAME, Certificate
    from redteam.render import formats

    form = formats.chosen_format(form, out)
    path = certificate / FILE_NAME if certificate.is_dir() else certificate
    record = Certificate.read(path)
    formats.require_drawable(record, path)
    if out is not None:
        if out.exists() and out.samefile(path):
            raise RedteamError(f"{out} is the certificate itself. Choose another --out.")
        formats.save(formats.render(record, form, _location(path)), out)
        show(f"Wrote {out}: {record.verdict.upper()}, assurance {record.assurance}.", err=True)
    elif form == "terminal":
        show(formats.terminal_report(record))
    else:
        # As bytes: these formats are UTF-8 whatever the console's encoding.
        typer.echo(formats.render(record, form, _location(path)).encode(), nl=False)


def _location(path: Path) -> str:
    """From the working folder, which in CI is the repository's root. A report gives away no other path."""
    full, here = path.parent.resolve() / path.name, Path.cwd().resolve()
    return full.relative_to(here).as_posix() if full.is_relative_to(here) else path.name
