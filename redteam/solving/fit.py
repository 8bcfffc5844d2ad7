"""How well a solution gives the victim's logits, allowing for their rounding and noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCE = 0.02


class Fit(NamedTuple):
    error: float
    """Relative to the spread of each position's logits, with the victim's own noise taken out."""
    holds: bool
    """Whether it is within the tolerance, beside what rounding and noise explain."""


def measure_fit(given: Tensor, true: Tensor, noise: float, absorbed: float = 0, inherited: float = 0) -> Fit:
    """Compare [positions, vocabulary] logits, of which `true` has noise of variance `noise`.

    `absorbed` is the share of that noise that `given` was free to follow, and `inherited` the variance that
    the noise in its own queries left in it.
    """
    spread, residual = (each.var(1).mean().item() for each in (true, true - given))
    if not (math.isfinite(residual) and 0 < spread < math.inf):
        return Fit(1.0, False)
    # Never below what is expected: taking out the noise can leave nothing by chance.
    excess = max(residual - noise * max(1 - absorbed, 0), inherited)
    spread = max(spread - noise, excess, 1e-30)
    chance = 4 * noise * math.sqrt(5 / true.numel())  # four standard errors of a Laplace sample's variance
    rounded = rounding(true, noise) ** 2 * true.square().mean().item()
    allowed = TOLERANCE**2 * spread + rounded + chance + 2 * inherited
    return Fit(math.sqrt(excess / spread), excess <= allowed)


def rounding(logits: Tensor, noise: float) -> float:
    """The precision of the narrowest type that holds these logits. Noise hides it, so assume the worst."""
    types = (torch.bfloat16, torch.float16)
    narrowest = next((t for t in types if noise or logits.to(t).float().equal(logits)), torch.float32)
    return torch.finfo(narrowest).eps
