"""Divergences as objects. The catalogue itself lives in the extension."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from ._extension import _C

Mode = Literal["minimax", "non_saturating"]

DIVERGENCES: tuple[str, ...] = tuple(_C.plain_names())


def _describe(spelling: str) -> tuple[str, float | None, bool, Mode]:
    described = _C.describe(spelling)
    return tuple(described[key] for key in ("name", "parameter", "has_log_ratio", "default_mode"))


# What torch.compiler.assume_constant_result does, without the second it takes to import dynamo.
_describe._dynamo_marked_constant = True  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Divergence:
    """A loss from the catalogue. Make one with `get_divergence`, `alpha` or `weighted_js`."""

    name: str
    parameter: float | None
    has_log_ratio: bool = field(repr=False)  # whether the optimal critic encodes log p/q
    default_mode: Mode = field(repr=False)  # of generator_loss
    # Stored, since torch.compile cannot format a parameter that it has made symbolic.
    spelling: str = field(repr=False)

    def __str__(self) -> str:
        return self.spelling


def spell(divergence: str | Divergence, argument: str = "divergence") -> str:
    """The string that the ops take."""
    if isinstance(divergence, str):
        return divergence
    if isinstance(divergence, Divergence):
        return divergence.spelling
    raise TypeError(
        f"{argument} must be a name such as 'gan' or a Divergence, got {type(divergence).__name__}"
    )


def number(value: object, argument: str) -> float:
    """`value` as a float. Tensors are refused, since reading one would wait for its device."""
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{argument} must be a number, got {type(value).__name__}")
    return float(value)


def get_divergence(divergence: str | Divergence) -> Divergence:
    """The Divergence for a name, an alias or a spelling such as "alpha:0.5"."""
    name, parameter, has_log_ratio, default_mode = _describe(spell(divergence))
    spelling = name if parameter is None else f"{name}:{parameter}"
    return Divergence(name, parameter, has_log_ratio, default_mode, spelling)


def weighted_js(weight: float) -> Divergence:
    """The Jensen-Shannon divergence with `weight` on the data, for 0 < weight < 1."""
    return get_divergence(f"weighted_js:{number(weight, 'weight')}")


def alpha(order: float) -> Divergence:
    """The alpha divergence, for any order but 0 (`reverse_kl`) and 1 (`kl`)."""
    return get_divergence(f"alpha:{number(order, 'order')}")
