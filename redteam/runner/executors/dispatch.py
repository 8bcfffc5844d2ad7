"""Hand a stage's work to the audit's executor."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from redteam.certificate.evidence import AttackResult
from redteam.records import digest
from redteam.runner.executors.job import Job, Kind
from redteam.runner.setup import StageSetup
from redteam.runner.stage_data import StageData
from redteam.runner.workspace import Workspace, attack_digest
from redteam.store import code_digest


def fingerprint(workspace: Workspace, stage: StageSetup) -> str:
    attacks = [attack_digest(attack) for attack in stage.attacks.values()]
    inputs = {name: given.digest for name, given in workspace.inputs.items()}
    secured = workspace.checkpoint.release.partition.secured
    return digest(code_digest(), workspace.oracle.key, secured, stage.stage, attacks, inputs)


def baseline_kind(with_prior: bool) -> Kind:
    return "baseline-prior" if with_prior else "baseline"


@dataclass(frozen=True)
class Dispatch:
    workspace: Workspace
    setup: StageSetup
    stage_data: StageData | None = None

    def start(self, entries: Iterable[AttackResult], after: Iterable[Job] = ()) -> list[Job]:
        """Start the entries' trials and all that they need. Their baselines wait for the jobs in `after`."""
        if not self.workspace.executor.runs_ahead:
            return []
        release, jobs = self.workspace.checkpoint.release, []
        for entry in entries:
            attack = self.setup.attacks[entry.name]
            if attack.rebuilds:
                jobs.append(self._start(self.job(baseline_kind("prior" in attack.needs)), after))
            if not attack.equals_baseline(release):
                jobs.append(self._start_attack(entry.name, entry.seed))
        return jobs

    def start_closing(self, kind: Kind, entry: AttackResult) -> None:
        if self.workspace.executor.runs_ahead:
            self._start(self.job(kind, entry.name, entry.seed), ())

    def finish(self, kind: Kind, attack: str = "", seed: int = 0) -> None:
        if self.workspace.executor.is_remote and not (job := self.job(kind, attack, seed)).receipt.exists():
            self.workspace.oracle.unload()
            self.workspace.executor.finish(job)

    def job(self, kind: Kind, attack: str = "", seed: int = 0) -> Job:
        workspace, stage_data = self.workspace, self.stage_data
        checkpoint, setup = workspace.checkpoint, workspace.setup
        secure = None if checkpoint.is_partitioned else checkpoint.release.partition.spec
        trains = not attack or bool(
            self.setup.attacks[attack].layout(checkpoint.release, setup.options.precision)
        )
        return Job(
            kind=kind,
            label=attack if kind == "attack" else f"{kind} of {attack}" if attack else kind,
            stage=self.setup.stage.name,
            attack=attack,
            seed=seed,
            trains=trains and kind != "extrapolation",
            checkpoint=checkpoint.folder,
            options=setup.options.replace(secure=secure, time_limit=None, sign=None),
            directory=Path.cwd(),
            hardware=setup.hardware,
            fingerprint=fingerprint(workspace, self.setup),
            rows=(stage_data.training, stage_data.held_out, stage_data.queries) if stage_data else None,
        )

    def _start_attack(self, name: str, seed: int) -> Job:
        setup, release = self.workspace.setup, self.workspace.checkpoint.release
        earlier = (self.setup.attacks.get(other) for other in self.setup.attacks[name].starts_from)
        after = [
            self._start_attack(a.name, seed) for a in earlier if a and not setup.inapplicable(a, release)
        ]
        return self._start(self.job("attack", name, seed), after)

    def _start(self, job: Job, after: Iterable[Job]) -> Job:
        if not job.receipt.exists():
            self.workspace.oracle.unload()
            self.workspace.executor.start(job, [other for other in after if not other.receipt.exists()])
        return job
