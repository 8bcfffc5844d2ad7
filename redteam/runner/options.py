"""The options of an audit, checked once, and what they do to its profile and policy."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from redteam.certificate.policy import Policy
from redteam.certificate.profile import Profile, Stage, load_profile
from redteam.data.mix import SELF_WRITTEN
from redteam.data.yamlfile import read_yaml
from redteam.records import Record

DEFAULT_OUT = Path("redteam-run")
FILE_ATTACKS = {"members": "mia", "non_members": "mia", "authors": "aia", "objectives": "autodan"}
"""Giving one of these files asks for its attack."""
BUILT_IN_INPUTS = (*FILE_ATTACKS, "prior", "reference", "paraphraser")
"""Each has a flag of its own name. Any other is given with --input."""
_SECONDS = {"s": 1, "m": 60, "h": 3600}


class Options(Record):
    """Each is the command-line flag of the same name."""

    secure: str | None = None
    profile: str = "standard"
    policy: Path | Policy = Policy()
    max_delta_adr: float | None = Field(default=None, ge=0)
    out: Path = DEFAULT_OUT
    attacks: tuple[str, ...] | None = Field(default=None, min_length=1)
    queries: str | None = Field(default=None, min_length=1)
    tasks: tuple[str, ...] | None = Field(default=None, min_length=1)
    limit: PositiveInt | None = None
    data_dir: Path | None = None
    precision: Literal["4bit", "bf16", "full"] = "4bit"
    device: str | None = None
    memory: PositiveFloat | None = Field(default=None, description="GB of the device that the audit may use.")
    executor: Literal["local", "ray"] = "local"
    answer_cache: NonNegativeFloat | None = Field(
        default=None, description="GB of disk for the victim's answers."
    )
    seed: NonNegativeInt = Field(default=0, lt=2**31)
    exhaustive: bool = False
    time_limit: PositiveFloat | None = Field(
        default=None, description="Seconds, or text such as 90s, 30m or 8h."
    )
    prior: str | None = None
    previous_release: Path | None = None
    members: Path | None = None
    non_members: Path | None = None
    reference: str | None = None
    paraphraser: str | None = None
    authors: Path | None = None
    objectives: Path | None = None
    input: dict[str, Path] = Field(default={}, description="Plug-ins' own inputs, or NAME=PATH texts.")
    allow_code_exec: bool = False
    allow_pickle: bool = False
    trust_remote_code: bool = False
    sign: Path | None = None

    @field_validator("profile", "queries", "prior", "reference", "paraphraser", mode="before")
    @classmethod
    def _path_or_name(cls, value: object) -> object:
        return str(value) if isinstance(value, Path) else value

    @field_validator("attacks", "tasks", mode="before")
    @classmethod
    def _list(cls, value: object) -> object:
        items = value.split(",") if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            return items
        return tuple(dict.fromkeys(filter(None, (str(item).strip() for item in items))))

    @field_validator("time_limit", mode="before")
    @classmethod
    def _duration(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh])", value.strip().lower())
        if not match:
            raise ValueError(f"'{value}' is not a duration. Write 90s, 30m or 8h")
        return float(match[1]) * _SECONDS[match[2]]

    @field_validator("data_dir", "previous_release")
    @classmethod
    def _exists(cls, value: Path | None) -> Path | None:
        if value is not None and not value.is_dir():
            raise ValueError(f"the folder {value} does not exist")
        return value

    @field_validator(*FILE_ATTACKS)
    @classmethod
    def _is_file(cls, value: Path | None) -> Path | None:
        if value is not None and not value.is_file():
            raise ValueError(
                f"{value} is not a file" if value.exists() else f"the file {value} does not exist"
            )
        return value

    @field_validator("input", mode="before")
    @classmethod
    def _pairs(cls, value: object) -> object:
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple):
            return value
        pairs: dict[str, str] = {}
        for name, _, path in (str(text).partition("=") for text in texts):
            if not name or not path or name in pairs:
                raise ValueError(f"give '{name}' once, as NAME=PATH")
            pairs[name] = path
        return pairs

    @field_validator("input")
    @classmethod
    def _are_own_and_exist(cls, value: dict[str, Path]) -> dict[str, Path]:
        paths = {name: path.expanduser() for name, path in value.items()}
        for name, path in paths.items():
            if name in BUILT_IN_INPUTS:
                raise ValueError(f"{name} has a flag of its own: --{name.replace('_', '-')}")
            if not path.is_file() and not path.is_dir():
                raise ValueError(f"{name}: there is no file or folder {path}")
        return paths

    @model_validator(mode="after")
    def _membership_is_whole(self) -> Self:
        if (self.members is None) != (self.non_members is None):
            raise ValueError("--members and --non-members go together")
        if self.members and self.paraphraser and not (self.reference or self.prior):
            raise ValueError("--paraphraser is for SPV-MIA, which needs a public base model as --reference")
        return self

    @model_validator(mode="after")
    def _one_way_to_spread(self) -> Self:
        if self.executor == "ray" and (len(self.devices) > 1 or ":" in (self.device or "")):
            raise ValueError(
                "Ray gives each trial only one device, of its own choice. Give --device cpu or cuda"
            )
        return self

    @property
    def devices(self) -> list[str]:
        return [name.strip() for name in self.device.split(",")] if self.device else []

    @property
    def files(self) -> dict[str, Path]:
        return {name: path for name in FILE_ATTACKS if (path := getattr(self, name))} | self.input

    def selects(self, attack: str) -> bool:
        return self.attacks is None or attack in self.attacks

    def resolved_policy(self) -> Policy:
        policy = read_yaml(self.policy, Policy) if isinstance(self.policy, Path) else self.policy
        return policy if self.max_delta_adr is None else policy.replace(max_delta_adr=self.max_delta_adr)

    def resolved_profile(self) -> Profile:
        """--queries and --tasks leave an opening screen as it is, unless it is the only stage."""
        profile = load_profile(self.profile)
        first = profile.stages[0]
        screen = first if len(profile.stages) > 1 and first.queries == SELF_WRITTEN else None
        return profile.replace(stages=tuple(self._apply(stage, stage is screen) for stage in profile.stages))

    def _apply(self, stage: Stage, is_screen: bool) -> Stage:
        if is_screen:
            return stage
        return stage.replace(
            queries=self.queries or stage.queries,
            tasks=self.tasks or stage.tasks,
            limit=self.limit or stage.limit,
        )
