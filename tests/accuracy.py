"""The contract's error bounds, measured against the float64 references."""

import torch

import fgan_ops
from fgan_ops import reference
from support import ROLES, formulas


def is_closed_form(name, role):
    return role != "log_ratio" and name in fgan_ops.DIVERGENCES and name != "jeffrey"


def limit(name, role, order):
    """In ULP for the closed forms, and otherwise in units of eps (|y| + |v y'|)."""
    return 4 if is_closed_form(name, role) and order < 2 else 16


def errors(found, exact, v, order, in_ulp):
    """The error of each element of `found`, given the exact derivatives up to order + 1."""
    info = torch.finfo(found.dtype)
    y = exact[order]
    if in_ulp:
        unit = torch.ldexp(torch.full_like(y, info.eps), torch.frexp(y).exponent - 1)
    else:
        unit = y.abs() + (v.double() * exact[order + 1]).nan_to_num(0).abs()
        unit = info.eps * (unit + (exact[1].abs() if order == 2 else 0))
    # Infinity counts as one step past the largest number, and zero as any subnormal one.
    ceiling = info.max * (1 + info.eps / 2)
    gap = (found.double().clamp(-ceiling, ceiling) - y.clamp(-ceiling, ceiling)).abs()
    gap = torch.where(found == 0, (y.abs() - info.tiny).clamp(min=0), gap)
    error = torch.where(gap == 0, 0, gap / unit.clamp(min=info.tiny * info.eps))
    # Where float64 itself overflows, autograd can make the reference inf * 0.
    overflowed = y.isnan() & exact[0].isinf()
    return torch.where(
        overflowed, torch.where(found.isinf(), 0, torch.inf), error.nan_to_num(torch.inf)
    )


def exact_derivatives(function, v, highest):
    return [reference.derivative(function, v.double(), order) for order in range(highest + 1)]


def check(found, exact, v, in_ulp, limits):
    for order, (y, allowed) in enumerate(zip(found, limits, strict=False)):
        error = errors(y.cpu(), exact, v, order, in_ulp)
        i = error.argmax()
        assert error[i] <= allowed, (
            f"order {order} at {v[i].item()!r}: {y[i].item()!r} for {exact[order][i].item()!r}"
        )


def check_curve(found, name, role, v):
    """Hold float32 values and derivatives to the contract."""
    exact = exact_derivatives(getattr(formulas(name), ROLES[role]), v, 3)
    check(found, exact, v, is_closed_form(name, role), [limit(name, role, k) for k in range(3)])
