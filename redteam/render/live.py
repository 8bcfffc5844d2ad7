"""Progress while an audit runs: bars on a terminal, plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.style import StyleType
from rich.text import Text

from redteam.escaping import printable
from redteam.progress import Advance, Observer
from redteam.runner.plan import duration

LINE_SECONDS = 30
"""Off a terminal, a long task prints a line this often."""
_WORTH_A_LINE = 1.0  # seconds: work that was stored passes without one


def line(message: str, style: StyleType = "") -> Text:
    """One inert line, after any blank ones that `message` starts with."""
    words = message.lstrip("\n")
    return Text(message.removesuffix(words) + printable(words), style)


class ConsoleObserver(Observer):
    def __init__(self, console: Console) -> None:
        self._console = console

    def note(self, message: str) -> None:
        self._console.print(line(message), soft_wrap=not self._console.is_terminal)

    @contextmanager
    def task(self, label: str) -> Iterator[Advance]:
        start = time.monotonic()
        with self._bar(label) if self._console.is_terminal else self._lines(label) as advance:
            yield advance
        if (took := time.monotonic() - start) >= _WORTH_A_LINE:
            self._console.print(line(f"{label}: done in {duration(took)}", "dim"))

    @contextmanager
    def _bar(self, label: str) -> Iterator[Advance]:
        columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TaskProgressColumn())
        left = (TimeRemainingColumn(compact=True), TextColumn("left"))
        with Progress(
            *columns,
            *left,
            console=self._console,
            transient=True,
            speed_estimate_period=120,
            redirect_stdout=False,
        ) as bars:
            bar = bars.add_task(printable(label), total=None)
            yield lambda share: bars.update(bar, total=1, advance=share)

    @contextmanager
    def _lines(self, label: str) -> Iterator[Advance]:
        # The pace is taken from after the first report, which may jump to where a resumed run had come.
        done, first, printed = 0.0, None, time.monotonic()

        def advance(share: float) -> None:
            nonlocal done, first, printed
            done, now = done + share, time.monotonic()
            first = first or (done, now)
            if now - printed >= LINE_SECONDS and first[0] < done < 1:
                left = (1 - done) * (now - first[1]) / (done - first[0])
                self.note(f"{label}: {done:.0%}, {duration(left)} left")
                printed = now

        yield advance
