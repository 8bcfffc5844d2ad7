"""`redteam report`."""

from pathlib import Path
from typing import Annotated

import typer

from redteam.cli.output import show
from redteam.errors import RedteamError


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
