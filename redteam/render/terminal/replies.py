"""What the victim, a replica and the public weights alone write, side by side in the terminal."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from redteam.render.wording import figure
from redteam.replicas.results import ReplicaComparison


def replies_report(comparison: ReplicaComparison) -> RenderableType:
    lines: list[RenderableType] = [
        Text(f"The replica is that of {comparison.trial}, with an ADR of {figure(comparison.adr)}.")
    ]
    for replies in comparison.replies:
        titles = ("the real model", "the replica", "public weights alone")
        columns = (Column(title, ratio=1, overflow="fold") for title in titles)
        table = Table(*columns, box=box.SIMPLE_HEAD, expand=True, show_edge=False, pad_edge=False)
        written = (replies.victim, replies.replica, replies.public)
        table.add_row(*(Text(reply) if reply else Text("(nothing)", "dim") for reply in written))
        lines += [Text(), Text(f"> {replies.prompt}", "bold cyan"), table]
    return Group(*lines)
