"""A formula's functions in plain torch: f as it was written, and a and b from their tables."""

import math
from typing import Any

import torch
from torch import Tensor

from ._formula import ARITHMETIC, evaluate, parse


def _steps_and_limit(formula: str) -> tuple[list[str], float]:
    from ._tabulate import tabulate  # mpmath and NumPy are slow to import

    return parse(formula), tabulate(formula).at_zero


_steps_and_limit._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _either(of_tensor: Any, of_number: Any) -> Any:
    return lambda x: of_tensor(x) if isinstance(x, Tensor) else of_number(x)


_OPERATIONS = ARITHMETIC | {
    "^": lambda x, p: x**p,
    "log": _either(torch.log, math.log),
    "exp": _either(torch.exp, math.exp),
    "sqrt": _either(torch.sqrt, math.sqrt),
}


def as_written(formula: str, u: Tensor) -> Tensor:
    steps, at_zero = _steps_and_limit(formula)
    return torch.where(u == 0, at_zero, evaluate(steps, u.where(u != 0, 1), float, _OPERATIONS))


def _look_up(
    formula: str, function: int, order: int, v: Tensor
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Each logit's coefficients, its distance from their piece's start, and the logarithm there."""
    from ._tabulate import REACH, tabulate

    rows = tabulate(formula).rows[function, order]
    _, pieces, width = rows.shape
    in_a_unit = (pieces - 1) // REACH
    distance = torch.where(v < 0, -v, v)  # abs has no slope at 0
    piece = (distance.detach().nan_to_num(REACH).clamp(max=REACH) * in_a_unit).floor()
    # A flat table, since lazy devices allow no views inside an op.
    table = torch.as_tensor(rows.ravel(), dtype=v.dtype).to(v.device)
    first = ((v < 0).long() * pieces + piece.long()) * width
    row, t = [table[first + k] for k in range(width)], distance - piece / in_a_unit
    log = row[-1]
    for coefficient in row[-2:0:-1]:
        log = log * t.clamp(max=2.0**100) + coefficient
    return row, t, log + row[0]


class Tabulated(torch.autograd.Function):
    """apply(v, formula, 0) is a(v), and apply(v, formula, 1) is b(v)."""

    @staticmethod
    def forward(ctx: Any, v: Tensor, formula: str, function: int) -> Tensor:
        from ._tabulate import REACH, tabulate

        ctx.save_for_backward(v)
        ctx.table = formula, function
        row, t, log = _look_up(formula, function, 0, v)
        value, gain = (
            torch.as_tensor(by_sign, dtype=v.dtype).to(v.device)[(v < 0).long()]
            for by_sign in tabulate(formula).ends[function]
        )
        rise = gain * torch.where(row[2] == 0, t, log.expm1())
        # Where 0 meets inf, the end itself is 0 or inf.
        far = value + torch.where(rise.isnan() & ~v.isnan(), 0, rise)
        return torch.where(v.abs() < REACH, v * log.exp(), far)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        (v,), (formula, function) = ctx.saved_tensors, ctx.table
        return upstream[0] * _look_up(formula, function, 1, v)[2].exp(), None, None
