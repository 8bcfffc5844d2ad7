"""`redteam.audit`: a checkpoint goes in, and a certificate comes out."""

from pathlib import Path

from redteam import progress
from redteam.certificate.doubts import CLOSING_CHECK_PENDING
from redteam.certificate.record import FILE_NAME, Certificate
from redteam.certificate.signing import load_signer, sign_run
from redteam.certificate.verdict import Judgement, judge
from redteam.errors import DataUnavailableError, RedteamError
from redteam.execution.choice import executor_for
from redteam.execution.dispatch import Dispatch
from redteam.execution.job import Executor
from redteam.isolation import quiet_libraries
from redteam.leaks.scan import scan_for_leaks
from redteam.pinning import pinned_inputs, require_unchanged
from redteam.release.checkpoint import Checkpoint, open_checkpoint
from redteam.release.prior import declared_base_model, open_prior
from redteam.release.trust import trusting
from redteam.runner.black_box import run_black_box
from redteam.runner.closing import run_closing_checks
from redteam.runner.estimate import estimate
from redteam.runner.folder import retire_certificate
from redteam.runner.ledger import Ledger
from redteam.runner.materials import Supplier
from redteam.runner.opening import open_workspace
from redteam.runner.options import DEFAULT_OUT, Options
from redteam.runner.setup import Setup, StageSetup
from redteam.runner.stage import StageRun
from redteam.store import Store


def audit(
    checkpoint: str | Path, *, observer: progress.Observer | None = None, **options: object
) -> Certificate:
    """Audit a partitioned folder, or a hub id or Hugging Face folder with `secure=SPEC`.

    `options` are the flags of `redteam audit`, with underscores: `profile="quick"`, `max_delta_adr=3`,
    `out="run"`. The certificate is also written to `out`. Bad input raises RedteamError.
    """
    retire_certificate(options.get("out", DEFAULT_OUT))
    return run_audit(checkpoint, Options.checked("Options", **options), observer, publish=True)


def run_audit(
    checkpoint: str | Path, checked: Options, observer: progress.Observer | None, publish: bool
) -> Certificate:
    """Without `publish`, the run folder's own certificate is left as it is."""
    with (
        quiet_libraries(),
        pinned_inputs(),
        trusting(checked.allow_pickle, checked.trust_remote_code),
        progress.observed(observer or progress.Observer(), checked.time_limit),
    ):
        setup = Setup.of(checked)
        signer = load_signer(checked.sign) if checked.sign else None
        opened = open_checkpoint(checkpoint, checked.secure, setup.hardware)
        setup.require_out_of(opened.public_folder)
        prior = open_prior(checked.prior, opened.release.architecture) if checked.prior else None
        store = Store(checked.out)
        with executor_for(checked) as executor, store.claimed():
            if publish:
                retire_certificate(store.root)  # that of an audit which ended while this one started
            ledger = open_ledger(setup, opened, prior, store, executor)
            try:
                _run(ledger)
            except progress.TimeLimitReached:
                ledger.abandon("The time limit was reached. Run the same command again to continue.")
            except SystemExit as error:  # a task file's code must not choose the exit code
                raise RedteamError(f"Code run by the audit tried to exit, with {error.code!r}.") from error
            finally:
                executor.stop()
            for model in filter(None, (opened, prior)):
                model.require_as_identified()
            require_unchanged()
            certificate = Certificate.issue(ledger.evidence(), setup.policy)
            if publish:
                certificate.write(store.root / FILE_NAME)
            if publish and signer:
                sign_run(certificate, signer, store.root)
    return certificate


def open_ledger(
    setup: Setup, checkpoint: Checkpoint, prior: Checkpoint | None, store: Store, executor: Executor
) -> Ledger:
    identity = checkpoint.identify()
    workspace = open_workspace(setup, checkpoint, identity, prior, store, executor)
    ledger = Ledger(workspace, identity, scan_for_leaks(checkpoint, setup.options.previous_release))
    if not prior and (base := declared_base_model(checkpoint.public_folder)):
        ledger.notes.append(
            f"The model card names the base model {base}. A thief would start from it: audit with --prior."
        )
    return ledger


def _run(ledger: Ledger) -> None:
    setup = ledger.workspace.setup

    def judgement() -> Judgement:
        return judge(ledger.evidence(), setup.policy)

    def is_settled() -> bool:
        if settled := not setup.options.exhaustive and judgement().verdict == "fail":
            ledger.abandon("The audit stopped at the first proven FAIL; --exhaustive goes on.", "after-fail")
        return settled

    if is_settled():
        return
    supplier = Supplier(ledger.workspace)
    available = [stage for stage in setup.stages if _load(ledger, supplier, stage)]
    _announce(ledger, available)
    stages = []
    for stage in setup.stages:
        black_box = ledger.pending(stage.stage.name, black_box=True)
        Dispatch(ledger.workspace, stage).start(black_box)
        for entry in black_box:
            run_black_box(ledger, stage, entry)
            if is_settled():
                return
        if stage not in available:
            continue
        stages.append(StageRun(ledger, stage, supplier.materials(stage)))
        if stages[-1].scorer.counted or setup.options.exhaustive:
            stages[-1].dispatch.start(ledger.pending(stage.stage.name, black_box=False))
        for step in stages[-1].steps():
            for entry in step:
                stages[-1].run(entry)
            if is_settled():
                return
        ledger.workspace.executor.stop()  # attacks whose baseline failed are still running
    if any(reason.code == CLOSING_CHECK_PENDING for reason in judgement().reasons):
        run_closing_checks(stages)


def _load(ledger: Ledger, supplier: Supplier, stage: StageSetup) -> bool:
    """A later stage whose data can't be had is left out, unless the user asked for that data by name."""
    setup = ledger.workspace.setup
    if not setup.needs_data(stage, ledger.workspace.checkpoint.release):
        ledger.leave_out(stage.stage.name, "No attack that needs its queries and benchmarks was to run.")
        return False
    try:
        supplier.load(stage)
    except DataUnavailableError as error:
        if stage is setup.stages[0] or setup.options.queries or setup.options.tasks:
            raise
        ledger.leave_out(stage.stage.name, str(error))
        progress.note(f"This run can't PASS: stage {stage.stage.name} is left out. {error}")
        return False
    return True


def _announce(ledger: Ledger, stages: list[StageSetup]) -> None:
    checkpoint = ledger.workspace.checkpoint
    plan = estimate(ledger.workspace.setup, checkpoint.release, checkpoint.dtype, stages)
    for line in (*ledger.notes, *plan.warnings, plan.time_summary):
        progress.note(line)
