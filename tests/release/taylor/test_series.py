import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from redteam.attacks.taylor_inversion import invert
from torch.nn import functional
from transformers.activations import ACT2FN

from redteam.release.taylor.series import coefficients, recognise
from redteam.release.taylor.tensors import Expansion

FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu-tanh": partial(functional.gelu, approximate="tanh"),
}


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_coefficients_are_autograd_s_derivatives(activation):
    points = torch.linspace(-5, 5, 21, dtype=torch.float64, requires_grad=True)
    derivative = FUNCTIONS[activation](points)
    for n, term in enumerate(coefficients(activation, points.detach(), 5)):
        torch.testing.assert_close(term, derivative.detach() / math.factorial(n), atol=1e-10, rtol=0)
        (derivative,) = torch.autograd.grad(derivative.sum(), points, create_graph=True)


@pytest.mark.parametrize("activation", FUNCTIONS)
@settings(max_examples=20)
@given(point=st.floats(-30, 30), offset=st.floats(-0.8, 0.8))
def test_the_longest_series_converges(activation, point, offset):
    terms = coefficients(activation, torch.tensor(point, dtype=torch.float64), 32)
    exact = FUNCTIONS[activation](torch.tensor(point + offset, dtype=torch.float64))
    assert abs(sum(term * offset**n for n, term in enumerate(terms)) - exact) < 1e-9


def test_activations_are_known_by_their_values():
    expected = {"swish": "silu", "gelu": "gelu", "gelu_new": "gelu-tanh", "gelu_fast": "gelu-tanh"}
    expected |= {"relu": None, "mish": None, "quick_gelu": None}
    assert {name: recognise(ACT2FN[name]) for name in expected} == expected


def expansion_at(activation, points, order):
    weight = torch.randn(len(points), 8, generator=torch.Generator().manual_seed(0))
    theta = (coefficients(activation, points, order)[..., None] * weight).float()
    centre = torch.zeros(len(points))
    return weight, Expansion(torch.arange(len(points)), centre, theta, weight[:0], torch.zeros(1), None)


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("order", [2, 3, 8, 16])
def test_inversion_finds_every_point_and_column(activation, order):
    points = torch.cat([torch.linspace(-8, 8, 161), torch.tensor([15.0, 40.0])])
    weight, expansion = expansion_at(activation, points, order)
    found = invert(activation, expansion)
    torch.testing.assert_close(found.bias, points, atol=1e-3, rtol=0)
    assert ((found.weight - weight).norm(dim=1) / weight.norm(dim=1)).max() < 1e-2
    assert found.residual < 1e-6


def test_a_unit_whose_terms_underflow_comes_back_silent():
    _, expansion = expansion_at("gelu-tanh", torch.tensor([-30.0, -11.5, 1.0]), 8)
    found = invert("gelu-tanh", expansion)
    assert not found.weight[0].any()
    assert found.weight.isfinite().all()
    assert found.residual < 1e-6


def test_terms_that_are_no_series_leave_a_residual():
    _, expansion = expansion_at("silu", torch.linspace(-2, 2, 9), 8)
    assert invert("silu", expansion._replace(theta=expansion.theta.flip(0))).residual > 0.1
