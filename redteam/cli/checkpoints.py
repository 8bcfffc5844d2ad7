"""`redteam partition` and `redteam inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from redteam import progress
from redteam.atomic import require_vacant
from redteam.cli import flags
from redteam.cli.output import show, show_result, working
from redteam.errors import RedteamError, unknown
from redteam.release.taylor.scheme import SCHEME
from redteam.render.terminal.checkpoint import conversion_report, inspection_report, partition_strip
from redteam.taylor.settings import Settings

SPEC_HELP = (
    "What stays secured: bottom:2, top:1, 0-4, 0.mlp, embeddings, head, all, darknetz, sap, sap-dp, solid."
)
CheckpointArgument = Annotated[
    str,
    typer.Argument(metavar="CHECKPOINT", help="A partitioned folder; or a hub id or folder, with --secure."),
]
SecureOption = Annotated[str | None, typer.Option(metavar="SPEC", help=SPEC_HELP)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]


def _taylor(field: str, text: str, *flags: str, metavar: str | None = None) -> Any:
    """A flag that is None unless given, so that giving it without --scheme can be refused."""
    default = Settings.model_fields[field].default
    shown = "" if default is None or isinstance(default, bool) else f" (default {default})"
    return typer.Option(*flags, metavar=metavar, help=f"{text}{shown}.", rich_help_panel="TaylorMLP")


def partition(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or Hugging Face folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    secure: SecureOption = None,
    scheme: Annotated[
        str | None,
        typer.Option(metavar=SCHEME, help="Ship MLP weights as a Taylor series, in place of --secure."),
    ] = None,
    order: Annotated[int | None, _taylor("order", "The series' highest power", metavar="N")] = None,
    columns: Annotated[
        str | None,
        _taylor("columns", "How many of each MLP's to convert: a count or a share", metavar="N|N%"),
    ] = None,
    layers: Annotated[
        str | None, _taylor("layers", "Such as 0-4,7 or top:8; else all", metavar="SPEC")
    ] = None,
    clamp: Annotated[
        bool | None,
        _taylor("clamp", "Keep each unit in its calibrated range, as is the default", "--clamp/--no-clamp"),
    ] = None,
    calibration: Annotated[
        Path | None, _taylor("calibration", "Text or queries; else the model writes some", metavar="FILE")
    ] = None,
    calibration_tokens: Annotated[int | None, _taylor("calibration_tokens", "How much", metavar="N")] = None,
    held_out: Annotated[
        Path | None,
        _taylor("held_out", "Text to measure quality on; else the model writes some", metavar="FILE"),
    ] = None,
    held_out_tokens: Annotated[int | None, _taylor("held_out_tokens", "How much", metavar="N")] = None,
    device: Annotated[str | None, _taylor("device", "cpu, cuda or cuda:N", metavar="D")] = None,
    seed: Annotated[
        int | None, _taylor("seed", "For the text that is written or sampled", metavar="N")
    ] = None,
    allow_pickle: flags.AllowPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Split a model into public/, which ships, and secured/, which doesn't."""
    given = {name: v for name, v in locals().items() if name in Settings.model_fields and v is not None}
    if (secure is None) == (scheme is None):
        raise RedteamError(f"Give either --secure SPEC or --scheme {SCHEME}.")
    if scheme is not None and scheme.lower() != SCHEME:
        raise unknown("scheme", scheme, [SCHEME])
    if given and scheme is None:
        raise RedteamError(f"--{next(iter(given)).replace('_', '-')} applies only with --scheme {SCHEME}.")
    settings = Settings.checked("Options", **given)
    require_vacant(out)
    with working(allow_pickle, trust_remote_code) as observer, progress.observed(observer):
        from redteam.release.checkpoint import write_partitioned
        from redteam.solid.difficulty import open_with_solid
        from redteam.taylor.convert import convert

        if scheme:
            conversion = convert(model, out, settings)
        else:
            checkpoint = open_with_solid(model, secure)
            write_partitioned(checkpoint, out)
    if scheme:
        show_result(conversion, conversion_report)
    else:
        show_result(checkpoint.release.partition, partition_strip)
    show(f"Wrote {out}. Only {out / 'public'} may ship.")


def inspect(
    checkpoint: CheckpointArgument,
    secure: SecureOption = None,
    previous_release: flags.PreviousRelease = None,
    as_json: JsonOption = False,
    allow_pickle: flags.AllowPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Show what is secured, and whether it leaks. A leak exits 1."""
    with working(allow_pickle, trust_remote_code) as observer, progress.observed(observer):
        from redteam.leaks.scan import inspect_checkpoint
        from redteam.solid.difficulty import open_with_solid

        inspection = inspect_checkpoint(open_with_solid(checkpoint, secure), previous_release)
    show_result(inspection, inspection_report, as_json)
    raise typer.Exit(1 if inspection.leak_scan.leaks else 3 if inspection.leak_scan.unscanned else 0)
