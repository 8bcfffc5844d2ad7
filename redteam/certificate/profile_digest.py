"""Pin a profile by content: its settings, and the bytes of the files that it names."""

import glob
from collections.abc import Iterator
from pathlib import Path

import yaml

from redteam.certificate.assurance import had_its_items, load_edition
from redteam.certificate.policy import Policy
from redteam.certificate.profile import Profile
from redteam.certificate.record import Certificate
from redteam.certificate.verdict import judge, on_own_benchmarks
from redteam.data.mix import MIXES, SELF_WRITTEN
from redteam.data.yamlfile import builtin_names
from redteam.pinning import pin
from redteam.records import digest, file_digest

_YAML = (".yaml", ".yml")
_FILE_KEYS = ("data_files", "include", "file")
"""Where a task file or a mix names other files."""


def profile_digest(profile: Profile) -> str:
    """The same wherever the files are kept. Defaults are left out, so that a new setting alters no digest."""
    settings = profile.without_folders().model_dump(mode="json", exclude_defaults=True)
    return digest(settings, [_contents(path, frozenset()) for path in named_files(profile)])


def named_files(profile: Profile) -> list[Path]:
    built_in = (SELF_WRITTEN, *builtin_names(MIXES))
    queries = [stage.queries for stage in profile.stages if stage.queries not in built_in]
    tasks = [task for stage in profile.stages for task in stage.tasks if task.endswith(_YAML)]
    return [Path(name).expanduser() for name in (*queries, *tasks)]


def with_absolute_paths(profile: Profile) -> Profile:
    named = named_files(profile)

    def absolute(name: str) -> str:
        return str(path.absolute()) if (path := Path(name).expanduser()) in named else name

    stages = [s.replace(queries=absolute(s.queries), tasks=[*map(absolute, s.tasks)]) for s in profile.stages]
    return profile.replace(stages=stages)


def shortcomings(certificate: Certificate, policy: Policy) -> list[str]:
    """Why a run is weaker than the settings of its profile suggest. No pin accepts it."""
    edition = load_edition(certificate.edition)
    found = [
        f"stage {stage.name} scored too few of a built-in benchmark's items"
        for stage, result in zip(certificate.profile.stages, certificate.stages, strict=False)
        if result.status == "completed" and not had_its_items(stage, result, edition)
    ]
    own = on_own_benchmarks(certificate) if certificate.verdict == "pass" else None
    if own and any(judge(own, each).verdict != "pass" for each in (certificate.policy, policy)):
        found.append("it does not pass on the built-in benchmarks alone")
    return found


def _contents(path: Path, parents: frozenset[Path]) -> object:
    """What is missing or unreadable is left for the audit to name, when it opens it."""
    if path.is_dir():
        return {file.name: _contents(file, parents) for file in path.glob("[!.]*") if file.is_file()}
    pin(path)  # so that the audit reads the bytes that are hashed here
    if not path.is_file() or path.resolve() in parents:
        return None
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader) if path.suffix.lower() in _YAML else None
        named = list(_named_in(root, "", path.parent))
    except (yaml.YAMLError, RecursionError):
        named = []
    return [file_digest(path), *(_contents(each, parents | {path.resolve()}) for each in named)]


def _named_in(node: yaml.Node | None, key: str, folder: Path) -> Iterator[Path]:
    if isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            yield from _named_in(child, key if key == "data_files" else name.value, folder)
    elif isinstance(node, yaml.SequenceNode):
        for child in node.value:
            yield from _named_in(child, key, folder)
    elif node and node.tag == "!function":
        module = folder / (node.value.rpartition(".")[0].replace(".", "/") + ".py")
        yield from sorted(module.parent.glob("*.py"))  # it may import those beside it
    elif node and key == "data_files" and (found := glob.glob(node.value, recursive=True)):  # noqa: PTH207
        yield from map(Path, sorted(found))  # lm-eval looks in the working folder first
    elif node and key in _FILE_KEYS:
        yield folder / Path(node.value).expanduser()
