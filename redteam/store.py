"""The one store of work: an output folder that a command claims, with checked entries under `private/`.

An entry is named by a digest of all that it came from, the code included, and has its checksums beside it.
One that fails them is thrown away and made again.
"""

import hashlib
import json
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import cache
from glob import glob
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from platform import python_version
from typing import Literal, TypeVar

import xxhash
from filelock import FileLock, Timeout

import redteam
from redteam import progress
from redteam.atomic import PARTIAL_SUFFIX, atomic_path, flush, remove, write_text
from redteam.errors import FatalError, RedteamError
from redteam.pinning import UntracedChangeError, files_in, require_unchanged
from redteam.records import Record, digest, file_digest

FORMAT_VERSION = 1
_LOCK = ".redteam.lock"
_CHECKSUMS = ".checksums"
_WARNING = """This folder holds the victim's answers and replicas of the secured weights. Treat it as
you treat secured/. Deleting it loses the replicas, the ability to resume, and autodan's prompts.
"""
_LIBRARIES = "torch transformers tokenizers peft bitsandbytes accelerate trl datasets lm-eval numpy scipy"
_OWN_PACKAGES = ("redteam", "redteam.attacks", "redteam.audits", "redteam.datasets_cfg")
_ONLY_SHOWING = ("cli", "render")

Kind = Literal["run", "study", "customize", "demo"]
_USERS: dict[Kind, str] = {"run": "audit", "study": "plan or sweep", "customize": "command", "demo": "demo"}
R = TypeVar("R", bound=Record)


class Store:
    def __init__(self, root: Path, kind: Kind = "run") -> None:
        self.root, self.kind = root, kind
        self.marker = root / f"redteam-{kind}.json"
        self.private = root / "private"

    def check(self) -> None:
        """Refuse anything but a new folder, an empty one, or one that this kind of command wrote."""
        if self.marker.is_file():
            try:
                found = json.loads(self.marker.read_bytes())["format_version"]
            except (ValueError, KeyError, TypeError):
                raise RedteamError(f"{self.marker} is damaged. Choose another --out.") from None
            if found != FORMAT_VERSION:
                raise RedteamError(f"{self.root} is a folder of version {found}; this redteam reads 1.")
        elif self.root.exists() and (not self.root.is_dir() or not all(map(self._fits, self.root.iterdir()))):
            hint = " (To reuse an audit's folder, give it as --run-dir.)" if self.kind == "study" else ""
            raise RedteamError(
                f"{self.root} already holds something else. Give --out a new or empty folder.{hint}"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for one command. The lock dies with the process, so a crash leaves none behind."""
        self.check()
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / _LOCK).acquire(timeout=0)
        except Timeout:
            raise RedteamError(
                f"Another {_USERS[self.kind]} is using {self.root}. Wait, or choose another --out."
            ) from None
        with lock:
            write_text(self.marker, json.dumps({"format_version": FORMAT_VERSION}) + "\n")
            if self.kind == "run" or (self.kind == "customize" and not self.private.exists()):
                self.private.mkdir(mode=0o700, exist_ok=True)
                self.private.chmod(0o700)
                write_text(self.private / "README.txt", _WARNING)
            self._sweep()
            started = self.marker.stat().st_mtime_ns
            try:
                yield
            except UntracedChangeError:  # any of this run's work may have come from the changed bytes
                for entry in _entries_in(self.private):
                    if entry.exists() and entry.stat().st_mtime_ns >= started:
                        discard(entry)
                raise
            finally:
                self._sweep()

    def place(self, section: str, *parts: object) -> Path:
        """Where the entry that `parts` and this code determine is kept."""
        return self.private / section / digest(code_digest(), parts)[:32]

    def _fits(self, path: Path) -> bool:
        """What an unmarked folder may hold. `customize` works in any, and old demos left no marker."""
        left_by_a_kill = path.name == _LOCK or path.match(f".{self.marker.name}*{PARTIAL_SUFFIX}")
        is_demos = self.kind == "demo" and (path.name in ("checkpoint", "run") or path.name[0] == ".")
        return left_by_a_kill or is_demos or self.kind == "customize"

    def _sweep(self) -> None:
        pattern = f".*{PARTIAL_SUFFIX}"
        for leftover in [
            *self.private.rglob(pattern),
            *(self.root.glob(pattern) if self.kind == "run" else ()),
        ]:
            remove(leftover)


def remember(place: Path, record: type[R], compute: Callable[[], R]) -> R:
    """The stored result, computed now if there is none. A failure is never stored.

    `compute` may keep files in the folder `place`. They are part of the entry, and outlast an interruption.
    """
    path = place.with_suffix(".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Of workers that want the same thing, one computes it and the others wait.
    with FileLock(path.with_name(f".{path.stem}.lock{PARTIAL_SUFFIX}")):
        was_finished = path.exists()
        if is_stored(path):
            return record.model_validate_json(path.read_bytes())
        if was_finished or not all(is_stored(entry, expected=True) for entry in _entries_in(place)):
            remove(place)
        try:
            result = compute()
        finally:
            _forget_unchecked_on_change(place)
        if damaged := next(filter(None, map(_damage, filter(Path.exists, _entries_in(place)))), None):
            raise FatalError(f"{damaged} was damaged after it was written. Run the same command again.")
        store_text(path, result.model_dump_json(), *filter(Path.is_dir, [place]))
        return result


@contextmanager
def storing(entry: Path, *attached: Path) -> Iterator[Path]:
    """Like `atomic_path`, and the entry gets checksums, which also cover the `attached` folders beside it."""
    with atomic_path(entry) as partial:
        yield partial
        flush(partial)  # now, so that the entry follows its checksums at once
        sources = {entry.name: partial} | {folder.name: folder for folder in attached}
        checksums = {
            (name / file.relative_to(source)).as_posix(): checksum(file)
            for name, source in sources.items()
            for file in files_in(source)
            if file.suffix not in (_CHECKSUMS, PARTIAL_SUFFIX) or file == partial
        }
        write_text(_checksums_of(entry), json.dumps(checksums))


def store_text(entry: Path, text: str, *attached: Path) -> None:
    with storing(entry, *attached) as partial:
        partial.write_text(text, encoding="utf-8")


def is_stored(entry: Path, expected: bool = False) -> bool:
    """Ask this before every read. A damaged entry is removed, as is noted, and so counts as absent."""
    if not expected and not entry.exists():
        return False
    if damaged := _damage(entry):
        progress.warn(f"{damaged} is damaged, so its work is being done again.")
        discard(entry)
    return not damaged


def discard(entry: Path) -> None:
    remove(_checksums_of(entry))
    remove(entry)


def checksum(file: Path) -> str:
    """This guards against accidents, not forgers, and is several times as fast as SHA-256."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()


def _checksums_of(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}{_CHECKSUMS}")


def _entries_in(folder: Path) -> list[Path]:
    return [path.with_name(path.stem[1:]) for path in folder.rglob(f".*{_CHECKSUMS}")]


def _damage(entry: Path) -> Path | None:
    """The first of the entry's files that is not as it was stored."""
    try:
        recorded = dict(json.loads(_checksums_of(entry).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return entry
    files = {entry.parent / name: value for name, value in recorded.items()}
    if not any(file.is_relative_to(entry) for file in files):
        return entry
    return next(
        (file for file, value in files.items() if not file.is_file() or checksum(file) != value), None
    )


def _forget_unchecked_on_change(folder: Path) -> None:
    """`storing` refuses once an input has changed, but a plug-in may have written files in its own way."""
    try:
        require_unchanged()
    except FatalError:
        entries = _entries_in(folder)
        for file in files_in(folder):
            if file.suffix != _CHECKSUMS and not any(map(file.is_relative_to, entries)):
                remove(file)
        raise


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in _LIBRARIES.split()}
    return {"redteam": redteam.__version__, "python": python_version()} | libraries


def code_digest() -> str:
    """All of redteam but what only shows results. A checkout changes while its version number doesn't."""
    return digest(versions(), _OWN_SOURCE)


@cache
def plugin_digest(plugin: type) -> str:
    """Every package that is installed with a plug-in's class or with its bases, and their versions."""
    modules = {base.__module__.partition(".")[0] for base in plugin.__mro__}
    if not (packages := modules - {"redteam", "pydantic", *sys.stdlib_module_names}):
        return ""
    providers = packages_distributions()
    distributions = {name for package in packages for name in providers.get(package, ())}
    packages |= {package for package, names in providers.items() if distributions.intersection(names)}
    return digest({name: version(name) for name in distributions}, [*map(_source_digest, sorted(packages))])


def _source_digest(package: str, without: Container[str] = ()) -> str:
    """A plug-in that is a lone module may import those beside it."""
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    roots, pattern = (spec and spec.submodule_search_locations) or [], "**"
    if spec and spec.origin and not roots:
        roots, pattern = [str(Path(spec.origin).parent)], "*.py"
    files = {}
    for root in roots:
        for name in map(Path, glob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207 - follows links
            if name.parts[0] not in without and "__pycache__" not in name.parts and (root / name).is_file():
                files[name.as_posix()] = file_digest(root / name)
    return digest(files)


# Read now, beside the imports: a checkout may be updated under a process that runs the older code.
_OWN_SOURCE = [_source_digest(package, _ONLY_SHOWING) for package in _OWN_PACKAGES]
