"""A partition in the terminal: a strip of the model's layers, and what is secured."""

from rich.console import Group, RenderableType
from rich.text import Text

from redteam.escaping import inert
from redteam.release.identity import Inspection, LeakScan
from redteam.release.partition import Partition
from redteam.render.release import partition_notes, places, secured_share, secured_size

_SECURED, _PARTLY, _PUBLIC = ("█", "magenta"), ("▒", "magenta"), ("·", "dim")
_MARKS = {"secured": _SECURED, "partly": _PARTLY, "public": _PUBLIC}
_LISTED = 20


def partition_strip(partition: Partition) -> RenderableType:
    embeddings, *layers, head = (_MARKS[protection] for _, protection in places(partition))
    return Group(
        Text.assemble(
            ("Secured ", "bold"), f"{partition.spec}: {secured_size(partition)} ({secured_share(partition)})"
        ),
        Text.assemble(
            "embeddings ",
            embeddings,
            "  0 ",
            *layers,
            f" {partition.layer_count - 1}  ",
            head,
            " head",
            overflow="fold",
        ),
        Text.assemble(_SECURED, " secured  ", _PARTLY, " partly  ", _PUBLIC, " public", style="dim"),
    )


def inspection_report(inspection: Inspection) -> RenderableType:
    inspection = inert(inspection)
    title = Text.assemble(
        (inspection.checkpoint, "bold"), f"  {inspection.model_type}, {inspection.shipped_dtype}"
    )
    notes = map(Text, partition_notes(inspection.partition))
    return Group(title, partition_strip(inspection.partition), *notes, *_leak_lines(inspection.leak_scan))


def _leak_lines(scan: LeakScan) -> list[Text]:
    leaks = [Text(f"LEAK: {leak.describe()}", style="red") for leak in scan.leaks]
    doubts = [Text(f"Blocks PASS: {scan.describe_unscanned(file)}", "yellow") for file in scan.unscanned]
    earlier = f", or in the previous release {scan.previous_release}" if scan.previous_release else ""
    return [*_first(leaks), *_first(doubts)] or [Text(f"No secured tensor was found in what ships{earlier}.")]


def _first(lines: list[Text]) -> list[Text]:
    if len(lines) <= _LISTED + 1:
        return lines
    return [*lines[:_LISTED], Text(f"And {len(lines) - _LISTED} more: --json lists them all.")]
