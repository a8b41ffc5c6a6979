"""Divergence.f and Divergence.f_star, against their definitions."""

import math

import mpmath as mp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import literal
from fgan_ops import get_divergence
from support import LE_CAM, WITH_RATIO

DIVERGENCES = [*WITH_RATIO, "alpha:1e-9", "alpha:0.9999999"]


def wide(x):
    return torch.tensor(x, dtype=torch.float64)


@pytest.mark.parametrize("name", DIVERGENCES)
@given(v=st.floats(-8, 8))
def test_values_property(name, v):
    loss, u = get_divergence(name), math.exp(v)
    with mp.workdps(60):
        f, _, f_star = literal.definitions(name)
        t = float(mp.diff(f, mp.mpf(u)))
        expected = float(f(mp.mpf(u))), float(f_star(mp.mpf(t)))
    assert loss.f(wide(u)).item() == pytest.approx(expected[0], rel=1e-12, abs=1e-14)
    # The conjugate's slope is u, which magnifies the rounding of t.
    assert loss.f_star(wide(t)).item() == pytest.approx(expected[1], rel=1e-12, abs=1e-14 * (1 + u))


@pytest.mark.parametrize("name", DIVERGENCES)
def test_derivatives(name):
    loss = get_divergence(name)
    for function, x in [(loss.f, wide([0.2, 1, 3])), (loss.f_star, wide([-0.4, -0.1]))]:
        assert gradcheck(function, x.requires_grad_(), check_forward_ad=True)
        assert gradgradcheck(function, x)


@pytest.mark.parametrize("name", [*DIVERGENCES[:-2], "total_variation"])
def test_f_at_zero_is_its_limit(name):
    limit = float(literal.definitions(name)[0](mp.mpf(10) ** -1000))
    expected = math.inf if limit > 1000 else limit
    assert get_divergence(name).f(torch.zeros(())).item() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("name", "edge", "at_the_edge"),
    [
        ("reverse_kl", 0, math.inf),
        ("neyman", 1, 2),
        ("hellinger", 1, math.inf),
        ("js", math.log(2), math.inf),
        ("gan", 0, math.inf),
        ("total_variation", 0.5, 0.5),
        ("total_variation", -0.5, -0.5),
        ("weighted_js:0.3", -0.3 * math.log(0.3), math.inf),
        ("alpha:-1", 0.5, 1),
        ("alpha:0", 1, math.inf),
        ("alpha:0.5", 2, math.inf),
    ],
)
def test_f_star_is_infinite_outside_its_domain(name, edge, at_the_edge):
    step = math.copysign(1e-6, edge)
    t = wide([edge - step, edge, edge + step, 1e30 * step]).requires_grad_()
    y = get_divergence(name).f_star(t)
    assert y[0].isfinite()
    assert y[1:].tolist() == [at_the_edge, math.inf, math.inf]
    assert torch.autograd.grad(y[0], t)[0][2:].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("formula", "at_zero", "at_two"),
    [
        ("f:u*log(u)", 0, 2 * math.log(2)),
        ("f:-log(u)", math.inf, -math.log(2)),
        ("f:1-u^0.01", 1, 1 - 2**0.01),
        ("f:exp(1/u-1)-1", math.inf, math.expm1(-0.5)),
        ("f:u^20-sqrt(1)", -1, 2**20 - 1),
        (LE_CAM, 1, 1 / 3),
    ],
)
def test_a_formulas_f_is_as_written(formula, at_zero, at_two):
    assert get_divergence(formula).f(wide([0, 2])).tolist() == pytest.approx([at_zero, at_two])


@pytest.mark.parametrize(
    ("name", "which"), [("hinge", "f"), ("lsgan", "f"), ("wgan", "f_star"), (LE_CAM, "f_star")]
)
def test_a_missing_function_is_named(name, which):
    with pytest.raises(ValueError, match=f"has no {which}$"):
        getattr(get_divergence(name), which)(torch.ones(1))
