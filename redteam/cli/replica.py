"""`redteam replica`: take a replica out of a finished audit."""

from typing import Any

import typer

import redteam
from redteam.cli.flags import Json, command
from redteam.cli.output import show, show_result, working
from redteam.render.terminal.replies import replies_report
from redteam.render.wording import figure

app = typer.Typer(help="Export the thief's copy of the model, or see what it writes.", no_args_is_help=True)


@command(app, redteam.export_replica)
def export(**given: Any) -> None:
    with working() as observer:
        exported = redteam.export_replica(observer=observer, **given)
    show(
        f"Wrote the replica of {exported.trial}, with an ADR of {figure(exported.adr)}, to {exported.folder}"
    )
    show("It may be nearly as good as the model. Guard it as you do the secured weights.")


@command(app, redteam.compare_replica)
def compare(as_json: Json = False, **given: Any) -> None:
    with working() as observer:
        comparison = redteam.compare_replica(observer=observer, **given)
    show_result(comparison, replies_report, as_json)
