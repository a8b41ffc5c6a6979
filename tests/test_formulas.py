"""The user's own f, against sympy's derivatives in mpmath."""

import math
import pickle

import mpmath as mp
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fgan_ops
from fgan_ops import conjugate_loss, generator_loss, get_divergence
from support import LE_CAM, kernel_derivatives, run_python, value_and_gradients

FORMULAS = [
    "(u-1)^2/(u+1)",
    "u*log(u)",
    "-log(u)",
    "u*log(u) - (u+1)*log((1+u)/2)",
    "sqrt(1+u^2) - (1+u)/sqrt(2)",
    "sqrt(0.01+(u-1)^2) - 0.1",
    "exp(u-1) - u",
    "exp(1/u-1) - 1",
    "u**20 + u**-20 - 2",
    "u^u - 1",
    "(u-1)^2/(u+1e10)",
    "1e25*(1-u^0.01)",
]


def exact(formula, logits):
    """a, a', b and b' at each logit."""
    u = sympy.Symbol("u", positive=True)
    f = sympy.sympify(formula, {"u": u}, rational=True)
    functions = sympy.lambdify(u, [f, f.diff(u), f.diff(u, 2)], "mpmath")
    rows = []
    with mp.workprec(1200):
        at_one, slope_at_one, _ = functions(mp.mpf(1))
        for ratio in map(mp.exp, logits):
            value, slope, curvature = functions(ratio)
            b = ratio * slope - value + at_one - slope_at_one
            rows.append([slope - slope_at_one, ratio * curvature, b, ratio**2 * curvature])
    return torch.tensor([[float(y) for y in row] for row in rows], dtype=torch.float64).T


def found(name, v):
    return [y for role in ("activation", "conjugate") for y in kernel_derivatives(name, role, v, 1)]


def check_bounds(formula, v, device):
    expected = exact(formula, v.tolist())
    for dtype, unit in [(torch.float32, 16 * 2**-23), (torch.float64, 1e-11)]:
        info = torch.finfo(dtype)
        y = torch.stack(found(f"f:{formula}", v.to(device, dtype))).cpu().double()
        truth = expected.clamp(-info.max, info.max)
        allowed = unit * (1 + v.abs()) * truth.abs() + info.tiny
        error = ((y.clamp(-info.max, info.max) - truth).abs() / allowed).nan_to_num(math.inf)
        assert error.max() <= 1, (formula, dtype, v[error.amax(0).argmax()])


@pytest.mark.parametrize("formula", FORMULAS)
def test_error_bounds(formula, device):
    tiny = torch.tensor([0, 1e-44, 1e-38, 1e-20, 1e-7, 0.125, 79.999, 80])
    v = torch.cat([tiny, torch.rand(40) * 80, torch.rand(60) * 6, torch.rand(20) / 4])
    check_bounds(formula, torch.cat([v, -v]), device)


@st.composite
def convex_formulas(draw):
    """Sums of convex functions of u or of (u + c) / (1 + c), some as their perspective u f(1/u)."""
    terms = []
    for _ in range(draw(st.integers(1, 3))):
        k, c = draw(st.integers(5, 300)) / 100, draw(st.integers(1, 400)) / 100
        term = draw(
            st.sampled_from(
                [f"(X^(1+{k})-1)", f"(X^-{k}-1)", f"(1-X^({k}/4))", "X*log(X)", "-log(X)",
                 f"(X-1)^2/(X+{k})", f"(sqrt({k}+X^2)-sqrt({k}+1))", "(X-1)*log(X)"]
            )
        )  # fmt: skip
        form, x = draw(st.sampled_from([("", "u"), ("", f"((u+{c})/(1+{c}))"), ("u*", "(1/u)")]))
        terms.append(f"{draw(st.integers(1, 999)) / 100}*{form}{term.replace('X', x)}")
    return " + ".join(terms)


@settings(max_examples=settings().max_examples * 2)
@given(formula=convex_formulas(), v=st.lists(st.floats(-80, 80, width=32), max_size=10))
def test_random_convex_formulas_property(device, formula, v):
    check_bounds(formula, torch.cat([torch.tensor(v), torch.linspace(-7.9, 8.1, 30)]), device)


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_further_out_is_monotone_and_never_nan(formula, dtype, device):
    far = torch.cat(
        [torch.linspace(80, 800, 3000), torch.logspace(3, 38, 200), torch.tensor([math.inf])]
    )
    for sign in (1, -1):
        v = sign * far.to(device, dtype)
        for role in ("activation", "conjugate"):
            value, slope, curvature = kernel_derivatives(f"f:{formula}", role, v)
            assert (sign * value[1:] >= sign * value[:-1]).all()
            assert (slope >= 0).all()
            assert not curvature.isnan().any()
    assert all(y.isnan() for y in found(f"f:{formula}", v.new_tensor(math.nan)))


def test_power_tails_go_on_exactly(device):
    v = torch.tensor(
        [-math.inf, -1e20, -300, 300, 1e20, math.inf], dtype=torch.float64, device=device
    )
    torch.testing.assert_close(found("f:u*log(u)", v), found("alpha:1", v))
    assert fgan_ops.activation(v, LE_CAM).tolist() == pytest.approx([-3] * 3 + [1] * 3)


def test_a_formula_is_a_divergence_like_any_other(device):
    loss = get_divergence("f: u*log(u) - (u + 1) * log((1 + u) / 2)")
    assert get_divergence(str(loss)) == loss == pickle.loads(pickle.dumps(loss))
    assert {loss: 1}[get_divergence(loss)] == 1
    assert (loss.has_log_ratio, loss.default_mode) == (True, "minimax")

    def everything(name):
        return lambda real, fake: (
            conjugate_loss(real.T, [fake.half()], name, real_label=0.9, fake_weight=[fake > 0])
            + generator_loss(fake, name, critic_divergence="hellinger")
            + generator_loss(fake, name, critic_divergence="pearson", mode="non_saturating")
            + generator_loss(fake, "kl", critic_divergence=name)
            + fgan_ops.GANLoss(name)(real, True, is_disc=False)
            + fgan_ops.log_ratio(real, name).mean()
            + sum(fgan_ops.critic_stats(real, fake, name))
        )

    inputs = torch.randn(30, 40, device=device), torch.randn(50, device=device) / 2
    torch.testing.assert_close(*(value_and_gradients(everything(x), *inputs) for x in (loss, "js")))


def test_an_exported_formula_loads_in_a_fresh_process(tmp_path):
    class Loss(torch.nn.Module):
        def forward(self, v):
            return fgan_ops.conjugate(v, "f:(u-1)^2")

    torch.export.save(torch.export.export(Loss(), (torch.ones(1),)), tmp_path / "loss.pt2")
    code = "import torch, fgan_ops; print(torch.export.load('loss.pt2').module()(torch.ones(1)))"
    assert f"{math.expm1(2):.4f}" in run_python("-c", code, cwd=tmp_path)


def test_a_formula_may_be_first_met_under_compile():
    def loss(v):
        return conjugate_loss(v, v, "f:(u-1)^2/(u+7)") + get_divergence("f:u^3-1").f(v).sum()

    v = torch.rand(5)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradients(compiled, v), value_and_gradients(loss, v))


def test_mpmaths_own_precision_is_left_alone():
    get_divergence("f:(u-1)^2/(u+11)")
    assert mp.mp.prec == 53


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        *((text, "syntax error") for text in ["", "2u", "u**", "(u", "u(2)", "log", "()", "u<1"]),
        *(
            (text, "syntax error")
            for text in ["log(*u)", "log(u,2)", "u//2", "(" * 240 + "u" + ")" * 240]
        ),
        ("x*log(x)", "unknown name 'x'"),
        ("__import__('os')", "unknown name '__import__'"),
        ("u+" * 250 + "u", "501 characters"),
        ("u^2", r"f\(1\) is 1"),
        ("(u-1)^2+1e-9", r"f\(1\) is 1.0e-9"),
        ("u-1", "not strictly convex"),
        ("log(u)", "not strictly convex"),
        ("log(u)^2", "not strictly convex near u = 7"),
        ("(u-1)^2-1e-20*(u^3-1)", "not strictly convex"),
        ("(u-1)^2+0.01*exp(-1000*(u-3)^2)", "not strictly convex near u = 3"),
        ("(u-1)^2+sqrt((u-2)^2)-1", "cannot be held to the error bound near u = (1.99|2)"),
        ("(u-1)^4", "too flat for the error bound"),
        ("u^5000-1", "error bound"),
        ("9^9^9^9*u", "too large"),
        ("1e999*(u-1)^2", "too large"),
        ("exp(exp(exp(u)))-exp(exp(exp(1)))", "too large"),
        ("sqrt(u-2)", "no real, finite value"),
        ("1/0", "no real, finite value"),
    ],
)
def test_refused_formulas(formula, cause):
    with pytest.raises(ValueError, match=cause):
        conjugate_loss(torch.zeros(1), None, f"f:{formula}")
