"""Divergences as objects, and their spellings. The catalogue itself lives in the extension."""

import re
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import reference
from ._extension import _C

Mode = Literal["minimax", "non_saturating"]

_NAMES = {each: name for name, aliases, _ in _C.names() for each in (name, *aliases.split())}
FAMILIES = [name for name, _, is_family in _C.names() if is_family]
DIVERGENCES: tuple[str, ...] = tuple(name for name, _, is_family in _C.names() if not is_family)


@dataclass(frozen=True)
class Divergence:
    """A loss. Make one with `get_divergence`, `alpha` or `weighted_js`."""

    name: str
    parameter: float | str | None  # a family's number, or the formula of "f"
    has_log_ratio: bool = field(repr=False)  # whether the optimal critic encodes log p/q
    default_mode: Mode = field(repr=False)  # of generator_loss

    def __str__(self) -> str:
        return self.name if self.parameter is None else f"{self.name}:{self.parameter}"

    def f(self, u: Tensor) -> Tensor:
        """The convex function of the density ratio, in plain torch. f(0) is its limit."""
        return self._apply("f", u)

    def f_star(self, t: Tensor) -> Tensor:
        """The convex conjugate of f, in plain torch. It is +inf outside its domain."""
        return self._apply("f_star", t)

    def _apply(self, which: str, x: Tensor) -> Tensor:
        function = getattr(reference.formulas(self.name, self.parameter), which)
        if function is None:
            raise ValueError(f"'{self}' has no {which}")
        if not isinstance(x, Tensor):
            raise TypeError(f"{which} takes a tensor, got {type(x).__name__}")
        return function(x if x.is_floating_point() and x.element_size() >= 4 else x.float())


def _read(spelling: str, argument: str) -> tuple[str, float | str | None, bool, Mode]:
    """The fields of the Divergence."""
    head, colon, rest = spelling.lower().partition(":")
    head, rest = re.sub("[- ]", "_", head.strip()), rest.strip()
    if colon and head == "f":
        from ._tabulate import checked_formula  # mpmath and NumPy are slow to import

        return "f", checked_formula(rest), True, "minimax"
    name, parameter = _NAMES.get(head), None
    if name is None or bool(colon) != (name in FAMILIES):
        accepted = [*DIVERGENCES, *(f"{family}:<number>" for family in FAMILIES), "f:<formula>"]
        raise ValueError(f"unknown {argument} '{spelling}'; expected one of {', '.join(accepted)}")
    if colon:
        try:
            parameter = float(rest) + 0.0  # not -0.0
        except ValueError:
            raise ValueError(
                f"{argument} '{spelling}' needs a number after the colon, as in '{name}:0.5'"
            ) from None
    described = _C.describe(name, parameter or 0)
    return name, parameter, described["has_log_ratio"], described["default_mode"]


# What torch.compiler.assume_constant_result does, without the second it takes to import dynamo.
_read._dynamo_marked_constant = True  # type: ignore[attr-defined]


def as_divergence(divergence: str | Divergence, argument: str) -> Divergence:
    if isinstance(divergence, str):
        return Divergence(*_read(divergence, argument))
    if isinstance(divergence, Divergence):
        return divergence
    raise TypeError(
        f"{argument} must be a name such as 'gan' or a Divergence, got {type(divergence).__name__}"
    )


def number(value: object, argument: str, expected: str = "a number") -> float:
    """`value` as a float. Tensors are refused, since reading one would wait for its device."""
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{argument} must be {expected}, got {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{argument} is too large for a float") from None


def get_divergence(divergence: str | Divergence) -> Divergence:
    """The Divergence for a name, an alias, or a spelling such as "alpha:0.5" or "f:(u-1)^2"."""
    return as_divergence(divergence, "divergence")


def _member(family: str, parameter: float) -> Divergence:
    if is_dynamo_compiling():  # the parameter may be symbolic, and the op will check it
        return Divergence(family, parameter, True, "minimax")
    return get_divergence(f"{family}:{parameter}")


def weighted_js(weight: float) -> Divergence:
    """The Jensen-Shannon divergence with `weight` on the data, for 0 < weight < 1."""
    return _member("weighted_js", number(weight, "weight"))


def alpha(order: float) -> Divergence:
    """The alpha divergence of any finite order: the reverse KL at 0, and the KL at 1."""
    return _member("alpha", number(order, "order"))
