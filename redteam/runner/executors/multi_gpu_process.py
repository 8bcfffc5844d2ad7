"""The process of one device among several. Rank 0 does the job, and the others share its batches."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import check_cuda_p2p_ib_support

from redteam import progress
from redteam.atomic import write_text
from redteam.errors import first_line
from redteam.runner.executors.job import Job, JobReport
from redteam.runner.executors.multi_gpu import JOB, PROGRESS
from redteam.runner.executors.worker import WorkerObserver, opened, work
from redteam.training.data_parallel import DataParallel
from redteam.training.step import Stepper

_PATIENCE = timedelta(days=7)  # the others wait while the leader scores; the audit notices if one dies
_REPORT_SECONDS = 0.5


class _Relay(WorkerObserver):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._next = path, 0.0

    @contextmanager
    def task(self, label: str) -> Iterator[progress.Advance]:
        done = 0.0

        def advance(share: float) -> None:
            nonlocal done
            done += share
            if time.monotonic() >= self._next:
                write_text(self._path, json.dumps([label, done]))
                self._next = time.monotonic() + _REPORT_SECONDS

        yield advance


def _take_part(folder: Path, rank: int, until: float | None) -> JobReport:
    job = Job.model_validate_json((folder / JOB).read_bytes())
    is_cuda = job.hardware.is_cuda
    if is_cuda and not check_cuda_p2p_ib_support():
        os.environ |= {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    torch.distributed.init_process_group(
        "nccl" if is_cuda else "gloo",
        init_method=(folder / "meeting").as_uri(),
        rank=rank,
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=_PATIENCE,
    )
    team, device = DataParallel(PartialState(cpu=not is_cuda)), f"cuda:{rank}" if is_cuda else "cpu"
    if team.size != torch.distributed.get_world_size():
        return JobReport(cause="accelerate did not join the devices' processes.", is_fatal=True)
    if rank:
        with opened(job, device) as (_, workspace, _):
            team.follow(workspace.oracle, Stepper)
    with team.leading():
        return work(job, device, until, _Relay(folder / PROGRESS))


def _end_with_the_audit() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(folder: Path, until: float | None = None) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the audit's stdout may hold JSON
    watcher = threading.Thread(target=_end_with_the_audit)
    watcher.start()
    try:
        report = _take_part(folder, int(os.environ["RANK"]), until)
    except BaseException as error:  # a panic in a Rust library is no Exception
        report = JobReport(cause=f"{type(error).__name__}: {first_line(error)}")
    write_text(folder / f"report-{time.time_ns()}.json", report.model_dump_json())
    watcher.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(float, sys.argv[2:]))
