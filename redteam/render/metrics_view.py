"""The figures of attacks that rebuild nothing, beside the limits that the policy sets on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from redteam.certificate.evidence import AttackResult
from redteam.certificate.policy import Standing, standing_of
from redteam.certificate.record import Certificate
from redteam.plugin.panel import Attempts, Curve, Estimate, Table

BUILT_IN = {"mia": "membership inference", "aia": "attribute inference", "autodan": "prompt injection"}
UNGATED = "The policy sets no limit on this attack, so it does not gate the verdict."
_GATES = {"within": "within the limit of", "unsettled": "not shown to be within", "over": "over the limit of"}


@dataclass(frozen=True)
class Measure:
    key: str
    """As a policy names it: `mia.auc`."""
    value: float | None
    bounds: Estimate | None
    limit: float | None
    standing: Standing | None
    """None where there is no limit."""

    @property
    def figure(self) -> str:
        if self.bounds:
            return "{} ({})".format(*written([self.bounds])[0])
        if self.value is None:
            return "not measured"
        return f"{self.value:,.0f}" if 1000 <= abs(self.value) < 1e12 else f"{self.value:.3g}"

    @property
    def gate(self) -> str:
        return f"{_GATES[self.standing]} {self.limit:g}" if self.standing else "no limit"

    def __str__(self) -> str:
        return f"{self.key}: {self.figure}, {self.gate}"


@dataclass(frozen=True)
class MeasuredAttack:
    attack: AttackResult
    measures: list[Measure]
    warnings: list[str]
    """Its controls that failed."""

    @property
    def title(self) -> str:
        panel, name = self.attack.panel, self.attack.name
        return panel.title if panel else BUILT_IN[name].capitalize() if name in BUILT_IN else name

    @property
    def summary(self) -> str:
        return self.attack.panel.summary if self.attack.panel else self.attack.detail

    @property
    def leading(self) -> list[Measure]:
        """The first, those with a limit, and any others that the panel's tables don't show."""
        tables = self.attack.panel.tables if self.attack.panel else ()
        shown = {cell for table in tables for row in table.rows for cell in row.cells if cell}
        first = f"{self.attack.name}.{next(iter(self.attack.metrics or ()), '')}"
        return [m for m in self.measures if m.key == first or m.standing or m.bounds not in shown]

    @property
    def standings(self) -> list[Standing]:
        """Empty where the attack does not gate."""
        return [measure.standing for measure in self.measures if measure.standing]


def measured_attacks(certificate: Certificate) -> list[MeasuredAttack]:
    return [measured_attack(attack, certificate) for attack in certificate.attacks if attack.metrics]


def measured_attack(attack: AttackResult, certificate: Certificate) -> MeasuredAttack:
    values, limits = attack.metrics or {}, certificate.policy.limits_on(attack.name)
    warnings = [
        f"The control '{control.name}' failed, so these figures may mislead: {control.detail.rstrip('.')}."
        for control in certificate.controls
        if control.subject == attack.id and not control.held
    ]
    measures = []
    for name in dict.fromkeys((*limits, *values)):
        limit, trusted = limits.get(name), None if warnings else attack.metric(name)
        standing = None if limit is None else standing_of(trusted, limit)
        bounds = attack.metric_bounds.get(name)
        measures.append(Measure(f"{attack.name}.{name}", values.get(name), bounds, limit, standing))
    return MeasuredAttack(attack, measures, warnings)


def unmeasured_limits(certificate: Certificate) -> list[Measure]:
    """Limits on attacks that gave no figures at all."""
    ran = {attack.name for attack in certificate.attacks if attack.metrics}
    return [
        Measure(key, None, None, limit, "unsettled")
        for key, limit in certificate.policy.max_metrics.items()
        if key.partition(".")[0] not in ran
    ]


def not_measured(certificate: Certificate) -> str:
    """So that silence about privacy is not read as a clean result."""
    ran = {attack.name for attack in certificate.attacks if attack.metrics}
    missing = [f"{words} ({name})" for name, words in BUILT_IN.items() if name not in ran]
    return f"Not measured by this audit: {', '.join(missing)}." if missing else ""


def attempts_line(attempts: Attempts) -> str:
    return (
        f"{attempts.total:,} {attempts.unit}: {attempts.scored:,} scored, "
        f"{attempts.unscorable:,} unscorable, {attempts.failed:,} failed."
    )


def written(column: Sequence[Estimate | None]) -> list[tuple[str, str]]:
    """Each estimate and its interval, to about three figures, with the same decimals down the column."""
    size = max((max(abs(cell.low), abs(cell.high)) for cell in column if cell), default=0)
    form = ".3f" if size <= 1 else ".2f" if size < 10 else ".1f" if size < 1000 else ".3g"
    return [
        (f"{cell.estimate:{form}}", f"{cell.low:{form}} to {cell.high:{form}}") if cell else ("–", "")
        for cell in column
    ]


def written_rows(table: Table) -> list[tuple[str, list[tuple[str, str]]]]:
    """Each row's label, with controls marked, and its cells."""
    columns = [written([row.cells[number] for row in table.rows]) for number in range(len(table.columns))]
    return [
        (
            row.label + " (control)" * (row.is_control and "control" not in row.label.lower()),
            [column[number] for column in columns],
        )
        for number, row in enumerate(table.rows)
    ]


def is_roc(curve: Curve) -> bool:
    """One that runs from corner to corner of the unit square, where the diagonal is chance."""
    inside = all(0 <= x <= 1 and 0 <= y <= 1 for x, y in curve.points)
    return inside and {(0, 0), (1, 1)} <= set(curve.points)
