"""The options of `plan` and `sweep` that an audit doesn't have, checked before any slow work."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, Self, TypeVar

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from redteam.data.mix import SELF_WRITTEN
from redteam.errors import RedteamError
from redteam.records import Record
from redteam.release.spec import names_solid
from redteam.runner.options import Options
from redteam.solid.results import Sampling

SweepKind = Literal["placement", "size", "schemes"]

_TRUST = ("allow_pickle", "trust_remote_code")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?b")
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


class PlanSettings(Record):
    confirm: bool = False
    full_curve: bool = False
    max_secured: PositiveInt | None = Field(default=None, description="Bytes, or text such as 500MB.")
    also: str | None = Field(default=None, description="A SPEC that is secured beside the bottom layers.")

    @field_validator("also")
    @classmethod
    def _not_solid(cls, value: str | None) -> str | None:
        if value and names_solid(value):
            raise ValueError("`solid` is a set of bottom layers, and those are what the search chooses")
        return value

    @field_validator("max_secured", mode="before")
    @classmethod
    def _size(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        match = _SIZE.fullmatch(value.strip().lower())
        if not match:
            raise ValueError(f"'{value}' is not a size. Write 500MB, 1.5GB or 2GiB")
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        return round(float(match[1]) * (1024 if match[3] else 1000) ** power)


class SweepSettings(Record):
    kind: SweepKind | None = None
    window: Literal[1, 2] | None = None
    layers: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)
    secure: tuple[str, ...] | None = Field(default=None, min_length=1)
    scheme: tuple[str, ...] | None = Field(default=None, min_length=1)
    customize: str | None = Field(default=None, min_length=1, description="A domain's name or YAML file.")
    tuning: dict[str, object] = Field(default={}, description="Options of `customize`, or KEY=VALUE texts.")

    @field_validator("tuning", mode="before")
    @classmethod
    def _pairs(cls, value: object) -> object:
        if not isinstance(value, list | tuple):
            return value
        if wrong := [text for text in value if "=" not in text]:
            raise ValueError(f"'{wrong[0]}' has no value. Write KEY=VALUE, as in rows=200")
        pairs = (text.partition("=") for text in value)
        return {key.strip(" -").replace("-", "_"): setting for key, _, setting in pairs}

    @field_validator("layers", mode="before")
    @classmethod
    def _ranges(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        layers: list[int] = []
        for term in value.split(","):
            match = _RANGE.fullmatch(term.strip())
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise ValueError(f"'{term}' is neither a layer nor a rising range. Write 0-3,8,16")
            layers += range(int(match[1]), int(match[2] or match[1]) + 1)
        return layers

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(kinds := self._kinds()) > 1:
            raise ValueError(
                f"these options ask for different sweeps ({' and '.join(kinds)}). --window and --layers "
                "belong to placement, --secure to size, and --scheme to schemes"
            )
        return self

    @property
    def chosen_kind(self) -> SweepKind:
        return next(iter(self._kinds()), "placement")

    def _kinds(self) -> list[SweepKind]:
        given: dict[SweepKind, object] = {
            "placement": self.window or self.layers,
            "size": self.secure,
            "schemes": self.scheme,
        }
        return [kind for kind, value in given.items() if value or kind == self.kind]


S = TypeVar("S", bound=Record)


@dataclass(frozen=True)
class Request(Generic[S]):
    settings: S
    sampling: Sampling
    auditing: Options
    """Its `out` is the run folder that the audits share."""
    out: Path


def plan_request(options: Mapping[str, object]) -> Request[PlanSettings]:
    request = _request(PlanSettings, {"out": "redteam-plan", **options})
    used = {*PlanSettings.model_fields, *Sampling.model_fields, "device", "memory", *_TRUST} - {"also"}
    if not request.settings.confirm and (idle := [name for name in options if name not in used]):
        raise RedteamError(f"--{idle[0].replace('_', '-')} is for the audits of --confirm, so add that.")
    return request


def sweep_request(options: Mapping[str, object]) -> Request[SweepSettings]:
    # An audit that stopped at its first FAIL would leave each point with a different set of attacks.
    return _request(SweepSettings, {"out": "redteam-sweep", **options, "exhaustive": True})


def _request(kind: type[S], options: dict[str, object]) -> Request[S]:
    def taken(*names: str) -> dict[str, object]:
        return {name: options.pop(name) for name in names if name in options}

    settings = kind.checked("Options", **taken(*kind.model_fields))
    if "secure" in options:
        raise RedteamError("`plan` chooses what is secured. To secure more beside it, give `also`.")
    if unused := [name for name in ("previous_release", "sign") if name in options]:
        raise RedteamError(f"`{unused[0]}` is for the audit of the partition that you release.")
    out, own = Path(str(options.pop("out"))), taken("samples", "max_tokens", "epsilon")
    defaults = {"profile": "quick", "out": options.pop("run_dir", out / "run")}
    auditing = Options.checked("Options", **defaults | options)
    shared = {
        "queries": auditing.queries or SELF_WRITTEN,
        "seed": auditing.seed,
        "data_dir": auditing.data_dir,
    }
    return Request(settings, Sampling.checked("Options", **own, **shared), auditing, out)
