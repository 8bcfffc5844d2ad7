"""`redteam demo`: a whole audit of a small real model, explained."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.panel import Panel
from rich.text import Text

from redteam.cli.audit import print_report
from redteam.cli.output import show, show_result, working

if TYPE_CHECKING:
    from redteam.certificate.record import Certificate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC = "bottom:1"
PROFILE = "quick"


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where it works.")] = Path("redteam-demo"),
) -> None:
    """Secure the first layer of a small public model, try to steal it, and explain the result."""
    from redteam.runner.folder import retire_certificate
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
