"""A run folder holds no current certificate but that of the last audit asked for there."""

from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path

from redteam.certificate.record import FILE_NAME, Certificate
from redteam.certificate.signing import SIGNED_FILES
from redteam.errors import RedteamError
from redteam.records import file_digest
from redteam.store import Store


def retire_certificate(out: object, is_report: Callable[[Path], bool] = lambda _: False) -> None:
    """Move the last certificate and its reports to `earlier/`, before any check, even of `out`."""
    if not isinstance(out, str | PathLike):
        return
    root = Path(out)
    found = [path for name in (FILE_NAME, *SIGNED_FILES) if (path := root / name).is_file()]
    if found and (Store(root).marker.exists() or _is_certificate(found[0])):
        stem, earlier = file_digest(found[0])[:12], root / "earlier"
        earlier.mkdir(exist_ok=True)
        for path in reversed(found):  # the signed copies first, since they vouch for themselves
            path.replace(earlier / f"{stem}.{path.name.partition('.')[2]}")
        for path in list(filter(is_report, root.iterdir())):
            path.replace(earlier / f"{stem}.{path.name}")


def _is_certificate(path: Path) -> bool:
    with suppress(RedteamError):
        return bool(Certificate.read(path))
    return False
