"""Many audits in one run folder, under one time limit. A finished one is not run again."""

import time
from pathlib import Path

from redteam import progress
from redteam.certificate.doubts import CLOSING_CHECK_PENDING
from redteam.certificate.evidence import AttackResult, StageResult
from redteam.certificate.record import Certificate
from redteam.errors import RedteamError
from redteam.records import digest
from redteam.release.identity import Identity
from redteam.runner.audit import run_audit
from redteam.runner.setup import Setup
from redteam.runner.workspace import attack_digest
from redteam.store import Store, is_stored, store_text


class Audits:
    """Only loading the queries and benchmarks shows that they are unchanged.

    So the first audit of a run is always made, from the run folder's store where it can be. A kept
    certificate then stands for a later one if both rest on the same data.
    """

    def __init__(self, setup: Setup, observer: progress.Observer) -> None:
        self._setup, self._observer = setup, observer
        limit = setup.options.time_limit
        self._deadline = None if limit is None else time.monotonic() + limit
        self._current: set[str] = set()  # the digests of the data that this run has loaded

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def require_time(self) -> float | None:
        """The seconds left, if there are any."""
        if (left := self.seconds_left) is not None and left <= 0:
            raise progress.TimeLimitReached
        return left

    def certificate(self, checkpoint: str | Path, secure: str | None, identity: Identity) -> Certificate:
        """Raises TimeLimitReached if no time is left to start. One cut short is returned as it stands."""
        options = self._setup.options
        key = self._key(identity, secure)
        path = Store(options.out).place("certificates", key).with_suffix(".json")
        if is_stored(path) and _data_digests(kept := Certificate.read(path)) <= self._current:
            progress.note("Finished in an earlier run.")
            return kept
        changes = {"secure": secure, "time_limit": self.require_time()}
        certificate = run_audit(checkpoint, options.replace(**changes), self._observer, publish=False)
        if certificate.checkpoint.model_digest != identity.model_digest:
            raise RedteamError(f"{identity.name} changed between two audits. Run the same command again.")
        self._current |= _data_digests(certificate)
        if self.is_finished(certificate) and all(control.held for control in certificate.controls):
            store_text(path, certificate.model_dump_json())
        return certificate

    def is_finished(self, certificate: Certificate) -> bool:
        if certificate.verdict == "fail" and not self._setup.options.exhaustive:
            return True
        closing = any(reason.code == CLOSING_CHECK_PENDING for reason in certificate.reasons)
        return not closing and not self.outstanding(certificate)

    def outstanding(self, certificate: Certificate) -> list[AttackResult]:
        """The trials that were asked for and gave no result."""
        asked = (attack for attack in certificate.attacks if self._setup.is_selected(attack.name))
        return [attack for attack in asked if attack.status in ("not_run", "error")]

    def _key(self, identity: Identity, secure: str | None) -> str:
        setup = self._setup
        options = setup.options.model_dump(exclude={"out", "time_limit", "executor", "answer_cache"})
        attacks = [attack_digest(attack) for stage in setup.stages for attack in stage.attacks.values()]
        settings = (options, setup.profile, setup.policy, setup.hardware)
        return digest(identity.name, identity.files, secure, settings, attacks)


def _data_digests(certificate: Certificate) -> set[str]:
    def of(stage: StageResult) -> str:
        return digest(stage.name, stage.queries, stage.benchmarks, stage.benchmarks_not_run)

    return {digest(certificate.inputs), *(of(s) for s in certificate.stages if s.status == "completed")}
