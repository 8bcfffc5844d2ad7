"""Run the trials of several partitions side by side, ahead of the audits that will take them in turn."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from redteam.errors import DataUnavailableError, FatalError, RedteamError
from redteam.execution.dispatch import Dispatch
from redteam.execution.job import Executor, Job
from redteam.release.checkpoint import Checkpoint
from redteam.release.identity import Identity, LeakScan
from redteam.release.prior import open_prior
from redteam.runner.ledger import Ledger
from redteam.runner.materials import Materials, Supplier
from redteam.runner.opening import open_workspace
from redteam.runner.setup import Setup, StageSetup
from redteam.store import Store


def run_ahead(setup: Setup, partitions: Iterable[Checkpoint], identity: Identity, executor: Executor) -> None:
    """The partitions are of one model. What fails here is left for its own audit to meet and record."""
    if not executor.runs_ahead or not (checkpoints := list(partitions)):
        return
    options, store = setup.options, Store(setup.options.out)
    prior = open_prior(options.prior, checkpoints[0].release.architecture) if options.prior else None
    with store.claimed(), ExitStack() as stack:
        stack.callback(executor.stop)
        workspaces = (open_workspace(setup, each, identity, prior, store, executor) for each in checkpoints)
        ledgers = [Ledger(workspace, identity, LeakScan()) for workspace in workspaces]
        for stage in setup.stages:
            with suppress(DataUnavailableError):
                _finish(_start(ledgers, stage), executor)


def _start(ledgers: Sequence[Ledger], stage: StageSetup) -> list[Job]:
    """Points with the same noise have the same queries and baseline, so the first one's trains for all."""

    def noise(ledger: Ledger) -> float:
        return ledger.workspace.checkpoint.release.partition.secured.logit_noise

    name, materials = stage.stage.name, dict[float, Materials]()
    for ledger in ledgers:  # first, since this process may need a device that a worker will take
        if noise(ledger) not in materials and ledger.pending(name, black_box=False):
            supplier = Supplier(ledger.workspace)
            supplier.load(stage)
            materials[noise(ledger)] = supplier.materials(stage)
            ledger.workspace.oracle.unload()
    jobs: list[Job] = []
    baselines: dict[float, list[Job]] = {}
    for ledger in ledgers:
        jobs += Dispatch(ledger.workspace, stage).start(ledger.pending(name, black_box=True))
        dispatch = Dispatch(ledger.workspace, stage, materials.get(noise(ledger)))
        started = dispatch.start(ledger.pending(name, black_box=False), baselines.get(noise(ledger), ()))
        baselines.setdefault(noise(ledger), [job for job in started if not job.attack])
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
