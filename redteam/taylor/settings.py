"""A conversion's settings, which are the flags of `redteam partition`, and the record of what it cost."""

import math
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from redteam.flags import Flags, flag
from redteam.records import Record
from redteam.release.partition import Partition
from redteam.release.taylor.scheme import MAX_ORDER

MIN_TOKENS = 64
_COLUMNS = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*(%?)")
MAX_PERPLEXITY_RISE = 0.02
MAX_KL = math.log1p(MAX_PERPLEXITY_RISE)
"""The same rise, as it would show on the model's own text."""


class Settings(Flags):
    order: int = Field(default=8, ge=0, le=MAX_ORDER)
    """End the series at this power."""
    columns: Annotated[str, flag("N|N%", coerce_numbers_to_str=True)] = "10%"
    """Convert this many of each MLP's columns, as a count or as a share such as 25% or 0.25."""
    layers: Annotated[str | None, flag("SPEC")] = None
    """Convert these layers, as in 0-4,7 or top:8. The default is all that can be converted."""
    clamp: bool = True
    """Keep each unit within the range that calibration saw."""
    calibration: Annotated[Path | None, flag("FILE")] = None
    """Calibrate on this text or these queries. By default, the model writes some."""
    calibration_tokens: int = Field(default=8192, ge=MIN_TOKENS)
    """Calibrate on this many tokens."""
    held_out: Annotated[Path | None, flag("FILE")] = None
    """Measure quality on this text. By default, the model writes some."""
    held_out_tokens: int = Field(default=2048, ge=MIN_TOKENS)
    """Measure quality on this many tokens."""
    device: Annotated[str | None, flag("D", "Run on cpu, cuda or cuda:N.")] = None
    seed: int = Field(default=0, ge=0, description="Write or sample the text with this seed.")

    @field_validator("columns")
    @classmethod
    def _count_or_share(cls, columns: str) -> str:
        _amount(columns)
        return columns

    def column_count(self, units: int) -> int:
        amount = _amount(self.columns)
        return math.ceil(amount * units) if isinstance(amount, Fraction) else amount


def _amount(columns: str) -> int | Fraction:
    if match := _COLUMNS.fullmatch(columns.strip()):
        if match[0].isdecimal() and int(match[0]):
            return int(match[0])
        if 0 < (share := Fraction(match[1]) / (100 if match[2] else 1)) <= 1:
            return share
    raise ValueError(f"'{columns}' is neither a count, such as 300, nor a share up to 100%, such as 25%")


class OrderQuality(Record):
    order: int
    kl: float | None
    """From the original model, in nats a token. None, like `perplexity`, where the series overflowed."""
    perplexity: float | None
    reading_slowdown: float
    """Time over the original model's, for whole rows at once."""
    writing_slowdown: float
    """The same, for one token after another."""


class Quality(Record):
    tokens: int
    perplexity: float
    """The original model's."""
    orders: tuple[OrderQuality, ...]
    """Ascending. The last is the release's."""

    def rise(self, order: OrderQuality) -> float | None:
        return None if order.perplexity is None else order.perplexity / self.perplexity - 1

    @property
    def has_dropped(self) -> bool:
        kl, rise = self.orders[-1].kl, self.rise(self.orders[-1])
        return kl is None or rise is None or kl > MAX_KL or rise > MAX_PERPLEXITY_RISE


class Conversion(Record):
    partition: Partition
    units: int
    """The columns of the converted layers, plain ones included."""
    calibration_tokens: int
    calibration_file: str | None
    """None where the model wrote the text."""
    held_out_file: str | None
    quality: Quality
