"""`redteam attacks`."""

import inspect
from typing import Any

from rich.table import Table
from rich.text import Text

from redteam.cli.checkpoints import JsonOption
from redteam.cli.output import show_result, working


def attacks(as_json: JsonOption = False) -> None:
    """List the installed attacks."""
    with working():
        from redteam.plugin.discovery import attack_names, load_attack

        found = [
            {
                "name": attack.name,
                "summary": " ".join((inspect.getdoc(attack) or "").partition("\n\n")[0].split()),
                "reference": attack.reference,
                "starts_from": attack.starts_from,
                "needs": attack.needs,
                "settings": attack.model_json_schema()["properties"],
            }
            for attack in map(load_attack, attack_names())
        ]
    show_result(found, _table, as_json)


def _table(found: list[dict[str, Any]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for attack in found:
        source = f" ({attack['reference']})" if attack["reference"] else ""
        table.add_row(Text(attack["name"], "bold"), Text.assemble(attack["summary"], (source, "dim")))
    return table
