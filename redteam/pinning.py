"""Hold a command's input files to the bytes that it first saw.

A file is pinned before it is first read. From then on its inode, size and times must stay as they were,
which is cheap enough to check before every write. Some changes leave no such trace, as one through a shared
memory map may not, so tensors are also held to a checksum.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from redteam.errors import FatalError

_Stamp = tuple[int, ...] | None
_Listing = Callable[[], Iterable[Path]]


class UntracedChangeError(FatalError):
    """A file's content changed and its times did not, so there is no telling when."""


@dataclass
class _Pins:
    stamps: dict[Path, _Stamp] = field(default_factory=dict)
    listings: list[tuple[_Listing, set[Path]]] = field(default_factory=list)
    checksums: dict[tuple[Path, str], bytes] = field(default_factory=dict)
    errors: list[FatalError] = field(default_factory=list)
    """A change is never forgotten, so code that catches the error gains nothing."""

    def refuse(self, changed: Iterable[Path], kind: type[FatalError] = FatalError) -> None:
        advice = "Run the command again once nothing writes to it."
        self.errors += [kind(f"{file} changed while redteam was using it. {advice}") for file in changed]
        if self.errors:
            raise self.errors[0]


_pins: ContextVar[_Pins | None] = ContextVar("pins", default=None)
_rereading: ContextVar[bool] = ContextVar("rereading", default=False)


@contextmanager
def pinned_inputs() -> Iterator[None]:
    """Pins last until this ends, and outside it nothing is pinned. An inner block keeps the outer's too."""
    outer = _pins.get() or _Pins()
    token = _pins.set(_Pins(dict(outer.stamps), list(outer.listings), outer.checksums, outer.errors))
    try:
        yield
    except Exception:
        require_unchanged()  # the likely cause of any other error
        raise
    finally:
        _pins.reset(token)


def pin(*files: Path) -> None:
    """A file that does not exist is pinned as absent."""
    if pins := _pins.get():
        stamps = {file: stamp(file) for file in map(Path.absolute, files)}
        pins.refuse(file for file, now in stamps.items() if pins.stamps.setdefault(file, now) != now)


def pin_listing(listing: _Listing) -> None:
    """Pin the files that `listing` gives, and that it gives no others. Its paths must be absolute."""
    if pins := _pins.get():
        pins.listings.append((listing, files := set(listing())))
        pin(*sorted(files))


def files_in(path: Path) -> list[Path]:
    """A file itself, or every file under a folder."""
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def require_unchanged(listings: bool = True) -> None:
    """Looking for new files in the `listings` is too slow to do before every write."""
    if pins := _pins.get():
        pins.refuse(file for file, first in pins.stamps.items() if stamp(file) != first)
        for listing, known in pins.listings if listings else ():
            pins.refuse(sorted(set(listing()) - known))


def require_same(file: Path, part: str, content: memoryview) -> None:
    """If `file` is pinned, `content` must be what every earlier read of this part of it gave."""
    if (pins := _pins.get()) and (file := file.absolute()) in pins.stamps:
        pin(file)
        if not _rereading.get():
            checksum = xxhash.xxh3_128_digest(content)
            key = (file, f"{pins.stamps[file]} {part}")
            pins.refuse(
                [file] if pins.checksums.setdefault(key, checksum) != checksum else [], UntracedChangeError
            )


@contextmanager
def rereading(again: bool) -> Iterator[None]:
    """For layers that stream from disk: a checksum at every pass would halve the rate of reading them."""
    token = _rereading.set(again)
    try:
        yield
    finally:
        _rereading.reset(token)


def stamp(file: Path) -> _Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
