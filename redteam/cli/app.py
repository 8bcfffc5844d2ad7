"""The `redteam` command, and its exit codes."""

import io
import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

import redteam
from redteam.cli import attacks, audit, certificates, checkpoints, customize, data, demo, plan, report, sweep
from redteam.errors import RedteamError, first_line

ERROR = 2
INTERRUPTED = 130

app = typer.Typer(
    help="Measure how much of a semi-open language model a thief could rebuild, before it ships.",
    epilog="Exit codes: 0 PASS or success, 1 FAIL, 2 error, 3 INCONCLUSIVE, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    audit.audit,
    checkpoints.partition,
    checkpoints.inspect,
    report.report,
    certificates.verify,
    certificates.keygen,
    certificates.sign,
    plan.plan,
    sweep.sweep,
    customize.customize,
    attacks.attacks,
):
    app.command(cls=audit.AuditCommand if command is audit.audit else None)(command)
app.add_typer(data.app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"redteam {redteam.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a console without "Δ" must still get its verdict
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """The exit code. Python and typer would give 1 for a crash or a closed pipe, which reads as FAIL."""
    command = typer.main.get_command(app)
    try:
        with command.make_context("redteam", list(arguments)) as context:
            command.invoke(context)
    except typer.Exit as finished:
        return finished.exit_code
    except (KeyboardInterrupt, typer.Abort):
        typer.echo(
            "\nInterrupted. An audit continues from its last saved step if you run it again.", err=True
        )
        return INTERRUPTED
    except BaseException as error:
        if os.environ.get("REDTEAM_DEBUG"):
            traceback.print_exc()
        if message := _explain(error):
            typer.echo(f"Error: {message}", err=True)
        return ERROR
    return 0


def _explain(error: BaseException) -> str:
    if isinstance(error, RedteamError):
        return str(error)
    if usage := getattr(error, "format_message", None):  # typer's own: an unknown flag, a bad number
        return "" if type(error).__name__ == "NoArgsIsHelpError" else f"{usage()} See --help."
    if isinstance(error.__context__, BrokenPipeError):  # rich exits when its reader, such as `head`, does
        return ""
    if isinstance(error, ModuleNotFoundError):
        return f"{error}. This command needs the whole install, not the one for verifying: pip install ."
    if isinstance(error, OSError):
        return (
            f"{error}. Check the path, its permissions and the disk's free space, then run the command again."
        )
    return f"unexpected {type(error).__name__}: {first_line(error)} (REDTEAM_DEBUG=1 shows where.)"
