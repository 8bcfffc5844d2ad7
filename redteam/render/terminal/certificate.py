"""A certificate in the terminal. It reads at 80 columns, and no text in it is taken for markup."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from redteam.certificate.evidence import StageResult
from redteam.certificate.record import Certificate
from redteam.escaping import inert
from redteam.render.axis import Scale
from redteam.render.stage_view import Scored, StageView, stage_views
from redteam.render.terminal.checkpoint import partition_strip
from redteam.render.terminal.metrics import STANDING_COLOURS, figures_table, panels
from redteam.render.wording import (
    amount,
    figure,
    headline,
    interval,
    leak_summary,
    next_step,
    partition_notes,
    worst_facts,
)
from redteam.scoring.intervals import Interval

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_BAR = 21
_MAX_REASONS = 6


def certificate_report(certificate: Certificate) -> RenderableType:
    certificate = inert(certificate)
    parts: list[RenderableType] = [_verdict(certificate), partition_strip(certificate.partition)]
    parts += map(Text, partition_notes(certificate.partition))
    for stage in stage_views(certificate):
        if body := list(_stage(stage, certificate.policy.max_delta_adr)):
            parts += ["", Rule(Text(f"Stage {stage.result.name}", "bold"), align="left", style="dim"), *body]
    parts += panels(certificate)
    parts += ["", Text(f"Leak scan: {leak_summary(certificate)}")]
    held = sum(control.held for control in certificate.controls)
    if certificate.controls:
        parts += ["", Text(f"Controls: {held} of {len(certificate.controls)} held.", "bold")]
    parts += [
        Text(f"  {c.subject}, {c.name}: {c.detail}", "yellow") for c in certificate.controls if not c.held
    ]
    parts += [Text(note, "yellow") for note in certificate.notes]
    return Group(*parts)


def _verdict(certificate: Certificate) -> Panel:
    reasons = Table.grid(padding=(0, 1))
    reasons.add_column()
    reasons.add_column(overflow="fold")
    for reason in certificate.reasons[:_MAX_REASONS]:
        reasons.add_row("•", Text(reason.message))
    if (more := len(certificate.reasons) - _MAX_REASONS) > 0:
        reasons.add_row("•", f"{more} more are in the certificate.")
    if step := next_step(certificate):
        reasons.add_row("→", Text(step))
    colour = _COLOURS[certificate.verdict]
    return Panel(
        Group(Text(headline(certificate), "bold"), *map(Text, worst_facts(certificate)), reasons),
        title=Text.assemble(
            (certificate.verdict.upper(), f"bold {colour}"), f"  {certificate.checkpoint.name}"
        ),
        subtitle=f"assurance: {certificate.assurance}",
        title_align="left",
        subtitle_align="right",
        border_style=colour,
    )


def _stage(stage: StageView, limit: float) -> Iterator[RenderableType]:
    if stage.introduction:
        yield Text(stage.introduction, "dim")
    if stage.replicas:
        yield from ("", _attacks(stage.replicas, limit))
    yield from (Text(str(absent), "red" if absent.status == "error" else "dim") for absent in stage.absent)
    for replicas in stage.score_tables:
        yield from ("", _benchmarks(stage.result, replicas))
    yield from (Text(footnote, "dim") for footnote in stage.footnotes)
    if trained := [attack for attack in stage.attacks if attack.trial.training]:
        yield from ("", _costs(trained))


def _attacks(replicas: Sequence[Scored], limit: float) -> Table:
    table = figures_table("", "ADR", "ΔADR (95% bounds)", f"│ is the limit, {limit:g}", "agree", "KL")
    table.columns[3].justify = "left"
    bounds = [bound for r in replicas if r.delta for bound in (r.delta.low, r.delta.high)]
    scale = Scale.over([0, 1, 2 * limit, *bounds])
    for replica in replicas:
        delta, fidelity = replica.delta, replica.trial.fidelity
        table.add_row(
            Text(replica.label),
            figure(replica.trial.adr),
            interval(delta) if delta else "",
            _bar(delta, limit, scale, STANDING_COLOURS[replica.standing]) if delta else "",
            f"{fidelity.agreement:.0%}" if fidelity else "",
            f"{fidelity.kl:.2f}" if fidelity else "",
        )
    return table


def _bar(delta: Interval, limit: float, scale: Scale, colour: str) -> Text:
    def cell(value: float) -> int:
        return round(scale.share(value) * (_BAR - 1))

    cells = [("━", colour) if cell(delta.low) <= n <= cell(delta.high) else (" ", "") for n in range(_BAR)]
    cells[cell(limit)] = ("│", "bold")
    cells[cell(delta.estimate)] = ("●", colour)
    return Text.assemble(*cells, no_wrap=True)


def _benchmarks(stage: StageResult, replicas: Sequence[Scored]) -> Table:
    labels = (replica.label.replace("-", "-\n", len(replica.label) > 7) for replica in replicas)
    table = figures_table("score, %", "victim", *labels)
    for benchmark in stage.benchmarks:
        table.add_row(
            Text(benchmark.name + ("" if benchmark.counted else "*")),
            figure(benchmark.victim),
            *(figure(replica.score(benchmark)) for replica in replicas),
            style="" if benchmark.counted else "dim",
        )
    table.add_row("papers' ADR", "", *(figure(r.trial.plain_adr) for r in replicas), style="italic")
    return table


def _costs(attacks: Sequence[Scored]) -> Table:
    table = figures_table("cost of theft", "agreement by FLOPs spent", "queries")
    table.columns[1].justify = "left"
    for attack in attacks:
        points = [
            f"{'▁▂▃▄▅▆▇█'[min(7, int(8 * point.fidelity.agreement))]} {point.fidelity.agreement:>3.0%} "
            f"at {amount(point.flops, 'F'):<7}"
            for point in attack.curve[-3:]
        ]
        queries = amount(attack.curve[-1].queries) if attack.curve else ""
        table.add_row(Text(attack.label), " ".join(points), queries)
    return table
