"""`redteam partition`, `inspect`, `plan`, `sweep` and `customize`: choosing and making a partition."""

from pathlib import Path
from typing import Any

import typer
from rich.text import Text

import redteam
from redteam.cli.flags import Json, command
from redteam.cli.output import show, show_result, working
from redteam.customize.options import RESULT
from redteam.planning.settings import Request, plan_request, sweep_request
from redteam.render.terminal.checkpoint import conversion_report, inspection_report, partition_strip
from redteam.render.terminal.customization import customization_report

app = typer.Typer()


@command(app, redteam.partition)
def partition(out: Path, **given: Any) -> None:
    with working() as observer:
        result = redteam.partition(out=out, observer=observer, **given)
    if isinstance(result, redteam.Conversion):
        show_result(result, conversion_report)
    else:
        show_result(result, partition_strip)
    show(f"Wrote {out}. Only {out / 'public'} may ship.")


@command(app, redteam.inspect)
def inspect(as_json: Json = False, **given: Any) -> None:
    """It exits 1 for a leak, and 3 if a file could not be cleared."""
    with working() as observer:
        inspection = redteam.inspect(observer=observer, **given)
    show_result(inspection, inspection_report, as_json)
    raise typer.Exit(1 if inspection.leak_scan.leaks else 3 if inspection.leak_scan.unscanned else 0)


@command(app, redteam.plan)
def plan(model: str, as_json: Json = False, **given: Any) -> None:
    """It exits 1 if no set of bottom layers will do, and 3 if the audits can't tell."""
    from redteam.render.terminal.planning import recommendation_report

    request = plan_request(given)
    with working() as observer:
        result = redteam.plan(model, observer=observer, **given)
    show_result(result, recommendation_report, as_json, spaced=True)
    if result.confirmation and not as_json:
        _show_folders("plan.json and the certificates", "plan", request)
    raise typer.Exit(result.exit_code)


@command(app, redteam.sweep)
def sweep(model: str, as_json: Json = False, **given: Any) -> None:
    from redteam.render.terminal.planning import sweep_report

    request = sweep_request(given)
    with working() as observer:
        result = redteam.sweep(model, observer=observer, **given)
    show_result(result, sweep_report, as_json, spaced=True)
    if not as_json:
        _show_folders("Images, CSV, JSON and certificates", result.kind, request)
    raise typer.Exit(result.exit_code)


def _show_folders(results: str, name: str, request: Request[Any]) -> None:
    show(f"\n{results}: {request.out / name}")
    show(Text(f"{request.auditing.out} holds near-copies of the weights. Don't share it.", "dim"))


@command(app, redteam.compare_tuning)
def customize(out: Path, save: Path | None, as_json: Json = False, **given: Any) -> None:
    with working() as observer:
        result = redteam.compare_tuning(out=out, save=save, observer=observer, **given)
    show_result(result, customization_report, as_json, spaced=True)
    if not as_json:
        show(f"\nResult: {out / RESULT}")
        if save:
            show(f"Tuned public parts: {save}")
