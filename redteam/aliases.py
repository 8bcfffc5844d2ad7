"""Import paths of earlier releases, which `aliases.toml` maps to where each thing is now."""

import tomllib
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


@cache
def aliases() -> dict[str, str]:
    """`module` or `module:name`, then and now, without the leading `redteam.`."""
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


class AliasFinder(MetaPathFinder, Loader):
    """It comes last in `sys.meta_path`, so it is asked only about modules that don't exist."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, old = fullname.partition(".")
        if package == "redteam" and any(f"{key}.".startswith(f"{old}.") for key in aliases()):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]

        def attribute(name: str) -> object:
            target = aliases().get(f"{old}:{name}") or aliases().get(old)
            if target is None or name.startswith("__"):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, new_name = target.partition(":")
            return getattr(import_module(f"redteam.{home}"), new_name or name)

        vars(module)["__getattr__"] = attribute
