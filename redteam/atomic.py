"""Writes that a crash or a full disk leaves either finished or not begun."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from redteam.errors import RedteamError
from redteam.pinning import files_in, require_unchanged

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` to write a file or make a folder at; it becomes `target` on success.

    A file replaces an existing file. A folder replaces only an empty folder. Once a pinned input has changed,
    nothing is written.
    """
    target = Path(os.path.abspath(target))  # noqa: PTH100 - gives "." a name without following a link
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        flush(partial)
        require_unchanged(listings=False)
        partial.replace(target)
    finally:
        remove(partial)


def flush(path: Path) -> None:
    for each in filter(Path.is_file, files_in(path)):
        with each.open("rb+") as file:
            os.fsync(file.fileno())


def write_text(target: Path, text: str) -> None:
    with atomic_path(target) as partial:
        partial.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_vacant(folder: Path) -> None:
    """Refuse an output folder that already holds something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RedteamError(f"{folder} already holds something else. Choose a new or empty folder.")
