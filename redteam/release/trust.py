"""What a checkpoint may make redteam do. By default it is data: no pickle, no code, and no outside file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from redteam.errors import RedteamError
from redteam.pinning import pinned_inputs
from redteam.third_party import quiet_libraries


class Trust(NamedTuple):
    pickles: bool = False
    remote_code: bool = False


_granted: ContextVar[Trust | None] = ContextVar("trust", default=None)


def granted() -> Trust:
    return _granted.get() or Trust()


@contextmanager
def trusting(allow_pickle: bool = False, trust_remote_code: bool = False) -> Iterator[None]:
    """Grant these, beside any that are granted already, to the checkpoints opened inside."""
    token = _granted.set(Trust(allow_pickle or granted().pickles, trust_remote_code or granted().remote_code))
    try:
        yield
    finally:
        _granted.reset(token)


@contextmanager
def command_scope(allow_pickle: bool = False, trust_remote_code: bool = False) -> Iterator[None]:
    """What every command runs in: this trust, inputs pinned as they are read, and quiet libraries."""
    with quiet_libraries(), trusting(allow_pickle, trust_remote_code), pinned_inputs():
        yield


def stays_within(path: Path, root: Path) -> bool:
    """In the hub's cache, each file of a snapshot is a link into the `blobs` beside `snapshots`."""
    root = Path(os.path.realpath(root))
    homes = [root, *(parent.with_name("blobs") for parent in root.parents if parent.name == "snapshots")]
    return any(Path(os.path.realpath(path)).is_relative_to(home) for home in homes)


def require_own_file(path: Path, root: Path) -> Path:
    """A link could have any of the user's files read, or copied into a release. A pipe would never end."""
    if not stays_within(path, root):
        raise RedteamError(
            f"{path} is a link out of the checkpoint. Put the file itself there, as cp -L does."
        )
    if path.exists() and not path.is_file():
        raise RedteamError(f"{path} is not a regular file.")
    return path
