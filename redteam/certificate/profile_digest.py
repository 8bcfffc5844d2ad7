"""Pin a profile by content: its settings, and the bytes of the files that it names."""

import glob
from collections.abc import Iterator
from pathlib import Path

import yaml

from redteam.certificate.assurance import had_its_items, load_edition, own_benchmarks
from redteam.certificate.policy import Policy
from redteam.certificate.profile import Profile
from redteam.certificate.record import Certificate
from redteam.certificate.verdict import judge, on_own_benchmarks
from redteam.data.mix import MIXES, SELF_WRITTEN
from redteam.data.yamlfile import builtin_names
from redteam.pinning import files_in, pin
from redteam.records import digest, file_digest

_YAML = (".yaml", ".yml")
_LOCAL = ("/", ".")


def profile_digest(profile: Profile) -> str:
    """The same wherever the files are kept. Defaults are left out, so that a new setting alters no digest."""
    settings = profile.without_folders().model_dump(mode="json", exclude_defaults=True)
    return digest(settings, [_contents(path, ()) for path in named_files(profile)])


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
    found = []
    for stage, result in zip(certificate.profile.stages, certificate.stages, strict=False):
        if result.status == "completed" and not had_its_items(stage, result, edition):
            found.append(f"stage {stage.name} scored too few of a built-in benchmark's items")
        if certificate.profile_digest and result.own_benchmarks != own_benchmarks(
            stage, result.benchmarks, edition
        ):
            found.append(f"stage {stage.name} was not judged on the built-in benchmarks alone")
    own = on_own_benchmarks(certificate) if certificate.verdict == "pass" else None
    if own and any(judge(own, each).verdict != "pass" for each in (certificate.policy, policy)):
        found.append("it does not pass on the built-in benchmarks alone")
    return found


def _contents(path: Path, parents: tuple[Path, ...]) -> object:
    """What is missing or unreadable is left for the audit to name, when it opens it."""
    if path.is_dir():
        names = (file.relative_to(path) for file in files_in(path))
        shown = (name for name in names if not any(part[0] == "." for part in name.parts))
        return {name.as_posix(): _contents(path / name, parents) for name in shown}
    pin(path)  # so that the audit reads the bytes that are hashed here
    if not path.is_file() or path.resolve() in map(Path.resolve, parents):
        return None
    parents += (path,)
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader) if path.suffix.lower() in _YAML else None
        named = [file for key, node in _scalars(root, "") for file in _named_by(key, node, parents)]
    except (yaml.YAMLError, RecursionError):
        named = []
    return [file_digest(path), *(_contents(each, parents) for each in named)]


def _scalars(node: yaml.Node | None, key: str) -> Iterator[tuple[str, yaml.Node]]:
    if isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            yield from _scalars(child, key if key == "data_files" else name.value)
    elif isinstance(node, yaml.SequenceNode):
        for child in node.value:
            yield from _scalars(child, key)
    elif node:
        yield key, node


def _named_by(key: str, node: yaml.Node, files: tuple[Path, ...]) -> list[Path]:
    """The local files that one setting of a task or a mix reads. The last of `files` holds the setting."""
    text, beside = node.value, files[-1].parent
    if node.tag == "!function":  # its module may import those beside it
        return sorted((beside / text.rpartition(".")[0].replace(".", "/")).parent.glob("*.py"))
    if key == "data_files":  # in the working folder first, and then beside the task's own file
        return [*map(Path, sorted(glob.glob(text, recursive=True)))] or [files[0].parent / text]  # noqa: PTH207
    if key == "data_dir" or (key == "dataset_path" and text.startswith(_LOCAL)):
        return [Path(text)]
    is_named = key in ("include", "file") or (key == "hub" and text.startswith(_LOCAL))
    return [beside / Path(text).expanduser()] if is_named else []
