"""`redteam keygen`, `sign`, `verify` and `report`."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
import yaml

import redteam
from redteam.atomic import write_text
from redteam.certificate.profile_digest import shortcomings, with_absolute_paths
from redteam.certificate.record import Certificate
from redteam.certificate.requirements import LEVELS, profile_shortfalls
from redteam.certificate.signing import load_public_key, public_key_file
from redteam.cli.flags import Json, command
from redteam.cli.output import show, show_result
from redteam.errors import RedteamError
from redteam.render.formats import terminal_report, write_report
from redteam.render.terminal.verification import verification_report
from redteam.runner.options import Options

app = typer.Typer()


@command(app, redteam.report)
def report(certificate: Path, format: str | None, out: Path | None) -> None:
    """It exits 0 whatever the verdict, so gate a release on `redteam verify`."""
    record, form, text = write_report(certificate, format, out)  # once, as the certificate may be a pipe
    if out is not None:
        show(f"Wrote {out}: {record.verdict.upper()}, assurance {record.assurance}.", err=True)
    elif form == "terminal":
        show(terminal_report(record))
    else:
        typer.echo(text.encode(), nl=False)  # these formats are UTF-8 whatever the console's encoding


@command(app, redteam.verify)
def verify(as_json: Json = False, **given: Any) -> None:
    """It exits 0 only for an intact PASS, 3 if the audit proves too little, and 1 for any other problem."""
    result = redteam.verify(**given)
    show_result(result, verification_report, as_json)
    raise typer.Exit(result.exit_code)


@command(app, redteam.keygen)
def keygen(key: Path) -> None:
    public = redteam.keygen(key)
    show(f"Private key: {key}. Keep it secret, and out of version control.")
    show(f"Public key:  {public}, with id {load_public_key(public).keyid[:12]}. Give it to verifiers.")


@command(app, redteam.sign)
def sign(**given: Any) -> None:
    full, *short = redteam.sign(**given)
    signed = Certificate.read(full)
    show(f"Signed {signed.verdict.upper()} ({signed.assurance}): {full}")
    show(f"For customers: {short[0]}" if short else "The model is not partitioned, so none for customers.")


def verify_command(certificate: Certificate, checkpoint: str, options: Options, key: Path) -> str:
    """The command that checks a signed audit. A file that it needs and the user lacks goes in `--out`."""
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
