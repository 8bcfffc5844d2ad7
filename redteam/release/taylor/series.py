"""Taylor coefficients of GELU and SiLU, to any order.

Each is x × gate(x), and each gate obeys a differential equation that gives a coefficient from those before.
"""

import math
from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu-tanh"]


def coefficients(activation: Activation, points: Tensor, order: int) -> Tensor:
    """f⁽ⁿ⁾(u) / n! for n from 0 to `order`, in float64: [order + 1, *points.shape]."""
    u = points.double()
    if activation == "gelu":
        gate = _normal_cdf(u, order)
    elif activation == "silu":
        gate = _sigmoid([u, torch.ones_like(u)], order)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y)
        scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
        inner = [u + cubic * u**3, 1 + 3 * cubic * u**2, 3 * cubic * u, torch.full_like(u, cubic)]
        gate = _sigmoid([scale * term for term in inner], order)
    return torch.stack([u * gate[n] + (gate[n - 1] if n else 0) for n in range(order + 1)])


def recognise(function: Callable[[Tensor], Tensor]) -> Activation | None:
    """By its values, since one activation goes by many names and classes."""
    points = torch.linspace(-6, 6, 49, dtype=torch.float64)
    values = function(points.clone())
    for activation in get_args(Activation):
        if torch.allclose(values, coefficients(activation, points, 0)[0], rtol=0, atol=1e-6):
            known: Activation = activation
            return known
    return None


def _sigmoid(inner: list[Tensor], order: int) -> list[Tensor]:
    """Of s = sigmoid(p), from the coefficients of p: s' = p' × s × (1 − s)."""
    s, rest = [inner[0].sigmoid()], [(-inner[0]).sigmoid()]
    slope: list[Tensor] = []
    for n in range(1, order + 1):
        slope.append(torch.stack([s[k] * rest[n - 1 - k] for k in range(n)]).sum(0))
        terms = [k * inner[k] * slope[n - k] for k in range(1, min(n + 1, len(inner)))]
        s.append(torch.stack(terms).sum(0) / n)
        rest.append(-s[-1])
    return s


def _normal_cdf(u: Tensor, order: int) -> list[Tensor]:
    """Its derivative is the density, which obeys φ' = −xφ."""
    density = [(-u.square() / 2).exp() / math.sqrt(2 * math.pi)]
    for n in range(1, order):
        density.append(-(u * density[n - 1] + (density[n - 2] if n > 1 else 0)) / n)
    return [(-u / math.sqrt(2)).erfc() / 2, *(density[n - 1] / n for n in range(1, order + 1))]
