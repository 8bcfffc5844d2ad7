"""A linear axis with round ends, for plots in the terminal and on the page."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

_NARROWEST = 0.02  # of the values' size, so that a flat line is drawn flat
_SLACK = 1e-4  # of a step, for rounding errors


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    step: float

    @classmethod
    def over(cls, values: Iterable[float], ticks: int = 5) -> Self:
        known = list(values) or [0.0]
        low, high = min(known), max(known)
        size = max(abs(low), abs(high))
        high = max(high, low + (_NARROWEST * size if size > 1e-12 else 1))
        rough = high / ticks - low / ticks
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(size * power for size in (1, 2, 2.5, 5, 10) if size * power >= rough * (1 - _SLACK))
        return cls(low, high, step)

    def rounded(self) -> "Scale":
        """Widened to the nearest ticks."""
        first, last = math.floor(self.low / self.step), math.ceil(self.high / self.step)
        return Scale(first * self.step, last * self.step, self.step)

    @property
    def ticks(self) -> list[float]:
        first, last = (self.low / self.step - _SLACK, self.high / self.step + _SLACK)
        return [number * self.step for number in range(math.ceil(first), math.floor(last) + 1)]

    def label(self, value: float) -> str:
        """With digits enough to tell one tick from the next."""
        digits = math.floor(math.log10(max(abs(self.low), abs(self.high)))) - math.floor(
            math.log10(self.step)
        )
        return f"{value:.{max(3, digits + 2)}g}"

    def share(self, value: float) -> float:
        """How far along the axis `value` lies, from 0 to 1."""
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))
