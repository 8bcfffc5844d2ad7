"""What pinning inputs and checking stored work cost: in the demo's audit, and for layers that stream.

    python -m benchmarks.checks

The checks are timed inside one audit, since two runs of it differ by more than the checks take.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

import redteam.runner.audit
from redteam import atomic, pinning, store
from redteam.cli.app import run
from redteam.inference.loading import load_model
from redteam.release.checkpoint import Checkpoint, open_checkpoint

CHECKS = (
    *(pinning.pin, pinning.pin_listing, pinning.require_unchanged, pinning.require_same),
    *(store.checksum, store.is_stored, atomic.flush, atomic.write_text),
)
PASSES, ROUNDS = 32, 5


class Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start, self._depth = time.perf_counter(), self._depth + 1
            try:
                return function(*arguments, **keywords)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.perf_counter() - start

        return timed


def demo(out: Path) -> None:
    watch = Stopwatch()
    for module in [module for name, module in sys.modules.items() if name.startswith(f"{redteam.__name__}.")]:
        for name, value in list(vars(module).items()):
            if any(value is check for check in CHECKS):
                setattr(module, name, watch.around(value))
    Checkpoint.require_as_identified = watch.around(Checkpoint.require_as_identified)
    start = time.perf_counter()
    assert run(["demo", "--out", str(out)]) == 0
    total = time.perf_counter() - start
    print(f"demo: {total:.0f} s, of which checks {watch.seconds:.1f} s ({watch.seconds / total:.2%})")


@torch.no_grad()
def streaming(folder: Path) -> None:
    """One token a pass, with every layer read from disk: the case in which reading weighs most."""
    times: dict[bool, list[float]] = {False: [], True: []}
    for is_pinned in (False, True) * ROUNDS:
        with pinning.pinned_inputs() if is_pinned else nullcontext():
            checkpoint = open_checkpoint(folder)
            architecture, weights = checkpoint.release.architecture, checkpoint.weights
            model = load_model(architecture, weights, torch.device("cpu"), torch.float32, resident_layers=0)
            start = time.perf_counter()
            for _ in range(PASSES):
                model(torch.tensor([[5]]))
            times[is_pinned].append((time.perf_counter() - start) / PASSES)
    print(
        f"a streamed pass: {min(times[False]) * 1e3:.0f} ms, and {min(times[True]) * 1e3:.0f} ms when pinned"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        demo(Path(scratch))
        streaming(Path(scratch, "checkpoint"))
