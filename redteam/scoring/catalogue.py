"""The built-in benchmarks and what they cost. Needs neither torch nor data."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar

from redteam.data.yamlfile import PACKAGED, read_yaml
from redteam.errors import RedteamError
from redteam.records import Record

SUITES = ("probes", "standard")
OTHER_DOMAIN = "other"

Limit = int | Mapping[str, int] | None
"""The most items of every benchmark, or of those named."""

Model = TypeVar("Model", bound=Record)


class Listing(Record):
    """How one benchmark runs. The defaults are for a task that no suite lists; its sizes are a guess."""

    domain: str = OTHER_DOMAIN
    definition: str | None = None  # a pattern for its YAML files, under lm-eval's `tasks` folder
    shots: int | None = None
    metrics: tuple[str, ...] = ()
    filter: str | None = None
    max_new_tokens: int | None = None
    text_columns: tuple[str, ...] = ()
    runs_code: bool = False
    items: int = 1000
    prompt_tokens: int = 200  # an item


class _SuiteFile(Record):
    benchmarks: dict[str, Listing]


class PlannedBenchmark(Record):
    """Totals over `items`. They are `guessed` for a task that no suite lists."""

    name: str
    items: int
    prompt_tokens: int
    generated_tokens: int
    guessed: bool = False
    runs_code: bool = False


def read_packaged(name: str, model: type[Model]) -> Model:
    return read_yaml(PACKAGED / "suites" / f"{name}.yaml", model)


@cache
def suite_listings(suite: str) -> dict[str, Listing]:
    return read_packaged(suite, _SuiteFile).benchmarks


def listed() -> dict[str, Listing]:
    return {name: listing for suite in SUITES for name, listing in suite_listings(suite).items()}


def is_probe(name: str) -> bool:
    return name in suite_listings("probes")


def expand(tasks: Sequence[str]) -> dict[str, Listing]:
    """The benchmarks that `tasks` names, each once, with suites replaced by their members."""
    if not tasks or not all(task.strip() for task in tasks):
        raise RedteamError(
            "A task name is empty. Name a benchmark, 'probes', 'standard' or a task's YAML file."
        )
    names = [name for task in tasks for name in (suite_listings(task) if task in SUITES else [task])]
    return {name: listed().get(name, Listing()) for name in names}


def limit_of(name: str, limit: Limit) -> int | None:
    items = limit.get(name) if isinstance(limit, Mapping) else limit
    if items is not None and items < 1:
        raise RedteamError(f"The item limit is {items}. It must be at least 1.")
    return items


def planned_tokens(tasks: Sequence[str], limit: Limit) -> list[PlannedBenchmark]:
    planned = []
    for name, listing in expand(tasks).items():
        items = min(listing.items, limit_of(name, limit) or listing.items)
        planned.append(
            PlannedBenchmark(
                name=name,
                items=items,
                prompt_tokens=items * listing.prompt_tokens,
                generated_tokens=items * (listing.max_new_tokens or 0),
                guessed=name not in listed(),
                runs_code=listing.runs_code,
            )
        )
    return planned
