"""Where commands write. Results go to stdout, and all else to stderr, so that --json stays clean.

Users' text is made inert here and in the observer, so commands print in no other way.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO, TypeVar, cast

from pydantic import BaseModel
from rich.console import Console, RenderableType
from rich.text import Text

from redteam.escaping import inert, printable
from redteam.release.trust import command_scope
from redteam.render.terminal.widgets import ConsoleObserver, line
from redteam.third_party import reuse_freed_memory

Result = TypeVar("Result")


def show(report: RenderableType, err: bool = False) -> None:
    """A string is one unwrapped line, and a Text one wrapped. All else must be drawn from inert values."""
    shown = line(report.plain, report.style) if isinstance(report, Text) else report
    _print(line(report) if isinstance(report, str) else shown, isinstance(report, str), err)


def show_result(
    result: Result, draw: Callable[[Result], RenderableType], as_json: bool = False, spaced: bool = False
) -> None:
    """`spaced` sets it off from the lines of progress before it."""
    if as_json:
        show_json(result)
        return
    if spaced:
        show("")
    report = draw(inert(result))
    _print(report, unwrapped=isinstance(report, Text))


def show_json(result: object) -> None:
    """In ASCII, which keeps every name both exact and inert."""
    values = json.loads(result.model_dump_json()) if isinstance(result, BaseModel) else result
    print(json.dumps(values, indent=2), flush=True)


def _print(report: RenderableType, unwrapped: bool, err: bool = False) -> None:
    Console(stderr=err, highlight=False, markup=False, emoji=False).print(report, soft_wrap=unwrapped)


class InertStream:
    """For text whose line breaks are its own: a traceback, or what a plug-in prints."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write("\n".join(map(printable, text.split("\n"))))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def working() -> Iterator[ConsoleObserver]:
    """Library work: no warnings, and nothing that a library or plug-in prints reaches stdout."""
    reuse_freed_memory()
    with command_scope(), redirect_stdout(cast(TextIO, InertStream(sys.stderr))):
        yield ConsoleObserver(Console(file=sys.stderr, highlight=False))
