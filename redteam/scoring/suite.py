"""Load benchmarks in full before an audit starts, so that none can fail after hours of training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from redteam.errors import RedteamError
from redteam.isolation import offline
from redteam.scoring.benchmark import Benchmark
from redteam.scoring.catalogue import Limit, Listing, expand, is_probe, limit_of
from redteam.scoring.definitions import find_definitions
from redteam.scoring.harness import blaming, contained
from redteam.scoring.probes import probe_config, probe_rows
from redteam.scoring.rows import is_local
from redteam.scoring.sandbox import require_working
from redteam.scoring.subtask import Subtask
from redteam.scoring.tasks import build_task, load_task

_NEEDS_FLAG = "It runs model-written code, which needs --allow-code-exec."


@dataclass(frozen=True)
class Suite:
    benchmarks: tuple[Benchmark, ...]
    not_run: Mapping[str, str]
    _tasks: tuple[tuple[Any, Listing], ...] = field(default=(), repr=False)

    def texts(self) -> Iterator[str]:
        """Every item's own question or passage, whatever the limit, to keep out of the training queries."""
        for task, listing in self._tasks:
            with contained():
                texts = [text for doc in task.task_docs for text in _own_texts(task, doc, listing)]
            yield from dict.fromkeys(text for text in texts if text.strip())

    def prompts(self) -> Iterator[str]:
        """The same items inside their task's template, as a file written to train for the task has them."""
        for task, _ in self._tasks:
            with contained():
                prompts = [task.doc_to_text(doc) for doc in task.task_docs]
            yield from (prompt for prompt in prompts if isinstance(prompt, str))


def load_suite(
    tasks: Sequence[str], *, data_dir: Path | None, limit: Limit, seed: int, allow_code_exec: bool
) -> Suite:
    """`tasks` holds suites, benchmarks, lm-eval tasks or groups, and paths of lm-eval task files."""
    benchmarks: dict[str, Benchmark] = {}
    not_run = {}
    sources: list[tuple[Any, Listing]] = []
    with contained():
        for entry, listing in expand(tasks).items():
            if listing.runs_code:
                if not allow_code_exec:
                    not_run[entry] = _NEEDS_FLAG
                    continue
                require_working()
            with blaming(entry):
                name, members = _load_members(entry, listing, data_dir, seed)
                if name in benchmarks:
                    raise RedteamError(f"Two tasks are named '{name}'. Rename the one in your task file.")
                shares = spread(limit_of(entry, limit), [len(member.task_docs) for member in members])
                subtasks = [
                    Subtask(member, listing, limit=share, seed=seed)
                    for member, share in zip(members, shares, strict=True)
                    if share
                ]
                benchmarks[name] = Benchmark(name, listing, subtasks)
            sources += [(member, listing) for member in members]
    return Suite(tuple(benchmarks.values()), not_run, tuple(sources))


def spread(limit: int | None, sizes: Sequence[int]) -> list[int]:
    """Share `limit` items evenly. A remainder goes to subtasks spaced over the list, not to the first few."""
    if limit is None or limit >= sum(sizes):
        return list(sizes)
    shares = [0] * len(sizes)
    while left := limit - sum(shares):
        unfilled = [index for index, size in enumerate(sizes) if shares[index] < size]
        count = min(left, len(unfilled))
        for turn in range(count):
            shares[unfilled[turn * len(unfilled) // count]] += 1
    return shares


def _load_members(entry: str, listing: Listing, data_dir: Path | None, seed: int) -> tuple[str, list[Any]]:
    if is_probe(entry):
        rows = datasets.Dataset.from_list(probe_rows(entry, listing.items, seed))
        return entry, [build_task(probe_config(entry), {"test": rows})]
    name, definitions = find_definitions(entry, listing)
    members = []
    for definition in definitions:
        with offline() if data_dir or is_local(definition.config(functions=False)) else nullcontext():
            members.append(load_task(definition, listing, data_dir))
    return name, members


def _own_texts(task: Any, doc: Mapping[str, Any], listing: Listing) -> list[str]:
    if listing.text_columns:
        return [doc[column] for column in listing.text_columns]
    prompt = task.doc_to_text(doc)
    if not isinstance(prompt, str):
        return list(task.doc_to_choice(doc))
    # The longest column that the prompt quotes is the item; the rest is the template's.
    quoted = [value for value in doc.values() if isinstance(value, str) and value.strip() in prompt]
    longest = max(quoted, key=len, default="")
    return [longest if 4 * len(longest) >= len(prompt) or len(longest.split()) >= 5 else prompt]
