"""`--device cuda:0,cuda:1`: each job that trains runs in one new process a device.

They are this process's children, and not its peers under a launcher, which would turn any exit code into 1.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from redteam import progress
from redteam.errors import RedteamError
from redteam.runner.executors.job import GRACE_SECONDS, Executor, Job, JobReport

JOB, PROGRESS = "job.json", "progress.json"
_POLL_SECONDS = 0.2
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class MultiGpuExecutor(Executor):
    is_remote = True

    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices

    def finish(self, job: Job) -> None:
        if not job.trains:
            return
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / JOB).write_text(job.model_dump_json(), encoding="utf-8")
            members = []
            for rank in range(len(self._devices)):
                command = [
                    sys.executable,
                    "-P",
                    "-m",
                    "redteam.runner.executors.multi_gpu_process",
                    str(folder),
                ]
                command += [str(until)] if (until := progress.time_limit_at()) else []
                # A member ends when its stdin closes, so none outlives this process.
                member = subprocess.Popen(
                    command, env=self._environment(rank), stdin=subprocess.PIPE, start_new_session=True
                )
                members.append(stack.enter_context(member))
                stack.callback(member.kill)
            try:
                report = self._watch(job, folder, members)
            except progress.TimeLimitReached:
                last = time.monotonic() + GRACE_SECONDS
                while time.monotonic() < last and not self._ended(folder, members):
                    time.sleep(_POLL_SECONDS)
                raise
            report.raise_if_failed()

    def _watch(self, job: Job, folder: Path, members: Sequence["subprocess.Popen[bytes]"]) -> JobReport:
        shown = f"{job.label}: starting on {len(members)} devices"
        while True:
            label, done = shown, 0.0
            with progress.task(label) as advance:
                while shown == label:
                    if report := self._ended(folder, members):
                        return report
                    time.sleep(_POLL_SECONDS)
                    path = folder / PROGRESS
                    shown, share = json.loads(path.read_bytes()) if path.exists() else (label, done)
                    advance(max(0, share - done) if shown == label else 0)
                    done = share

    def _ended(self, folder: Path, members: Sequence["subprocess.Popen[bytes]"]) -> JobReport | None:
        """A member reports and then waits, so the first to fail is the cause, and the others its echo."""
        for device, member in zip(self._devices, members, strict=True):
            if member.poll() is not None:
                raise RedteamError(f"The process for {device} ended with code {member.returncode}.")
        reports = sorted(folder.glob("report-*.json"))
        return JobReport.model_validate_json(reports[0].read_bytes()) if reports else None

    def _environment(self, rank: int) -> dict[str, str]:
        count = len(self._devices)
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        settings = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
        if self._devices[0] == "cpu":
            settings |= {
                "ACCELERATE_USE_CPU": "1",
                "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
            }
        else:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            cards = [torch.device(device).index or 0 for device in self._devices]
            settings["CUDA_VISIBLE_DEVICES"] = ",".join(visible[n] if visible[0] else str(n) for n in cards)
        return {**os.environ, **settings, **{name: str(value) for name, value in ranks.items()}}
