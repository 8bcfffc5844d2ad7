"""The tables, bars and live progress that commands draw in the terminal."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.rule import Rule
from rich.style import StyleType
from rich.table import Table
from rich.text import Text

from redteam.escaping import printable
from redteam.progress import Advance, Observer
from redteam.runner.estimate_record import duration

VERDICT_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
LINE_SECONDS = 30
"""Off a terminal, a long task prints a line this often."""
_WORTH_A_LINE = 1.0  # seconds: work that was stored passes without one


def figures_table(*columns: str, words: Collection[int] = ()) -> Table:
    """The first column, and those numbered in `words`, are set to the left."""
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1), header_style="bold"
    )
    for number, column in enumerate(columns):
        table.add_column(Text(column), justify="left" if number in (0, *words) else "right", overflow="fold")
    return table


def narrow(attack: str) -> str:
    """Its name as a column's heading."""
    return attack.replace("-", "-\n", len(attack) > 7)


def heading(title: str, after: str = "") -> Rule:
    return Rule(Text.assemble((title, "bold"), after), align="left", style="dim")


def bar(value: float, top: float, mark: float | None = None, width: int = 24, colour: str = "cyan") -> Text:
    """From 0 to `top`. The mark is the cell that the bar reaches only if `value` reaches `mark`."""

    def cells(amount: float) -> int:
        return min(width, max(0, round(amount / top * width))) if top > 0 else 0

    drawn = [("━", colour)] * cells(value) + [(" ", "")] * (width - cells(value))
    if mark is not None:
        drawn[max(0, cells(mark) - 1)] = ("┿", colour) if value >= mark else ("│", "bold")
    return Text.assemble(*drawn, no_wrap=True)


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
