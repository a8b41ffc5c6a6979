"""Divergences as objects. The catalogue itself lives in the extension."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

from torch.compiler import is_dynamo_compiling

from ._extension import _C

Mode = Literal["minimax", "non_saturating"]

DIVERGENCES: tuple[str, ...] = tuple(_C.plain_names())


@dataclass(frozen=True)
class Divergence:
    """A loss from the catalogue. Make one with `get_divergence`, `alpha` or `weighted_js`."""

    name: str
    parameter: float | None = None

    def __str__(self) -> str:
        return self.name if self.parameter is None else f"{self.name}:{self.parameter}"

    @property
    def has_log_ratio(self) -> bool:
        """Whether the optimal critic encodes log p/q."""
        return _C.describe(str(self))["has_log_ratio"]

    @property
    def default_mode(self) -> Mode:
        """The mode that `generator_loss` uses unless told otherwise."""
        return _C.describe(str(self))["default_mode"]


def spell(divergence: str | Divergence, argument: str = "divergence") -> str:
    """The string that the ops take."""
    if isinstance(divergence, str):
        return divergence
    if isinstance(divergence, Divergence):
        return divergence.__str__()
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
    described = _C.describe(spell(divergence))
    return Divergence(described["name"], described["parameter"])


def _member(family: str, parameter: float) -> Divergence:
    member = Divergence(family, parameter)
    # Dynamo cannot trace the extension's check, but the op repeats it.
    return member if is_dynamo_compiling() else get_divergence(member)


def weighted_js(weight: float) -> Divergence:
    """The Jensen-Shannon divergence with `weight` on the data, for 0 < weight < 1."""
    return _member("weighted_js", number(weight, "weight"))


def alpha(order: float) -> Divergence:
    """The alpha divergence, for any order but 0 (`reverse_kl`) and 1 (`kl`)."""
    return _member("alpha", number(order, "order"))
