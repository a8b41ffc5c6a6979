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

Function = Callable[[Tensor], Tensor]


class Formulas(NamedTuple):
    a: Function
    b: Function
    d: Function | None = None
    a_of_d: Function | None = None
    b_of_d: Function | None = None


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


class _JeffreyRoot(torch.autograd.Function):
    """The root d of d - expm1(-d) = v, whose derivative is sigmoid(d)."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        d = torch.where(v > 0, torch.maximum(v / 2, v - 1), -(-v).log1p())
        for _ in range(7):  # Newton's method, from within 0.6
            m = (-d).expm1()
            d = d + ((v - d + m) / (2 + m)).nan_to_num(0, 0, 0)
        ctx.save_for_backward(d)
        return d

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        return upstream[0] * _sigmoid(*ctx.saved_tensors)


def _identity(v: Tensor) -> Tensor:
    return v


def _with_ratio(a: Function, b: Function, slope: float) -> Formulas:
    return Formulas(a, b, lambda v: slope * v, lambda d: a(d / slope), lambda d: b(d / slope))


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
    )


def _alpha(k: float) -> Formulas:
    def a(v: Tensor) -> Tensor:
        return v if k > 1 else 1 / (1 - k) - _softplus(-v)

    def d(v: Tensor) -> Tensor:
        log_s = _log1p_or_level((k - 1) * v) if k > 1 else math.log1p(-k) + _log_softplus(-v)
        return log_s / (k - 1)

    def b_of_d(d: Tensor) -> Tensor:
        return _expm1(k * d) / k

    return Formulas(a, lambda v: b_of_d(d(v)), d, lambda d: _expm1((k - 1) * d) / (k - 1), b_of_d)


_PLAIN = {
    "kl": Formulas(_identity, lambda v: (v - 1).exp(), lambda v: v - 1, lambda d: d + 1, torch.exp),
    "reverse_kl": _with_ratio(lambda v: -(-v).exp(), lambda v: v - 1, 1),
    "pearson": Formulas(
        _identity,
        lambda v: v * (v / 4 + 1),
        lambda v: _log1p_or_level(v / 2),
        lambda d: 2 * _expm1(d),
        lambda d: _expm1(2 * d),
    ),
    "neyman": _with_ratio(lambda v: -_expm1(-v), lambda v: -2 * _expm1(-v / 2), 0.5),
    "hellinger": _with_ratio(lambda v: -_expm1(-v), _expm1, 2),
    "jeffrey": Formulas(
        _identity,
        lambda v: _jeffrey_b_of_d(_JeffreyRoot.apply(v)),
        _JeffreyRoot.apply,
        lambda d: -_jeffrey_b_of_d(-d),
        _jeffrey_b_of_d,
    ),
    "js": _with_ratio(lambda v: -_log_mixture(-v, 0.5), lambda v: _log_mixture(v, 0.5), 1),
    "gan": _with_ratio(lambda v: -_softplus(-v), _softplus, 1),
    "total_variation": Formulas(lambda v: _tanh(v) / 2, lambda v: _tanh(v) / 2),
    "least_squares": Formulas(lambda v: -(v - 1).square(), torch.square),
    "hinge": Formulas(lambda v: -_hinge(-v), _hinge),
    "wasserstein": Formulas(_identity, _identity),
}
_FAMILIES = {"weighted_js": _weighted_js, "alpha": _alpha}


def formulas(name: str, parameter: float | None = None) -> Formulas:
    """The functions of a loss, by its canonical name."""
    return _PLAIN[name] if parameter is None else _FAMILIES[name](parameter)


def critic_term(name: str, parameter: float | None, label: float) -> Function:
    """The critic's loss on a logit with this label."""
    a, b, *_ = formulas(name, parameter)
    if name == "least_squares":
        return lambda v: (v - label).square()
    if label in (0, 1):
        return (lambda v: -a(v)) if label else b
    if name == "wasserstein":
        return lambda v: (1 - 2 * label) * (v.clamp(-1, 1) if label == 0.5 else v)

    def blend(v: Tensor) -> Tensor:
        # The loss is bounded below, so opposite infinities add up to the positive one.
        total = (1 - label) * b(v) - label * a(v)
        return torch.where(total.isnan() & ~v.isnan(), math.inf, total)

    return blend


def generator_term(
    name: str, parameter: float | None, mode: str, critic: Formulas | None
) -> Function:
    """The generator's loss on a logit of its own critic, or of another."""
    own = formulas(name, parameter)
    if critic is None:
        gain = own.b if mode == "minimax" else _identity if name == "hinge" else own.a
        return lambda v: -gain(v)
    outer, inner = own.b_of_d if mode == "minimax" else own.a_of_d, critic.d
    if outer is None or inner is None:
        raise ValueError("both losses need a log ratio")
    return lambda v: -outer(inner(v))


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
