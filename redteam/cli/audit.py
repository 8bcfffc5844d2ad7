"""`redteam audit`, `redteam demo` and `redteam attacks`."""

import inspect
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.panel import Panel
from rich.table import Table
from rich.text import Text
from typer import Option
from typer.core import TyperCommand

from redteam.cli import flags
from redteam.cli.certificates import verify_command
from redteam.cli.checkpoints import CheckpointArgument, JsonOption, SecureOption
from redteam.cli.output import show, show_json, show_result, working

if TYPE_CHECKING:
    from redteam.certificate.record import Certificate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC = "bottom:1"
PROFILE = "quick"


class AuditCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """An audit with a mistyped flag was still asked for, so no earlier certificate may stand for it."""
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except typer.Exit:  # --help
            raise
        except Exception:
            from redteam.certificate.retire import retire_certificate

            lenient = ArgumentParser(add_help=False, allow_abbrev=False)
            lenient.add_argument("--out", nargs="?", default="redteam-run")
            if "--dry-run" not in given:
                retire_certificate(lenient.parse_known_args(given)[0].out)
            raise


def audit(
    checkpoint: CheckpointArgument,
    secure: SecureOption = None,
    profile: Annotated[
        str, Option(metavar="NAME|FILE", help="quick, standard, thorough, paper.")
    ] = "standard",
    policy: Annotated[Path | None, Option(metavar="FILE", help="A YAML file of limits.")] = None,
    max_delta_adr: Annotated[
        float | None, Option(metavar="N", help="The limit, in points; 5 if unset.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder. Reuse it to resume.")] = Path(
        "redteam-run"
    ),
    as_json: JsonOption = False,
    attacks: Annotated[
        str | None, Option(metavar="a,b", help="Run only these. Leaving any out rules out PASS.")
    ] = None,
    queries: Annotated[str | None, Option(metavar="FILE|MIX", help="A query file, or 51k to 500k.")] = None,
    tasks: Annotated[
        str | None, Option(metavar="a,b", help="lm-eval tasks, or files that define them.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Items for each benchmark.")] = None,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Read data here, never from the network.")
    ] = None,
    precision: Annotated[str, Option(metavar="4bit|bf16|full", help="Of a replica's public parts.")] = "4bit",
    device: Annotated[
        str | None, Option(metavar="D", help="cpu, cuda, cuda:N, or several, as in cuda:0,cuda:1.")
    ] = None,
    executor: flags.Executor = None,
    answer_cache: flags.AnswerCache = None,
    memory: Annotated[float | None, Option(metavar="GB", help="The device memory to plan within.")] = None,
    seed: Annotated[int, Option(metavar="N", help="For queries, probes and replicas.")] = 0,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Go on after the first proven FAIL.")] = False,
    time_limit: Annotated[
        str | None, Option(metavar="90s|30m|8h", help="Stop then, ready to resume.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and its estimates, and stop.")] = False,
    prior: Annotated[str | None, Option(metavar="MODEL", help="A public base model or sibling.")] = None,
    previous_release: flags.PreviousRelease = None,
    members: Annotated[Path | None, Option(metavar="FILE", help="mia: records that it trained on.")] = None,
    non_members: Annotated[Path | None, Option(metavar="FILE", help="mia: like ones that it didn't.")] = None,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="mia: a public base model; the prior if unset.")
    ] = None,
    paraphraser: Annotated[
        str | None, Option(metavar="MODEL", help="mia: a T5 model; google-t5/t5-base if unset.")
    ] = None,
    authors: Annotated[
        Path | None, Option(metavar="FILE", help="aia: labelled authors; synthetic ones if unset.")
    ] = None,
    objectives: Annotated[
        Path | None, Option(metavar="FILE", help="autodan: objectives and seed prompts; canaries if unset.")
    ] = None,
    input: flags.Input = None,
    allow_code_exec: Annotated[bool, Option("--allow-code-exec", help="Run model-written code.")] = False,
    allow_pickle: flags.AllowPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    sign: Annotated[Path | None, Option(metavar="KEY", help="Sign the result with this private key.")] = None,
) -> None:
    """Attack a partitioned model, and certify how much of it could be rebuilt."""
    from redteam.certificate.retire import retire_certificate
    from redteam.runner.options import Options

    if not dry_run:
        retire_certificate(out)
    options = {
        name: value for name, value in locals().items() if name in Options.model_fields and value is not None
    }
    checked = Options.checked("Options", **options)  # before the slow imports
    if dry_run:
        _print_plan(checkpoint, options, as_json)
        return
    with working() as observer:
        from redteam.runner.audit import audit as run_audit

        certificate = run_audit(checkpoint, observer=observer, **options)
    if as_json:
        show_json(certificate)
    else:
        print_report(certificate, out)
        if sign:
            from redteam.escaping import printable

            with working():
                command = verify_command(certificate, checkpoint, checked, sign)
            typer.echo(f"Signed. Check it with: {printable(command)}")  # unwrapped, so that it can be pasted
    raise typer.Exit(certificate.exit_code)


def print_report(certificate: "Certificate", out: Path) -> None:
    from redteam.render.terminal.certificate import certificate_report

    show("")
    show(certificate_report(certificate))
    show(Text(f"\nCertificate: {out / 'certificate.json'}"))
    show(Text(f"{out / 'private'} holds near-copies of the secured weights. Don't share it.", "dim"))


def _print_plan(checkpoint: str, options: dict[str, object], as_json: bool) -> None:
    with working():
        from redteam.render.terminal.dry_run import plan_report
        from redteam.runner.dry_run import dry_run

        plan = dry_run(checkpoint, **options)
    show_result(plan, plan_report, as_json)


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where it works.")] = Path("redteam-demo"),
) -> None:
    """Secure the first layer of a small public model, try to steal it, and explain the result."""
    from redteam.certificate.retire import retire_certificate
    from redteam.store import Store

    checkpoint, run = out / "checkpoint", out / "run"
    store = Store(out, "demo")
    store.check()
    retire_certificate(run)
    show(Text(f"A vendor ships {MODEL} with its first layer kept secret."))
    with store.claimed(), working() as observer:
        from redteam.release.checkpoint import open_checkpoint, write_partitioned
        from redteam.runner.audit import audit

        observer.note(f"\n$ redteam partition {MODEL} --secure {SPEC} --out {checkpoint}")
        if not checkpoint.exists():
            write_partitioned(open_checkpoint(MODEL, SPEC), checkpoint)
        observer.note(f"$ redteam audit {checkpoint} --profile {PROFILE} --out {run}")
        observer.note("")
        certificate = audit(checkpoint, observer=observer, secure=SPEC, profile=PROFILE, out=run)
    print_report(certificate, run)
    show_result(certificate, lambda c: Panel(Text(explain(c)), title="What this means", title_align="left"))


def explain(certificate: "Certificate") -> str:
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


def attacks(as_json: JsonOption = False) -> None:
    """List the installed attacks."""
    with working():
        from redteam.plugin.attack import attack_names, load_attack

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
