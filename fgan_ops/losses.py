"""The public functions. Each flattens its arguments and calls one op, which checks the rest."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function
from torch.utils._pytree import _register_namedtuple

from ._extension import _C
from .divergences import Divergence, Mode, number, spell

Tensors = list[Tensor] | tuple[Tensor, ...]
Side = Tensor | Tensors
Weight = Tensor | Sequence[Tensor | None] | None
Reduced = Literal["mean", "sum"]
_NUMBERS = (int, float)


class CriticStats(NamedTuple):
    """Detached 0-dim tensors. For lists, all but `objective` are averages over the tensors."""

    objective: Tensor
    real_accuracy: Tensor
    fake_accuracy: Tensor
    real_logit: Tensor
    fake_logit: Tensor


# Lets torch.export save a program that returns one.
_register_namedtuple(CriticStats, serialized_type_name="fgan_ops.CriticStats")


def _ops(tensors: list[Any]) -> Any:
    """The ops by their quickest route, unless a tracer or a subclass has to see the call."""
    return torch.ops.fgan_ops if is_dynamo_compiling() or has_torch_function(tensors) else _C


def _tensors(side: Side | None, argument: str) -> list[Tensor]:
    if side is None:  # first, since isinstance(x, Tensor) is slow when it fails
        return []
    if isinstance(side, Tensor):
        return [side]
    items = side if isinstance(side, (list, tuple)) else [side]
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(
                f"{argument} must be a tensor or a flat list of tensors, got {type(item).__name__}"
            )
    return list(items)


def _weights(weight: Weight, side: Side | None, count: int, argument: str) -> list[Tensor | None]:
    if weight is None:
        return [None] * count
    if side is None:
        raise ValueError(f"{argument} was given without its logits")
    if isinstance(side, Tensor):
        if isinstance(weight, Tensor):
            return [weight]
        raise TypeError(f"{argument} must be a bool or float tensor, got {type(weight).__name__}")
    if not isinstance(weight, (list, tuple)):
        raise TypeError(f"{argument} must be a list, like its logits, got {type(weight).__name__}")
    if len(weight) != count:
        raise ValueError(f"{argument} has {len(weight)} entries for {count} tensors of logits")
    _tensors([item for item in weight if item is not None], argument)
    return list(weight)


def _shaped_like(side: Side | None, results: list[Tensor]) -> Tensor | list[Tensor]:
    return results[0] if isinstance(side, Tensor) else results


def _check_unreduced(reduction: str) -> None:
    if reduction != "none":
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


@overload
def conjugate_loss(
    real: Side | None,
    fake: Side | None,
    divergence: str | Divergence = ...,
    *,
    reduction: Reduced = ...,
    real_weight: Weight = ...,
    fake_weight: Weight = ...,
    real_label: float = ...,
    fake_label: float = ...,
) -> Tensor: ...
@overload
def conjugate_loss(
    real: Tensor,
    fake: Tensor,
    divergence: str | Divergence = ...,
    *,
    reduction: Literal["none"],
    real_weight: Weight = ...,
    fake_weight: Weight = ...,
    real_label: float = ...,
    fake_label: float = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def conjugate_loss(
    real: Side | None,
    fake: Side | None,
    divergence: str | Divergence = ...,
    *,
    reduction: str,
    real_weight: Weight = ...,
    fake_weight: Weight = ...,
    real_label: float = ...,
    fake_label: float = ...,
) -> Any: ...
def conjugate_loss(
    real: Side | None,
    fake: Side | None,
    divergence: str | Divergence = "gan",
    *,
    reduction: str = "mean",
    real_weight: Weight = None,
    fake_weight: Weight = None,
    real_label: float = 1,  # ints, as float defaults make torch.compile(dynamic=True) trace twice
    fake_label: float = 0,
) -> Any:
    """The critic's loss, mean(-a(real)) + mean(b(fake)), from its raw logits.

    Either side may be None, or a list of tensors whose losses are added. With
    `reduction="none"` the result is shaped like the side, or is a `(real, fake)` pair.

    A weight is a bool or float tensor that broadcasts to its logits; zero drops an element, and
    the mean still divides by the element count. A label y gives y (real loss) + (1 - y) (fake
    loss), or (v - y)^2 for `least_squares`.
    """
    # The usual call makes no Python call that it can avoid: each costs 1% of a small loss.
    if type(real) is Tensor and type(fake) is Tensor:
        logits, split = [real, fake], 1
    else:
        logits = _tensors(real, "real")
        split = len(logits)
        logits += _tensors(fake, "fake")
    if real_weight is None and fake_weight is None:
        weights, ops = [], _ops(logits)
    else:
        weights = _weights(real_weight, real, split, "real_weight")
        weights += _weights(fake_weight, fake, len(logits) - split, "fake_weight")
        ops = _ops(logits + weights)
    name = divergence if isinstance(divergence, str) else spell(divergence)
    if not (isinstance(real_label, _NUMBERS) and isinstance(fake_label, _NUMBERS)):
        real_label, fake_label = number(real_label, "real_label"), number(fake_label, "fake_label")

    mean = reduction == "mean"
    if mean or reduction == "sum":
        return ops.total(logits, weights, name, "critic", split, mean, real_label, fake_label, "")
    _check_unreduced(reduction)
    terms = ops.terms(
        logits, weights, [], 0, False, name, "critic", split, False, real_label, fake_label, ""
    )
    if real is None or fake is None:
        return _shaped_like(fake if real is None else real, terms)
    return _shaped_like(real, terms[:split]), _shaped_like(fake, terms[split:])


@overload
def generator_loss(
    fake: Side,
    divergence: str | Divergence = ...,
    *,
    mode: Mode | None = ...,
    critic_divergence: str | Divergence | None = ...,
    weight: Weight = ...,
    reduction: Reduced = ...,
) -> Tensor: ...
@overload
def generator_loss(
    fake: Tensor,
    divergence: str | Divergence = ...,
    *,
    mode: Mode | None = ...,
    critic_divergence: str | Divergence | None = ...,
    weight: Weight = ...,
    reduction: str,
) -> Tensor: ...
@overload
def generator_loss(
    fake: Side,
    divergence: str | Divergence = ...,
    *,
    mode: Mode | None = ...,
    critic_divergence: str | Divergence | None = ...,
    weight: Weight = ...,
    reduction: str,
) -> Any: ...
def generator_loss(
    fake: Side,
    divergence: str | Divergence = "gan",
    *,
    mode: Mode | None = None,
    critic_divergence: str | Divergence | None = None,
    weight: Weight = None,
    reduction: str = "mean",
) -> Any:
    """The generator's loss: mean(-b(fake)) if minimax, mean(-a(fake)) if non-saturating.

    The default mode is "non_saturating" for `gan`, `least_squares`, `hinge` and `wasserstein`,
    and otherwise "minimax", the one that minimises the divergence named.

    `critic_divergence` says that the logits come from a critic trained with that other loss. The
    result is then what `divergence`'s own optimal critic would give at the same density ratio.
    """
    logits = _tensors(fake, "fake")
    if weight is None:
        weights, ops = [], _ops(logits)
    else:
        weights = _weights(weight, fake, len(logits), "weight")
        ops = _ops(logits + weights)
    name = divergence if isinstance(divergence, str) else spell(divergence)
    if mode not in (None, "minimax", "non_saturating"):
        raise ValueError(f"mode must be 'minimax', 'non_saturating' or None, got {mode!r}")
    role = mode or "generator"
    if critic_divergence == "":
        raise ValueError("unknown critic_divergence ''; expected a name such as 'gan', or None")
    critic = "" if critic_divergence is None else spell(critic_divergence, "critic_divergence")

    mean = reduction == "mean"
    if mean or reduction == "sum":
        return ops.total(logits, weights, name, role, 0, mean, 1.0, 0.0, critic)
    _check_unreduced(reduction)
    terms = ops.terms(logits, weights, [], 0, False, name, role, 0, False, 1.0, 0.0, critic)
    return _shaped_like(fake, terms)


def _elementwise(role: str, logits: Tensor, divergence: str | Divergence) -> Tensor:
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits must be a tensor, got {type(logits).__name__}")
    tensors = [logits]
    name = divergence if isinstance(divergence, str) else spell(divergence)
    return _ops(tensors).terms(tensors, [], [], 0, False, name, role, 0, False, 1.0, 0.0, "")[0]


def activation(logits: Tensor, divergence: str | Divergence = "gan") -> Tensor:
    """a(v) = g_f(v), the output activation, elementwise."""
    return _elementwise("activation", logits, divergence)


def conjugate(logits: Tensor, divergence: str | Divergence = "gan") -> Tensor:
    """b(v) = f*(g_f(v)), the conjugate of the activation, elementwise."""
    return _elementwise("conjugate", logits, divergence)


def log_ratio(logits: Tensor, divergence: str | Divergence = "gan") -> Tensor:
    """d(v), the log p/q that an optimal critic's logits encode, elementwise."""
    return _elementwise("log_ratio", logits, divergence)


def critic_stats(
    real: Side | None, fake: Side | None, divergence: str | Divergence = "gan"
) -> CriticStats:
    """The bound F, the critic's accuracies and its mean logits, in one pass and with no host read.

    A logit is classed as real where its log ratio is positive; a tie counts as fake. The fields
    of a side that is None are NaN.
    """
    logits = _tensors(real, "real")
    split = len(logits)
    logits += _tensors(fake, "fake")
    return CriticStats(*_ops(logits).stats(logits, spell(divergence), split))
