"""The panels of attacks that rebuild nothing, in the terminal."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from redteam.certificate.record import Certificate
from redteam.plugin import panel
from redteam.render import metrics_view
from redteam.render.charts import Scale
from redteam.render.metrics_view import UNGATED, Measure, MeasuredAttack
from redteam.render.terminal.widgets import figures_table, heading

STANDING_COLOURS = {"within": "green", "unsettled": "yellow", "over": "red", None: "dim"}
_COLUMNS_A_TABLE = 4
_ONE_LINE_COLUMNS = 2
_WIDTH, _HEIGHT = 26, 7  # of a plot, in characters
_BRAILLE = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # a character's dots, by row and column


def panels(certificate: Certificate) -> Iterator[RenderableType]:
    for measured in metrics_view.measured_attacks(certificate):
        yield from ("", *_panel(measured))
    if missing := metrics_view.unmeasured_limits(certificate):
        yield from ("", _measures(missing))


def _panel(measured: MeasuredAttack) -> Iterator[RenderableType]:
    yield heading(measured.title, f"  {measured.attack.id}")
    if measured.summary:
        yield Text(measured.summary)
    yield from (Text(warning, "yellow") for warning in measured.warnings)
    yield from ("", _measures(measured.leading))
    if not measured.standings:
        yield Text(UNGATED, "dim")
    if not (shown := measured.attack.panel):
        return
    for table in shown.tables:
        for first in range(0, len(table.columns), _COLUMNS_A_TABLE):
            yield from ("", Text(table.title, "bold"), _table(table, slice(first, first + _COLUMNS_A_TABLE)))
    curves = [curve for curve in shown.curves if curve.points]
    for first in range(0, len(curves), 2):
        pair = Table.grid(padding=(0, 2))
        for _ in curves[first : first + 2]:
            pair.add_column(width=_WIDTH + 13, overflow="fold")
        pair.add_row(*map(_plot, curves[first : first + 2]))
        yield from ("", pair)
    yield from (
        "",
        Text(metrics_view.attempts_line(shown.attempts), "yellow" if shown.attempts.failed else ""),
    )
    yield from (Text(note, "dim") for note in shown.notes)


def _measures(measures: Sequence[Measure]) -> Table:
    table = figures_table("measure", "figure (95% interval)", "policy", words=[2])
    for measure in measures:
        table.add_row(
            Text(measure.key), Text(measure.figure), Text(measure.gate, STANDING_COLOURS[measure.standing])
        )
    return table


def _table(table: panel.Table, part: slice) -> Table:
    drawn = figures_table("", *table.columns[part])
    rows = [(label, cells[part]) for label, cells in metrics_view.written_rows(table)]
    on_one_line = len(table.columns[part]) <= _ONE_LINE_COLUMNS
    for number, column in enumerate(drawn.columns[1:]):
        # Long headings wrap, so that no interval has to.
        cells = [cells[number] for _, cells in rows]
        needed = max((len(bounds) + on_one_line * (len(value) + 3) for value, bounds in cells), default=0)
        column.width = max(needed, min(len(table.columns[part][number]), 14), 1)
    for row, (label, cells) in zip(table.rows, rows, strict=True):
        texts = [
            Text.assemble(value, (bounds and (f" ({bounds})" if on_one_line else f"\n{bounds}"), "dim"))
            for value, bounds in cells
        ]
        drawn.add_row(Text(label), *texts, style="italic" if row.is_control else "")
    return drawn


def _plot(curve: panel.Curve) -> RenderableType:
    across, up = (Scale.over(values) for values in zip(*curve.points, strict=True))
    line = _trace([(across.share(x), up.share(y)) for x, y in curve.points])
    chance = _trace([(0, 0), (1, 1)], every=4) if metrics_view.is_roc(curve) else {}
    labels = {0: up.label(up.high), _HEIGHT - 1: up.label(up.low)}
    margin = max(map(len, labels.values()))
    rows = [
        Text.assemble(
            (f"{labels.get(row, ''):>{margin}} │", "dim"),
            *(_character(line.get((row, n), 0), chance.get((row, n), 0)) for n in range(_WIDTH)),
        )
        for row in range(_HEIGHT)
    ]
    left, right = across.label(across.low), across.label(across.high)
    return Group(
        Text(curve.title, "bold"),
        Text(f"↑ {curve.y_label}", "dim"),
        *rows,
        Text(
            f"{'':{margin}} └{'─' * _WIDTH}\n{'':{margin}}  {left}{right:>{max(0, _WIDTH - len(left))}}",
            "dim",
        ),
        Text(f"→ {curve.x_label}" + " (dots: chance)" * bool(chance), "dim"),
    )


def _character(line: int, chance: int) -> tuple[str, str]:
    return (chr(0x2800 + (line or chance)), "cyan" if line else "dim") if line or chance else (" ", "")


def _trace(points: Sequence[tuple[float, float]], every: int = 1) -> dict[tuple[int, int], int]:
    """The Braille dots, by row and column, of a line through points of the unit square."""
    dots = [(x * (2 * _WIDTH - 1), (1 - y) * (4 * _HEIGHT - 1)) for x, y in points]
    cells: dict[tuple[int, int], int] = {}
    for (x0, y0), (x1, y1) in pairwise([dots[0], *dots]):
        steps = int(max(abs(x1 - x0), abs(y1 - y0))) + 1
        for step in range(0, steps + 1, every):
            x, y = round(x0 + (x1 - x0) * step / steps), round(y0 + (y1 - y0) * step / steps)
            cells[y // 4, x // 2] = cells.get((y // 4, x // 2), 0) | _BRAILLE[y % 4][x % 2]
    return cells
