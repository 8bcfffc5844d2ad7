"""Find lm-eval's definition of a benchmark: one task, or the subtasks of a group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.tasks
import yaml
from lm_eval.config.group import GroupConfig
from lm_eval.tasks._yaml_loader import load_yaml

from redteam.errors import RedteamError, unknown
from redteam.pinning import pin
from redteam.scoring.catalogue import SUITES, Listing, listed

STOCK = Path(lm_eval.tasks.__file__).parent
_manager = cache(lm_eval.tasks.TaskManager)  # it parses every task's file, so listed benchmarks do without it


@dataclass(frozen=True)
class Definition:
    name: str
    path: Path | None
    folder: Path  # where its rows are, under a data folder's `benchmarks`
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def config(self, *, functions: bool) -> dict[str, Any]:
        """Resolving `!function` imports the task's Python, which for some tasks downloads or runs code."""
        return {**(_read(self.path, functions) if self.path else {}), **self.overrides}


def find_definitions(task: str, listing: Listing) -> tuple[str, list[Definition]]:
    """The benchmark's name and its tasks."""
    if listing.definition:
        paths = sorted(STOCK.glob(listing.definition))
        if not paths:
            raise RedteamError(f"This lm-eval has no tasks/{listing.definition}. Install lm-eval 0.4.13.")
        if len(paths) == 1:
            return task, [Definition(task, paths[0], Path(task))]
        subtasks = {path.stem.removeprefix(f"{task}_"): path for path in paths}
        return task, [Definition(f"{task}_{sub}", path, Path(task, sub)) for sub, path in subtasks.items()]
    if task.endswith((".yaml", ".yml")):
        return _from_file(Path(task).expanduser())
    if task not in _manager().task_index:
        raise unknown("task", task, [*SUITES, *listed(), *_manager().all_tasks])
    return task, list({found.name: found for found in _members(task, {})}.values())


def _from_file(path: Path) -> tuple[str, list[Definition]]:
    if not path.is_file():
        raise RedteamError(f"The task file {path} does not exist.")
    pin(path)
    name = _read(path, functions=False).get("task")
    if not isinstance(name, str) or not name or Path(name).name != name or name == "..":
        raise RedteamError(f"{path} must define one task, with a plain name under `task`.")
    return name, [Definition(name, path, Path(name))]


def _members(member: str | Mapping[str, Any], overrides: Mapping[str, Any]) -> Iterator[Definition]:
    """Flatten groups and tags, passing a group's settings down as lm-eval does."""
    inline = {"task": member} if isinstance(member, str) else dict(member)
    name = inline.get("group") or inline["task"]
    entry = _manager().task_index.get(name)
    if "group" in inline or name in _manager().all_groups:
        group = {**(entry.cfg if entry else {}), **({} if isinstance(member, str) else inline)}
        children = group["task"] if isinstance(group["task"], list) else entry.cfg["task"]
        own = {setting.name for setting in fields(GroupConfig)}
        passed = {key: value for key, value in group.items() if key not in own}
        for child in children:
            yield from _members(child, {**passed, **overrides})
        return
    overrides = {**overrides, **{key: value for key, value in inline.items() if key != "task"}}
    if name in _manager().all_tags:
        for child in sorted(entry.tags):
            yield from _members(child, overrides)
    else:
        yield Definition(name, entry.yaml_path if entry else None, Path(name), {**overrides, "task": name})


def _read(path: Path, functions: bool) -> dict[str, Any]:
    try:
        config: dict[str, Any] = load_yaml(path, resolve_func=functions)
    except (yaml.YAMLError, OSError, ValueError, ImportError, AttributeError) as error:
        raise RedteamError(f"{path} is not a usable lm-eval task: {error}") from error
    return config
