"""`redteam.audit`: a checkpoint goes in, and a certificate comes out."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path

from redteam import progress
from redteam.certificate.pass_conditions import CLOSING_CHECK_PENDING
from redteam.certificate.record import FILE_NAME, Certificate
from redteam.certificate.retire import retire_certificate
from redteam.certificate.signing import load_signer, sign_run
from redteam.certificate.verdict import Judgement, judge
from redteam.errors import DataUnavailableError, FatalError, RedteamError
from redteam.leaks.scan import scan_for_leaks
from redteam.pinning import pinned_inputs, require_unchanged
from redteam.release.checkpoint import Checkpoint, declared_base_model, open_prior
from redteam.release.identity import Identity, LeakScan
from redteam.release.trust import trusting
from redteam.runner.dry_run import estimate
from redteam.runner.executors.dispatch import Dispatch
from redteam.runner.executors.job import Executor, Job
from redteam.runner.executors.multi_gpu import MultiGpuExecutor
from redteam.runner.executors.ray_cluster import connected
from redteam.runner.options import DEFAULT_OUT, Options
from redteam.runner.pass_controls import run_pass_controls
from redteam.runner.results import AuditResults
from redteam.runner.setup import Setup, StageSetup
from redteam.runner.stage import StageRun, run_black_box
from redteam.runner.stage_data import StageData, StageDataLoader
from redteam.runner.workspace import open_workspace
from redteam.solid.difficulty import open_with_solid
from redteam.store import Store
from redteam.third_party import quiet_libraries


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
        opened = open_with_solid(checkpoint, checked.secure, setup.hardware)
        setup.require_out_of(opened.public_folder)
        prior = open_prior(checked.prior, opened.release.architecture) if checked.prior else None
        store = Store(checked.out)
        with executor_for(checked) as executor, store.claimed():
            if publish:
                retire_certificate(store.root)  # that of an audit which ended while this one started
            results = open_results(setup, opened, prior, store, executor)
            try:
                _run(results)
            except progress.TimeLimitReached:
                results.abandon("The time limit was reached. Run the same command again to continue.")
            except SystemExit as error:  # a task file's code must not choose the exit code
                raise RedteamError(f"Code run by the audit tried to exit, with {error.code!r}.") from error
            finally:
                executor.stop()
            for model in filter(None, (opened, prior)):
                model.require_as_identified()
            require_unchanged()
            certificate = Certificate.issue(results.evidence(), setup.policy)
            if publish:
                certificate.write(store.root / FILE_NAME)
            if publish and signer:
                sign_run(certificate, signer, store.root)
    return certificate


def open_results(
    setup: Setup, checkpoint: Checkpoint, prior: Checkpoint | None, store: Store, executor: Executor
) -> AuditResults:
    identity = checkpoint.identify()
    workspace = open_workspace(setup, checkpoint, identity, prior, store, executor)
    results = AuditResults(workspace, identity, scan_for_leaks(checkpoint, setup.options.previous_release))
    if not prior and (base := declared_base_model(checkpoint.public_folder)):
        results.notes.append(
            f"The model card names the base model {base}. A thief would start from it: audit with --prior."
        )
    return results


def _run(results: AuditResults) -> None:
    setup = results.workspace.setup

    def judgement() -> Judgement:
        return judge(results.evidence(), setup.policy)

    def is_settled() -> bool:
        if settled := not setup.options.exhaustive and judgement().verdict == "fail":
            results.abandon("The audit stopped at the first proven FAIL; --exhaustive goes on.", "after-fail")
        return settled

    if is_settled():
        return
    loader = StageDataLoader(results.workspace)
    available = [stage for stage in setup.stages if _load(results, loader, stage)]
    _announce(results, available)
    stages = []
    for stage in setup.stages:
        black_box = results.pending(stage.stage.name, black_box=True)
        Dispatch(results.workspace, stage).start(black_box)
        for entry in black_box:
            run_black_box(results, stage, entry)
            if is_settled():
                return
        if stage not in available:
            continue
        stages.append(StageRun(results, stage, loader.stage_data(stage)))
        if stages[-1].scorer.counted or setup.options.exhaustive:
            stages[-1].dispatch.start(results.pending(stage.stage.name, black_box=False))
        for step in stages[-1].steps():
            for entry in step:
                stages[-1].run(entry)
            if is_settled():
                return
        results.workspace.executor.stop()  # attacks whose baseline failed are still running
    if any(reason.code == CLOSING_CHECK_PENDING for reason in judgement().reasons):
        run_pass_controls(stages)


def _load(results: AuditResults, loader: StageDataLoader, stage: StageSetup) -> bool:
    """A later stage whose data can't be had is left out, unless the user asked for that data by name."""
    setup = results.workspace.setup
    if not setup.needs_data(stage, results.workspace.checkpoint.release):
        results.leave_out(stage.stage.name, "No attack that needs its queries and benchmarks was to run.")
        return False
    try:
        loader.load(stage)
    except DataUnavailableError as error:
        if stage is setup.stages[0] or setup.options.queries or setup.options.tasks:
            raise
        results.leave_out(stage.stage.name, str(error))
        progress.note(f"This run can't PASS: stage {stage.stage.name} is left out. {error}")
        return False
    return True


def _announce(results: AuditResults, stages: list[StageSetup]) -> None:
    checkpoint = results.workspace.checkpoint
    plan = estimate(results.workspace.setup, checkpoint.release, checkpoint.dtype, stages)
    for line in (*results.notes, *plan.warnings, plan.time_summary):
        progress.note(line)


def executor_for(options: Options) -> AbstractContextManager[Executor]:
    if options.executor == "ray":
        return connected()
    return nullcontext(MultiGpuExecutor(options.devices) if len(options.devices) > 1 else Executor())


def run_ahead(setup: Setup, partitions: Iterable[Checkpoint], identity: Identity, executor: Executor) -> None:
    """The partitions are of one model. What fails here is left for its own audit to meet and record."""
    if not executor.runs_ahead or not (checkpoints := list(partitions)):
        return
    options, store = setup.options, Store(setup.options.out)
    prior = open_prior(options.prior, checkpoints[0].release.architecture) if options.prior else None
    with store.claimed(), ExitStack() as stack:
        stack.callback(executor.stop)
        workspaces = (open_workspace(setup, each, identity, prior, store, executor) for each in checkpoints)
        all_results = [AuditResults(workspace, identity, LeakScan()) for workspace in workspaces]
        for stage in setup.stages:
            with suppress(DataUnavailableError):
                _finish(_start(all_results, stage), executor)


def _start(all_results: Sequence[AuditResults], stage: StageSetup) -> list[Job]:
    """Points with the same noise have the same queries and baseline, so the first one's trains for all."""

    def noise(results: AuditResults) -> float:
        return results.workspace.checkpoint.release.partition.secured.logit_noise

    name, stage_data = stage.stage.name, dict[float, StageData]()
    for results in all_results:  # first, since this process may need a device that a worker will take
        if noise(results) not in stage_data and results.pending(name, black_box=False):
            loader = StageDataLoader(results.workspace)
            loader.load(stage)
            stage_data[noise(results)] = loader.stage_data(stage)
            results.workspace.oracle.unload()
    jobs: list[Job] = []
    baselines: dict[float, list[Job]] = {}
    for results in all_results:
        jobs += Dispatch(results.workspace, stage).start(results.pending(name, black_box=True))
        dispatch = Dispatch(results.workspace, stage, stage_data.get(noise(results)))
        started = dispatch.start(results.pending(name, black_box=False), baselines.get(noise(results), ()))
        baselines.setdefault(noise(results), [job for job in started if not job.attack])
        jobs += started
    return jobs


def _finish(jobs: Sequence[Job], executor: Executor) -> None:
    for job in {job.key: job for job in jobs}.values():
        try:
            if not job.receipt.exists():
                executor.finish(job)
        except FatalError:
            raise
        except RedteamError:
            continue
