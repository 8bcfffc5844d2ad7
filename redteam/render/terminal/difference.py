"""Two certificates side by side in the terminal."""

import re
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from redteam.certificate.difference import Change, Difference, Movement
from redteam.plugin.panel import Estimate
from redteam.render.terminal.widgets import VERDICT_COLOURS, figures_table, heading
from redteam.render.wording import UNAUTHENTICATED, interval

_STYLES = {"higher": "bold red", "lower": "bold green", "within noise": "dim", "not comparable": "yellow"}


def difference_report(difference: Difference) -> RenderableType:
    first, second = ((each.upper(), f"bold {VERDICT_COLOURS[each]}") for each in difference.verdicts)
    return Group(
        Text.assemble("The first verdict is ", first, ", and the second is ", second, "."),
        *("", heading("What was audited, and how"), _changes(difference.inputs)),
        *("", heading("What came of it"), _changes(difference.outcomes)),
        *("", heading("Figures that both have"), _figures(difference.figures)),
        *("", Text(UNAUTHENTICATED, "dim")),
    )


def _changes(changes: Sequence[Change]) -> RenderableType:
    table = figures_table("", "first", "second", words=(1, 2))
    for change in changes:
        values = (
            re.sub(r"^([0-9a-f]{12})[0-9a-f]{52}$", r"\1…", v or "–") for v in (change.first, change.second)
        )
        table.add_row(*map(Text, (change.what, *values)))
    return table if changes else Text("Nothing differs.")


def _figures(figures: Sequence[Movement]) -> RenderableType:
    def written(figure: Movement, value: Estimate) -> Text:
        is_points = figure.measure == "ΔADR"
        return Text(
            interval(value) if is_points else f"{value.estimate:.3g} ({value.low:.3g} to {value.high:.3g})"
        )

    table = figures_table("", "first", "second", "the second is", words=(3,))
    for each in figures:
        values = (written(each, each.first), written(each, each.second))
        table.add_row(Text(f"{each.trial} {each.measure}"), *values, Text(each.shift, _STYLES[each.shift]))
    return table if figures else Text("There are none.")
