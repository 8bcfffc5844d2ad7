"""`redteam demo`, `audit` and `attacks`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
from typer.core import TyperCommand

import redteam
from redteam.certificate.record import Certificate
from redteam.certificate.retire import retire_certificate
from redteam.cli.certificates import verify_command
from redteam.cli.flags import Json, command
from redteam.cli.output import show, show_json, show_result, working
from redteam.escaping import printable
from redteam.render.terminal.certificate import certificate_report
from redteam.render.terminal.dry_run import plan_report
from redteam.runner.options import DEFAULT_OUT, Options

app = typer.Typer()


@command(app, redteam.demo)
def demo(out: Path) -> None:
    """It explains the result, and exits 0 whatever the verdict."""
    with working() as observer:
        certificate = redteam.demo(out=out, observer=observer)
    print_report(certificate, out / "run")
    show_result(certificate, lambda c: Panel(Text(explain(c)), title="What this means", title_align="left"))


def explain(certificate: Certificate) -> str:
    attack = next((a for a in certificate.attacks if a.id == certificate.deciding_trial), None)
    baseline = next((b for b in certificate.baselines if attack and b.id == attack.baseline_id), None)
    if not (attack and baseline and attack.delta_adr and attack.spent):
        return "No attack could be measured, for the reasons above."
    return (
        "The thief had the public weights and could query the model, but never saw the secured layer. "
        f"With {attack.spent.queries:,} queries, {attack.name} built a replica that keeps "
        f"{attack.adr:.0f}% of the model's scores (its ADR). "
        f"With everything secured, the same budget got {baseline.adr:.0f}%.\n\n"
        f"The difference, ΔADR, is what the public layers give away: {attack.delta_adr.estimate:.0f} points, "
        f"where {certificate.policy.max_delta_adr:g} are allowed. In CI, `redteam audit` would exit "
        f"{certificate.exit_code}.\n\n"
        "Next, try your own: redteam audit MODEL --secure bottom:4 --profile quick"
    )


class AuditCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """An audit with a mistyped flag was still asked for, so no earlier certificate may stand for it."""
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except typer.Exit:  # --help
            raise
        except Exception:
            lenient = ArgumentParser(add_help=False, allow_abbrev=False)
            lenient.add_argument("--out", nargs="?", default=DEFAULT_OUT)
            if "--dry-run" not in given:
                retire_certificate(lenient.parse_known_args(given)[0].out)
            raise


@command(app, redteam.audit, cls=AuditCommand)
def audit(
    checkpoint: str,
    as_json: Json = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan's estimates, and stop.")] = False,
    **given: Any,
) -> None:
    """It exits 0 for PASS, 1 for FAIL and 3 for INCONCLUSIVE."""
    if dry_run:
        with working():
            estimate = redteam.dry_run(checkpoint, **given)
        show_result(estimate, plan_report, as_json)
        return
    with working() as observer:
        certificate = redteam.audit(checkpoint, observer=observer, **given)
    if as_json:
        show_json(certificate)
    else:
        print_report(certificate, given.get("out", DEFAULT_OUT))
        if key := given.get("sign"):
            with working():
                check = verify_command(certificate, checkpoint, Options.checked("Options", **given), key)
            typer.echo(f"Signed. Check it with: {printable(check)}")  # unwrapped, so that it can be pasted
    raise typer.Exit(certificate.exit_code)


def print_report(certificate: Certificate, out: Path) -> None:
    show("")
    show(certificate_report(certificate))
    show(f"\nCertificate: {out / 'certificate.json'}")
    show(Text(f"{out / 'private'} holds near-copies of the secured weights. Don't share it.", "dim"))


@command(app, redteam.list_attacks)
def attacks(as_json: Json = False) -> None:
    with working():
        found = redteam.list_attacks()
    show_result(found, _table, as_json)


def _table(found: list[redteam.InstalledAttack]) -> Table:
    table = Table.grid(padding=(0, 2))
    for attack in found:
        source = f" ({attack['reference']})" if attack["reference"] else ""
        table.add_row(Text(attack["name"], "bold"), Text.assemble(attack["summary"], (source, "dim")))
    return table
