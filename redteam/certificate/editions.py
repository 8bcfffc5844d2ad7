"""Editions of the built-in profiles. Each is frozen, so a later change alters no certificate's assurance."""

from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from pathlib import Path

from redteam.certificate.profile import Stage
from redteam.data.yamlfile import builtin_names, read_yaml
from redteam.errors import RedteamError
from redteam.records import Record

FOLDER = Path(str(files("redteam.audits"))) / "editions"


class Benchmark(Record):
    items: int
    scores: tuple[str, ...] = ()
    """The names that it is recorded under, where it has several metrics."""
    runs_code: bool = False


class Edition(Record):
    profiles: dict[str, tuple[str, ...]]
    """The names of each one's stages."""
    stages: tuple[Stage, ...]
    optional_attacks: tuple[str, ...]
    """A level doesn't need these, as the verdict asks for each where it matters."""
    suites: dict[str, dict[str, Benchmark]]

    def stages_of(self, profile: str) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.name in self.profiles[profile])

    def benchmarks(self, tasks: Iterable[str]) -> dict[str, Benchmark]:
        """The built-in ones that `tasks` names, by themselves or by their suite."""
        return {
            name: benchmark
            for task in tasks
            for suite, members in self.suites.items()
            for name, benchmark in members.items()
            if task in (suite, name)
        }


def latest_edition() -> int:
    return max(map(int, builtin_names(FOLDER)))


def load_edition(number: int) -> Edition:
    if number > (latest := latest_edition()):
        raise RedteamError(
            f"The certificate is of edition {number} of the built-in profiles, and this redteam knows "
            f"editions up to {latest}. Install a later one."
        )
    return _read(FOLDER / f"{number}.yaml")


@cache
def _read(path: Path) -> Edition:
    return read_yaml(path, Edition)
