"""The results so far. Every planned trial starts as not run, so that an audit cut short can't look whole."""

from dataclasses import dataclass, field

from redteam.certificate.editions import latest_edition
from redteam.certificate.evidence import (
    AttackResult,
    BaselineResult,
    ControlResult,
    Evidence,
    Machine,
    Skipped,
    StageResult,
    trial_id,
)
from redteam.plugin.results import Control
from redteam.release.identity import Identity, LeakScan
from redteam.runner.workspace import Workspace
from redteam.store import versions


@dataclass
class AuditResults:
    workspace: Workspace
    identity: Identity
    leak_scan: LeakScan
    stages: dict[str, StageResult] = field(default_factory=dict)
    baselines: dict[str, BaselineResult] = field(default_factory=dict)
    attacks: dict[str, AttackResult] = field(default_factory=dict)
    controls: list[ControlResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        setup, release = self.workspace.setup, self.workspace.checkpoint.release
        for stage_setup in setup.stages:
            stage = stage_setup.stage
            self.stages[stage.name] = StageResult(name=stage.name, suite=stage.suite)
            for seed in (setup.options.seed + offset for offset in stage.seeds):
                for name, attack in stage_setup.attacks.items():
                    key = trial_id(stage.name, name, seed)
                    entry = AttackResult(id=key, name=name, stage=stage.name, suite=stage.suite, seed=seed)
                    if not setup.is_selected(name):
                        reason = "Left out by --attacks, which rules out PASS."
                        entry = entry.replace(skipped="not-selected", detail=reason)
                    elif cause := setup.inapplicable(attack, release):
                        entry = entry.replace(status="not_applicable", detail=cause)
                    self.attacks[key] = entry

    def pending(self, stage: str, black_box: bool) -> list[AttackResult]:
        """The trials yet to run that bring their own inputs, or those that need the stage's."""
        (attacks,) = (each.attacks for each in self.workspace.setup.stages if each.stage.name == stage)
        waiting = [a for a in self.attacks.values() if a.stage == stage and a.status == "not_run"]
        return [a for a in waiting if not a.skipped and attacks[a.name].reads_queries != black_box]

    def update_stage(self, name: str, **changes: object) -> None:
        self.stages[name] = self.stages[name].replace(**changes)

    def add_controls(self, subject: str, *controls: Control) -> None:
        self.controls += [ControlResult(subject=subject, **dict(control)) for control in controls]

    def leave_out(self, stage: str, reason: str, why: Skipped = "unable") -> None:
        """Say why a stage's data will not be used. Its black-box attacks can still run."""
        if self.stages[stage].status == "not_run" and not self.stages[stage].detail:
            self.update_stage(stage, detail=reason)
        self.attacks |= {a.id: a.replace(detail=reason, skipped=why) for a in self.pending(stage, False)}

    def abandon(self, reason: str, why: Skipped = "unable") -> None:
        """Say why all that is left will not run."""
        for stage in self.stages:
            self.leave_out(stage, reason, why)
            self.attacks |= {a.id: a.replace(detail=reason, skipped=why) for a in self.pending(stage, True)}

    def evidence(self) -> Evidence:
        workspace, setup = self.workspace, self.workspace.setup
        return Evidence(
            checkpoint=self.identity,
            partition=workspace.checkpoint.release.partition,
            leak_scan=self.leak_scan,
            scanned_contents=True,
            profile=setup.profile.without_folders(),
            edition=latest_edition(),
            profile_digest=setup.profile_digest,
            seed=setup.options.seed,
            precision=setup.options.precision,
            inputs={name: given.digest for name, given in workspace.inputs.items()},
            stages=tuple(self.stages.values()),
            baselines=tuple(self.baselines.values()),
            attacks=tuple(self.attacks.values()),
            controls=tuple(self.controls),
            notes=tuple(self.notes),
            versions=versions(),
            hardware=Machine(
                device=setup.hardware.device,
                name=setup.hardware.name,
                memory=setup.hardware.memory,
                inference_dtype=str(workspace.oracle.dtype).removeprefix("torch."),
                training_dtype=str(setup.hardware.training_dtype).removeprefix("torch."),
            ),
        )
