"""Every loss in stable plain torch, written independently of the kernels.

In float64 these are the references that the kernels are tested against. They also serve devices
that have no kernel, and derivatives beyond the second. Autograd differentiates them, so the
building blocks avoid the built-in derivatives that cancel (those of expm1, tanh and sigmoid).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._tabulated import Tabulated, as_written

Function = Callable[[Tensor], Tensor]
Parameter = float | str | None


class Formulas(NamedTuple):
    a: Function
    b: Function
    d: Function | None = None
    a_of_d: Function | None = None
    b_of_d: Function | None = None
    f: Function | None = None
    f_star: Function | None = None


def _split(x: Tensor, at: float, below: Function, above: Function) -> Tensor:
    """Neither branch sees the other's inputs, whose derivatives would come back as 0 * inf."""
    high = x > at
    return torch.where(high, above(torch.where(high, x, at + 1)), below(torch.where(high, at, x)))


def _expm1(x: Tensor) -> Tensor:
    return _split(x, -1, lambda x: x.exp() - 1, torch.expm1)


def _softplus(x: Tensor) -> Tensor:
    return _split(x, 0, lambda x: x.exp().log1p(), lambda x: x + (-x).exp().log1p())


def _sigmoid(x: Tensor) -> Tensor:
    return _split(x, 0, lambda x: x.exp() / (1 + x.exp()), lambda x: 1 / (1 + (-x).exp()))


def _tanh(x: Tensor) -> Tensor:
    def inner(x: Tensor) -> Tensor:
        return _split(x, 1, torch.tanh, lambda x: 1 - 2 * _sigmoid(-2 * x))

    return _split(x, -1, lambda x: 2 * _sigmoid(2 * x) - 1, inner)


def _log_softplus(x: Tensor) -> Tensor:
    return _split(x, -36, lambda x: x - x.exp() / 2, lambda x: _softplus(x).log())


def _log_mixture(x: Tensor, w: float) -> Tensor:
    """log(1 - w + w e^x)"""

    def far(x: Tensor) -> Tensor:
        return _softplus(x + math.log(w / (1 - w))) + math.log1p(-w)

    return _split(x, 1, lambda x: (w * _expm1(x)).log1p(), far)


def _log1p_or_level(x: Tensor) -> Tensor:
    """log(max(0, 1 + x)), with no slope where it is -inf."""
    level = x <= -1
    return torch.where(level, -math.inf, torch.where(level, 0, x).log1p())


def _hinge(x: Tensor) -> Tensor:
    # relu alone would give a NaN logit a finite slope.
    return (1 + x).relu() * torch.where(x.isnan(), x.detach(), 1)


def _within(t: Tensor, outside: Tensor, inside_point: float, function: Function) -> Tensor:
    """+inf where t is outside the function's domain, and no slope there."""
    return torch.where(outside, math.inf, function(torch.where(outside, inside_point, t)))


def _u_log(u: Tensor, function: Function) -> Tensor:
    """u function(u), which is 0 at u = 0 although the function is a logarithm."""
    return u * function(torch.where(u == 0, 1, u))


def _jeffrey_root(v: Tensor, tracked_steps: int = 0) -> Tensor:
    """The root d of d - expm1(-d) = v. Each tracked step doubles the derivatives that are right."""
    x = v.detach()
    d = torch.where(x > 0, torch.maximum(x / 2, x - 1), -(-x).log1p())
    for target in [x] * 7 + [v] * tracked_steps:  # Newton's method, from within 0.6
        m = (-d).expm1()
        d = d + ((target - d + m) / (2 + m)).nan_to_num(0, 0, 0)
    return d


class _JeffreyRoot(torch.autograd.Function):
    """The same with every derivative, from d' = sigmoid(d)."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        d = _jeffrey_root(v)
        ctx.save_for_backward(d)
        return d

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        return upstream[0] * _sigmoid(*ctx.saved_tensors)


def _identity(v: Tensor) -> Tensor:
    return v


def _with_ratio(
    a: Function, b: Function, slope: float, f: Function, f_star: Function | None
) -> Formulas:
    return Formulas(
        a, b, lambda v: slope * v, lambda d: a(d / slope), lambda d: b(d / slope), f, f_star
    )


def _mixture_f(u: Tensor, w: float) -> Tensor:
    """w u log u - m log m, for the mixture m = 1 - w + w u"""
    return -w * _u_log(u, lambda u: _log_mixture(-u.log(), 1 - w)) - (1 - w) * (w * (u - 1)).log1p()


def _log_one_minus_exp(x: Tensor) -> Tensor:
    return _split(x, -2, lambda x: (-x.exp()).log1p(), lambda x: (-x.expm1()).log())


def _jeffrey_b_of_d(d: Tensor) -> Tensor:
    return _expm1(d) + d


def _weighted_js(w: float) -> Formulas:
    def log_gap(v: Tensor) -> Tensor:
        """log(1 - e^-z), z = softplus(-v) / w"""

        def direct(v: Tensor) -> Tensor:
            z = _softplus(-v) / w
            return _split(z, 1, lambda z: (-_expm1(-z)).log(), lambda z: (-(-z).exp()).log1p())

        def tail(v: Tensor) -> Tensor:
            return _log_softplus(-v) - math.log(w) - _softplus(-v) / (2 * w)

        return _split(v, 20 - math.log(w), direct, tail)

    return Formulas(
        lambda v: -w * math.log(w) - _softplus(-v),
        lambda v: (1 - w) * (math.log1p(-w) - log_gap(v)),
        lambda v: math.log((1 - w) / w) - _softplus(-v) / w - log_gap(v),
        lambda d: -w * _log_mixture(-d, 1 - w),
        lambda d: (1 - w) * _log_mixture(d, w),
        lambda u: _mixture_f(u, w),
        lambda t: _within(
            t,
            t >= -w * math.log(w),
            0,
            lambda t: -(1 - w) * (-w / (1 - w) * _expm1(t / w)).log1p(),
        ),
    )


def _growth(x: Tensor, rate: float) -> Tensor:
    return _expm1(rate * x) / rate if abs(rate) > 1e-300 else x


def _alpha(k: float) -> Formulas:
    def log_ratio(t: Tensor) -> Tensor:
        return t if k == 1 else _log1p_or_level((k - 1) * t) / (k - 1)

    def f(u: Tensor) -> Tensor:
        if k > 1.5:
            return (u**k - 1 - k * (u - 1)) / (k * (k - 1))
        # Each form cancels only towards the order that the other is used for.
        log = torch.where(u == 0, 1, u).log()
        y = (
            (u * _growth(log, k - 1) - (u - 1)) / k
            if k > 0.5
            else (_growth(log, k) - (u - 1)) / (k - 1)
        )
        return torch.where(u == 0, 1 / k if k > 0 else math.inf, y)

    def b_of_d(d: Tensor) -> Tensor:
        return _growth(d, k)

    def f_star(t: Tensor) -> Tensor:
        if k >= 1:
            return b_of_d(log_ratio(t))
        return _within(t, (1 - k) * t > 1, 0, lambda t: b_of_d(log_ratio(t)))

    closed = _with_ratio(lambda d: _growth(d, k - 1), b_of_d, 1, f, f_star)
    return closed._replace(a=_identity, b=f_star, d=log_ratio) if k > 1 else closed


def _formula(text: str) -> Formulas:
    return _with_ratio(
        lambda v: Tabulated.apply(v, text, 0),
        lambda v: Tabulated.apply(v, text, 1),
        1,
        lambda u: as_written(text, u),
        None,
    )


def _pearson_conjugate(t: Tensor) -> Tensor:
    return t * (t / 4 + 1)


_PLAIN = {
    "kl": Formulas(
        _identity,
        lambda v: (v - 1).exp(),
        lambda v: v - 1,
        lambda d: d + 1,
        torch.exp,
        lambda u: _u_log(u, torch.log),
        lambda t: (t - 1).exp(),
    ),
    "reverse_kl": _with_ratio(
        lambda v: -(-v).exp(),
        lambda v: v - 1,
        1,
        lambda u: -u.log(),
        lambda t: _within(t, t >= 0, -1, lambda t: -1 - (-t).log()),
    ),
    "pearson": Formulas(
        _identity,
        _pearson_conjugate,
        lambda v: _log1p_or_level(v / 2),
        lambda d: 2 * _expm1(d),
        lambda d: _expm1(2 * d),
        lambda u: (u - 1).square(),
        _pearson_conjugate,
    ),
    "neyman": _with_ratio(
        lambda v: -_expm1(-v),
        lambda v: -2 * _expm1(-v / 2),
        0.5,
        lambda u: (1 - u) * ((1 - u) / u),
        lambda t: _within(t, t > 1, 0, lambda t: -2 * _expm1((-t).log1p() / 2)),
    ),
    "hellinger": _with_ratio(
        lambda v: -_expm1(-v),
        _expm1,
        2,
        lambda u: ((u - 1) / (u.sqrt() + 1)).square(),
        lambda t: _within(t, t >= 1, 0, lambda t: t / (1 - t)),
    ),
    "jeffrey": Formulas(
        _identity,
        lambda v: _jeffrey_b_of_d(_JeffreyRoot.apply(v)),
        _JeffreyRoot.apply,
        lambda d: -_jeffrey_b_of_d(-d),
        _jeffrey_b_of_d,
        lambda u: (u - 1) * u.log(),
        lambda t: _jeffrey_b_of_d(_jeffrey_root(t, tracked_steps=2)),
    ),
    "js": _with_ratio(
        lambda v: -_log_mixture(-v, 0.5),
        lambda v: _log_mixture(v, 0.5),
        1,
        lambda u: 2 * _mixture_f(u, 0.5),
        lambda t: _within(t, t >= math.log(2), 0, lambda t: -(-_expm1(t)).log1p()),
    ),
    "gan": _with_ratio(
        lambda v: -_softplus(-v),
        _softplus,
        1,
        lambda u: -_u_log(u, lambda u: _softplus(-u.log())) - u.log1p(),
        lambda t: _within(t, t >= 0, -1, lambda t: -_log_one_minus_exp(t)),
    ),
    "total_variation": Formulas(
        lambda v: _tanh(v) / 2,
        lambda v: _tanh(v) / 2,
        f=lambda u: (u - 1).abs() / 2,
        f_star=lambda t: _within(t, t.abs() > 0.5, 0, _identity),
    ),
    "least_squares": Formulas(lambda v: -(v - 1).square(), torch.square),
    "hinge": Formulas(lambda v: -_hinge(-v), _hinge),
    "wasserstein": Formulas(_identity, _identity),
}
_FAMILIES: dict[str, Any] = {"weighted_js": _weighted_js, "alpha": _alpha, "f": _formula}


def formulas(name: str, parameter: Parameter = None) -> Formulas:
    """The functions of a loss, by its canonical name."""
    return _PLAIN[name] if parameter is None else _FAMILIES[name](parameter)


def _on_scale(own: Formulas, critic: Formulas | None) -> tuple[Function, Function]:
    """a and b of the loss's own logits, or of those of another critic."""
    if critic is None:
        return own.a, own.b
    a, b, d = own.a_of_d, own.b_of_d, critic.d
    if a is None or b is None or d is None:
        raise ValueError("both losses need a log ratio")
    return lambda v: a(d(v)), lambda v: b(d(v))


def _blend(real: Tensor, fake: Tensor, v: Tensor) -> Tensor:
    # The loss is bounded below, so opposite infinities add up to the positive one.
    total = real + fake
    return torch.where(total.isnan() & ~v.isnan(), math.inf, total)


def critic_term(
    name: str, parameter: Parameter, label: float, critic: Formulas | None = None
) -> Function:
    """The critic's loss on a logit with this label."""
    a, b = _on_scale(formulas(name, parameter), critic)
    if name == "least_squares":
        return lambda v: (v - label).square()
    if label in (0, 1):
        return (lambda v: -a(v)) if label else b
    if name == "wasserstein":
        return lambda v: (1 - 2 * label) * (v.clamp(-1, 1) if label == 0.5 else v)
    return lambda v: _blend(-label * a(v), (1 - label) * b(v), v)


def derivative_under_labels(
    name: str,
    parameter: Parameter,
    critic: Formulas | None,
    v: Tensor,
    labels: Tensor,
    order: int,
    label_order: int,
) -> Tensor:
    """The critic's loss with a label for each logit, differentiated by both."""
    if name == "least_squares":
        return (-1) ** label_order * derivative(torch.square, v - labels, order + label_order)
    real, fake = (derivative(critic_term(name, parameter, y, critic), v, order) for y in (1, 0))
    if label_order > 0:
        return real - fake if label_order == 1 else torch.zeros_like(v)
    if name == "wasserstein":
        return (1 - 2 * labels) * torch.where(labels == 0.5, fake.clamp(-1, 1), fake)
    return _blend(
        (labels * real).where(labels != 0, 0), ((1 - labels) * fake).where(labels != 1, 0), v
    )


def generator_term(name: str, parameter: Parameter, mode: str, critic: Formulas | None) -> Function:
    """The generator's loss on a logit of its own critic, or of another."""
    a, b = _on_scale(formulas(name, parameter), critic)
    gain = b if mode == "minimax" else _identity if name == "hinge" else a
    return lambda v: -gain(v)


def term(
    role: str, name: str, parameter: Parameter, critic: Formulas | None, label: float
) -> Function:
    """The function of a logit that has this role."""
    if role == "critic":
        return critic_term(name, parameter, label, critic)
    if role in ("minimax", "non_saturating"):
        return generator_term(name, parameter, role, critic)
    own = formulas(name, parameter)
    if role == "log_ratio" and own.d:
        return own.d
    return _on_scale(own, critic)[role == "conjugate"]


def derivative(function: Function, v: Tensor, order: int) -> Tensor:
    """The elementwise derivative of any order, detached."""
    if order == 0:
        return function(v.detach())
    # Leaving inference mode also brings autograd back inside a kernel.
    with torch.inference_mode(False), torch.enable_grad():
        v = v.detach().clone().requires_grad_()
        y = function(v)
        for _ in range(order):
            if not y.requires_grad:
                return torch.zeros_like(v)
            (y,) = torch.autograd.grad(
                y, v, torch.ones_like(y), create_graph=True, materialize_grads=True
            )
    return y.detach()
