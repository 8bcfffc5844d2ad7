"""Every format of report, and saving one without losing another file."""

import io
from pathlib import Path
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.text import Text

from redteam.atomic import write_text
from redteam.certificate.record import FILE_NAME, Certificate, certificate_file
from redteam.errors import RedteamError, unknown
from redteam.render import html, junit, markdown, sarif
from redteam.render.terminal.certificate import certificate_report
from redteam.render.wording import SIGNATURE, UNAUTHENTICATED

FORMATS = ("terminal", "html", "markdown", "junit", "sarif")
_SUFFIXES = {
    ".html": "html",
    ".htm": "html",
    ".md": "markdown",
    ".xml": "junit",
    ".sarif": "sarif",
    ".txt": "terminal",
}
_TEXT_OPENING = f"{SIGNATURE}\n╭"
_OPENINGS = tuple(
    opening.encode()
    for opening in (html.OPENING, markdown.OPENING, junit.OPENING, sarif.OPENING, _TEXT_OPENING)
)
_MOST_LAYERS = 10_000


class Report(NamedTuple):
    certificate: Certificate
    form: str
    text: str


def write_report(source: Path | Certificate, form: str | None, out: Path | None) -> Report:
    """Render a certificate or its file, and save the text to `out` if that is given."""
    form, path = chosen_format(form, out), Path(FILE_NAME)
    if isinstance(source, Path):
        source = Certificate.read(path := certificate_file(source))
        if out is not None and out.exists() and out.samefile(path):
            raise RedteamError(f"{out} is the certificate itself. Choose another --out.")
    require_drawable(source, path)
    # From the working folder, which in CI is the repository's root. A report gives away no other path.
    full, here = path.parent.resolve() / path.name, Path.cwd().resolve()
    text = render(source, form, full.relative_to(here).as_posix() if full.is_relative_to(here) else path.name)
    if out is not None:
        save(text, out)
    return Report(source, form, text)


def chosen_format(name: str | None, out: Path | None) -> str:
    """The one named, or else the one that the file's name implies."""
    if name is not None:
        if name.lower() not in FORMATS:
            raise unknown("format", name, FORMATS)
        return name.lower()
    if out is None:
        return "terminal"
    if out.suffix.lower() not in _SUFFIXES:
        raise RedteamError(f"The name {out} implies no format. Add --format {'|'.join(FORMATS)}.")
    return _SUFFIXES[out.suffix.lower()]


def require_drawable(certificate: Certificate, source: Path) -> None:
    partition = certificate.partition
    if not 0 < partition.layer_count <= _MOST_LAYERS or partition.total_parameters <= 0:
        raise RedteamError(
            f"{source} describes a model of {partition.layer_count} layers and "
            f"{partition.total_parameters} parameters, so no audit wrote it."
        )


def terminal_report(certificate: Certificate) -> RenderableType:
    return Group(certificate_report(certificate), "", Text(UNAUTHENTICATED, "dim"))


def render(certificate: Certificate, form: str, location: str = "certificate.json") -> str:
    """The report as text. `location` is the certificate's path in the repository, which SARIF points at."""
    match chosen_format(form, None):
        case "html":
            return html.html_report(certificate)
        case "markdown":
            return markdown.markdown_report(certificate)
        case "junit":
            return junit.junit_report(certificate)
        case "sarif":
            return sarif.sarif_report(certificate, location)
    text = io.StringIO()
    console = Console(file=text, width=80, color_system=None, force_terminal=False, legacy_windows=False)
    console.print(terminal_report(certificate))
    return "".join(f"{line.rstrip()}\n" for line in (SIGNATURE, *text.getvalue().splitlines()))


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(256).replace(b"\r\n", b"\n").startswith(_OPENINGS)


def save(report: str, out: Path) -> None:
    """Replaces only an empty file or an earlier report. A certificate is neither."""
    target = out.resolve()
    if out.exists():
        if not target.is_file():
            raise RedteamError(f"{out} is not an ordinary file. Give --out the name of the file to write.")
        if target.stat().st_size and not is_report(target):
            raise RedteamError(
                f"{out} exists and is not a redteam report, so it was kept. Choose another --out."
            )
    write_text(target, report)
