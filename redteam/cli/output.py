"""Where commands write. Results go to stdout, and all else to stderr, so that --json stays clean."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console, RenderableType

from redteam.allocator import reuse_freed_memory
from redteam.isolation import quiet_libraries
from redteam.pinning import pinned_inputs
from redteam.release.trust import trusting
from redteam.render.live import ConsoleObserver


def show(report: RenderableType) -> None:
    Console(highlight=False).print(report)


@contextmanager
def working(allow_pickle: bool = False, trust_remote_code: bool = False) -> Iterator[ConsoleObserver]:
    """Library work: no warnings, and nothing that a library or plug-in prints reaches stdout."""
    reuse_freed_memory()
    trust = trusting(allow_pickle, trust_remote_code)
    with quiet_libraries(), trust, pinned_inputs(), redirect_stdout(sys.stderr):
        yield ConsoleObserver(Console(file=sys.stderr, highlight=False))
