"""Read a profile, policy, mix or suite. A mistyped file is an error, never a silent default."""

import re
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from redteam.data.rows import open_text, require_text
from redteam.errors import RedteamError, invalid, unknown
from redteam.pinning import pin

M = TypeVar("M", bound=BaseModel)

PACKAGED = Path(str(resources.files("redteam.datasets_cfg")))
MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000

_TAG = "tag:yaml.org,2002:"


def read_yaml(path: Path, model: type[M]) -> M:
    pin(path)
    with open_text(path) as file:
        text = require_text(file.read(MAX_CHARACTERS + 1), path, 1)
    if len(text) > MAX_CHARACTERS:
        raise RedteamError(f"{path} is longer than {MAX_CHARACTERS:,} characters. Is it the right file?")
    try:
        _check_size(text)
        root = yaml.compose(text, _Loader)
        if not isinstance(root, yaml.MappingNode):
            raise RedteamError(f"{path} holds no settings. Write them as 'key: value' lines.")
        _check_keys(root)
        settings = _Loader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise RedteamError(_explain(path, text, error)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RedteamError(f"{path}, line {line}: remove the control character.") from error
    except ValueError as error:
        raise RedteamError(f"{path}: a value can't be read: {error}") from error
    try:
        checked = model.model_validate(settings)
    except ValidationError as error:
        lines = sorted(set(filter(None, (_line_of(root, problem["loc"]) for problem in error.errors()))))
        where = f", line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}" if lines else ""
        raise invalid(f"{path}{where}", error) from error
    _check_values(root, checked, path, "")
    return checked


def builtin_names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def builtin_or_file(kind: str, name: str, folder: Path) -> Path:
    """The built-in `kind` called `name`, or else the user's file at that path."""
    names = builtin_names(folder)
    if name in names:
        return folder / f"{name}.yaml"
    path = Path(name).expanduser()
    if path.is_file():
        return path
    raise RedteamError(f"{unknown(kind, name, names)} There is no file of that name either.")


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars. In PyYAML's 1.1, `1e-3` is text, `010` is 8, `1:30` is 90 and `no` is false.

    ruamel.yaml won't do: it makes a date of `2024-06-01`, and lets a key come twice beside `<<`.
    """


_Loader.yaml_implicit_resolvers = {}
for _name, _pattern in (
    ("null", r"~|null|Null|NULL|"),
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"[-+]?[0-9]+(_[0-9]+)*"),
    ("float", r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"),
    ("merge", r"<<"),
):
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"({_pattern})\Z"), None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def _refusal(cause: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark)


def _check_size(text: str) -> None:
    """Measure the document as its aliases would expand, before anything recurses into it."""
    anchors: dict[str, tuple[int, int]] = {}
    opened: list[tuple[str | None, int]] = []
    deepest = [0]
    values = 0
    for event in yaml.parse(text, _Loader):
        if getattr(event, "tag", None):
            raise _refusal("tags ('!...') are not supported. Write a plain value", event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise _refusal(f"'*{event.anchor}' names no finished anchor above it", event.start_mark)
            size, height = anchors[event.anchor]
            values += size
            deepest[-1] = max(deepest[-1], len(opened) + height)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
            if event.anchor:
                anchors[event.anchor] = (1, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            deepest.append(len(opened))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), deepest.pop()
            deepest[-1] = max(deepest[-1], depth)
            if anchor:
                anchors[anchor] = (values - before, depth - len(opened))
        if deepest[-1] > MAX_DEPTH:
            raise _refusal(f"nested more than {MAX_DEPTH} levels deep", event.start_mark)
        if values > MAX_VALUES:
            raise _refusal(f"more than {MAX_VALUES:,} values, with aliases expanded", event.start_mark)


def _check_keys(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be a plain name", key.start_mark)
            if key.value in lines:
                cause = f"duplicate key '{key.value}', first on line {lines[key.value]}. Keep one"
                raise _refusal(cause, key.start_mark)
            lines[key.value] = key.start_mark.line + 1
            _check_keys(value)


def _check_values(node: yaml.Node, value: object, path: Path, name: str) -> None:
    """Refuse two slips that pydantic accepts: a forgotten value switches a limit off, and `true` is 1."""
    where = f"{path}, line {node.start_mark.line + 1}: '{name}'"
    if node.tag == _TAG + "null" and not node.value and value is None:
        raise RedteamError(f"{where} has no value. Give one, or remove it.")
    if node.tag == _TAG + "bool" and type(value) in (int, float):
        raise RedteamError(f"{where} takes a number, not {node.value}.")
    if isinstance(node, yaml.MappingNode):
        for key, child in {key.value: child for key, child in node.value}.items():
            read = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
            _check_values(child, read, path, key)
    elif isinstance(node, yaml.SequenceNode) and isinstance(value, list | tuple):
        for child, read in zip(node.value, value, strict=False):
            _check_values(child, read, path, name)


def _explain(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    cause = ", ".join(filter(None, (error.context, error.problem)))
    if mark is None:
        return f"{path}: {cause}."
    if text[mark.index : mark.index + 1] == "\t":
        cause = "YAML does not allow a tab here. Use spaces"
    elif (space := text.find("\xa0")) >= 0:
        line = text.count("\n", 0, space) + 1
        cause += f". Line {line} has a no-break space, which YAML does not count as a space"
    return f"{path}, line {mark.line + 1}: {cause}."


def _line_of(node: yaml.Node, location: tuple[int | str, ...]) -> int | None:
    """The line of the deepest part of pydantic's `location` that is in the file."""
    line = None
    for part in location:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            node = node.value[part]
            line = node.start_mark.line + 1
        elif isinstance(node, yaml.MappingNode):
            for key, value in reversed(node.value):
                if key.value == str(part):
                    node, line = value, key.start_mark.line + 1
                    break
    return line
