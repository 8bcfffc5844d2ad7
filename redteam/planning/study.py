"""What `plan` and `sweep` share: one model, its sample, and work that is stored to resume from."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from redteam import progress
from redteam.errors import RedteamError
from redteam.execution.choice import executor_for
from redteam.execution.job import Executor
from redteam.planning.audits import Audits
from redteam.planning.gauge import Gauge
from redteam.planning.output import retire
from redteam.planning.results import Curve, SecuredSet
from redteam.planning.sample import Sample, draw_sample
from redteam.planning.settings import Request
from redteam.planning.solid import measure_curve
from redteam.records import Record
from redteam.release.checkpoint import Checkpoint, open_checkpoint
from redteam.release.identity import Identity
from redteam.release.manifest import MANIFEST
from redteam.release.shards import write_shards
from redteam.runner.profile import SELF_WRITTEN
from redteam.runner.setup import Setup
from redteam.scoring.suite import load_suite
from redteam.store import Store, is_stored, remember, storing
from redteam.taylor.scheme import config_under

R = TypeVar("R", bound=Record)


def open_model(model: str | Path) -> Checkpoint:
    """A hub id, a Hugging Face folder or a partitioned one, whose partition is then ignored."""
    is_partitioned = (Path(model).expanduser() / MANIFEST).exists()
    return open_checkpoint(model, None if is_partitioned else "all")


def secured_set(checkpoint: Checkpoint) -> SecuredSet:
    partition = checkpoint.release.partition
    parameters = partition.secured_parameters
    return SecuredSet(
        spec=partition.spec, parameters=parameters, bytes=parameters * checkpoint.dtype.itemsize
    )


class Study:
    def __init__(self, model: str | Path, request: Request[Any], observer: progress.Observer) -> None:
        """Checks the input, and writes nothing."""
        sampling, options, out = request.sampling, request.auditing, request.out
        Store(out, "study").check()
        if out.resolve().is_relative_to(options.out.resolve()):
            raise RedteamError(f"--out {out} is inside --run-dir {options.out}. Give each its own folder.")
        self.sampling, self.setup, self.out = sampling, Setup.of(options), out
        self.checkpoint = open_model(model)
        self.setup.require_out_of(self.checkpoint.public_folder)
        if out.resolve().is_relative_to(self.checkpoint.public_folder.resolve()):
            raise RedteamError(f"--out {out} is inside {model}, which ships. Put it elsewhere.")
        self.audits = Audits(self.setup, observer)
        self.run = Store(options.out)
        self.executor = Executor()
        self._model = model

    @contextmanager
    def opened(self, name: str) -> Iterator[Path]:
        """Hold the output folder, and give the folder for these results."""
        options, first = self.setup.options, self.setup.profile.stages[0]
        # The first audit would find a mistake in the benchmarks, but only after slow work.
        load_suite(
            first.tasks,
            data_dir=options.data_dir,
            limit=first.limit,
            seed=options.seed,
            allow_code_exec=options.allow_code_exec,
        )
        with executor_for(options) as self.executor, Store(self.out, "study").claimed():
            if not self.run.private.is_dir():
                with self.run.claimed():  # only to lay it out: each audit takes the lock for itself
                    pass
            self.sample  # noqa: B018 - a bad query file must not retire the last results
            retire(self.out / name)
            yield self.out / name

    @cached_property
    def identity(self) -> Identity:
        return self.checkpoint.identify()

    @cached_property
    def sample(self) -> Sample:
        def draw() -> Sample:
            return draw_sample(self.checkpoint, self.sampling, self.setup.hardware)

        # A file is read anew each time, since only its content can show that it is unchanged.
        is_stored = self.sampling.queries == SELF_WRITTEN
        return self.remember(Sample, self.sampling, draw) if is_stored else draw()

    def place(self, section: str, *parts: object) -> Path:
        machine = self.setup.hardware
        victim = (self.identity.model_digest, machine.torch_device.type, machine.native_bf16)
        return self.run.place(section, parts, victim)

    def remember(self, record: type[R], subject: object, compute: Callable[[], R]) -> R:
        return remember(self.place("planning", record.__name__, subject), record, compute)

    def gauged(self, record: type[R], subject: object, measure: Callable[[Gauge], R]) -> R:
        """The model is loaded only if there is work to do, and let go before the next audit."""
        sample, hardware = self.sample, self.setup.hardware
        try:
            return self.remember(
                record, (subject, sample.rows), lambda: measure(Gauge(self.checkpoint, sample, hardware))
            )
        finally:
            hardware.free_cached_memory()

    def curve(self, beyond: set[int]) -> Curve:
        epsilon = self.sampling.epsilon
        return self.gauged(Curve, (epsilon, sorted(beyond)), lambda g: measure_curve(g, epsilon, beyond))

    @cached_property
    def whole_model(self) -> str | Path:
        """A partitioned folder takes no other SPEC, so its two sides are joined among the private files."""
        checkpoint = self.checkpoint
        if not checkpoint.is_partitioned:
            return self._model
        joined = self.run.place("models", self.identity.model_digest) / checkpoint.name
        if not is_stored(joined):
            with storing(joined) as partial:
                partial.mkdir()
                write_shards(partial, {source.stored.name: source.stored for source in checkpoint.sources})
                for path in checkpoint.descriptive_files:
                    shutil.copyfile(path, partial / path.name)
                config = partial / "config.json"
                config.write_bytes(config_under(config, None))  # as it was before any TaylorMLP conversion
        return joined
