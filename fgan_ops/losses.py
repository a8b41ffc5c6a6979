"""The public functions. Each flattens its arguments and calls one op, which checks the rest."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from ._plain import term_dtype
from ._term import Named, Term, as_data, choose, op
from .divergences import Mode, number

Tensors = list[Tensor] | tuple[Tensor, ...]
Side = Tensor | Tensors
Weight = float | Tensor | Sequence[float | Tensor | None] | None
Label = float | Tensor | Tensors
Reduced = Literal["mean", "sum"]


class CriticStats(NamedTuple):
    """Detached 0-dim tensors. For lists, all but `objective` are averages over the tensors."""

    objective: Tensor
    real_accuracy: Tensor
    fake_accuracy: Tensor
    real_logit: Tensor
    fake_logit: Tensor


# Lets torch.export save a program that returns one.
_register_namedtuple(CriticStats, serialized_type_name="fgan_ops.CriticStats")


def _run(
    name: str, term: Term, logits: list[Tensor], weights: list[Any], labels: list[Any], *rest: Any
) -> Any:
    tensors = logits + weights + labels
    for x in tensors:
        if type(x) is not Tensor and hasattr(x, "device_mesh"):
            from . import _sharded  # importing DTensor takes a second

            return _sharded.run(name, *term, logits, weights, labels, *rest)
    return op(name, term, tensors)(*term, logits, weights, labels, *rest)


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


def _companions(given: Any, side: Side | None, logits: list[Tensor], argument: str) -> list[Any]:
    """The weight or label of each tensor of one side, as a tensor or None."""
    if given is None:
        return [None] * len(logits)
    if side is None:
        raise ValueError(f"{argument} was given without its logits")
    if isinstance(given, Tensor):
        if isinstance(side, Tensor):
            return [given]
        raise TypeError(f"{argument} must be a list, like its logits, got a tensor")
    items = [given] * len(logits)
    if isinstance(given, (list, tuple)) and not isinstance(side, Tensor):
        if len(given) != len(logits):
            raise ValueError(
                f"{argument} has {len(given)} entries for {len(logits)} tensors of logits"
            )
        items = list(given)
    return [
        x
        if isinstance(x, Tensor) or x is None
        else as_data(number(x, argument, "a number or a tensor"), term_dtype(v), v.device)
        for x, v in zip(items, logits, strict=True)
    ]


def _label(
    given: Label, side: Side | None, logits: list[Tensor], argument: str
) -> tuple[float, list[Any]]:
    """One side's label: a number, or else a tensor for each of its tensors."""
    if isinstance(given, (Tensor, list, tuple)):
        if not isinstance(given, Tensor) and not all([isinstance(x, Tensor) for x in given]):
            raise TypeError(f"{argument} must be a number, a tensor or a list of tensors")
        return 0, _companions(given, side, logits, argument)
    return number(given, argument, "a number or a tensor"), [None] * len(logits)


def _shaped_like(side: Side | None, results: list[Tensor]) -> Tensor | list[Tensor]:
    return results[0] if isinstance(side, Tensor) else results


def _check_unreduced(reduction: str) -> None:
    if reduction != "none":
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


@overload
def conjugate_loss(
    real: Side | None,
    fake: Side | None,
    divergence: Named = ...,
    *,
    reduction: Reduced = ...,
    real_weight: Weight = ...,
    fake_weight: Weight = ...,
    real_label: Label = ...,
    fake_label: Label = ...,
    critic_divergence: Named | None = ...,
) -> Tensor: ...
@overload
def conjugate_loss(
    real: Tensor,
    fake: Tensor,
    divergence: Named = ...,
    *,
    reduction: Literal["none"],
    real_weight: Weight = ...,
    fake_weight: Weight = ...,
    real_label: Label = ...,
    fake_label: Label = ...,
    critic_divergence: Named | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def conjugate_loss(
    real: Side | None,
    fake: Side | None,
    divergence: Named = ...,
    *,
    reduction: str,
    real_weight: Weight = ...,
    fake_weight: Weight = ...,
    real_label: Label = ...,
    fake_label: Label = ...,
    critic_divergence: Named | None = ...,
) -> Any: ...
def conjugate_loss(
    real: Side | None,
    fake: Side | None,
    divergence: Named = "gan",
    *,
    reduction: str = "mean",
    real_weight: Weight = None,
    fake_weight: Weight = None,
    real_label: Label = 1,  # ints, as float defaults make torch.compile(dynamic=True) trace twice
    fake_label: Label = 0,
    critic_divergence: Named | None = None,
) -> Any:
    """The critic's loss, mean(-a(real)) + mean(b(fake)), from its raw logits.

    Either side may be None, or a list of tensors whose losses are added. With
    `reduction="none"` the result is shaped like the side, or is a `(real, fake)` pair.

    A weight or label is a number, or a tensor that broadcasts to its logits. A zero weight drops an
    element, and the mean still divides by the element count. A label y gives y (real loss) +
    (1 - y) (fake loss), or (v - y)^2 for `least_squares`.

    `critic_divergence` says that the logits are on that other loss's scale.
    """
    # The usual call makes no Python call that it can avoid: each costs 1% of a small loss.
    if type(real) is Tensor and type(fake) is Tensor:
        logits, split = [real, fake], 1
    else:
        logits = _tensors(real, "real")
        split = len(logits)
        logits += _tensors(fake, "fake")
    weights: list[Any] = []
    if real_weight is not None or fake_weight is not None:
        weights = _companions(real_weight, real, logits[:split], "real_weight")
        weights += _companions(fake_weight, fake, logits[split:], "fake_weight")
    labels: list[Any] = []
    numbers: Any = real_label, fake_label
    if not (
        (type(real_label) is float or (type(real_label) is int and real_label == 1))
        and (type(fake_label) is float or (type(fake_label) is int and fake_label == 0))
    ):
        of_real = _label(real_label, real, logits[:split], "real_label")
        of_fake = _label(fake_label, fake, logits[split:], "fake_label")
        numbers, labels = (of_real[0], of_fake[0]), of_real[1] + of_fake[1]
    term = choose("critic", divergence, critic_divergence, *numbers)

    mean = reduction == "mean"
    if mean or reduction == "sum":
        return _run("total_of", term, logits, weights, labels, split, mean)
    _check_unreduced(reduction)
    terms = _run("terms_of", term, logits, weights, labels, split, False, [], 0, 0, False)
    if real is None or fake is None:
        return _shaped_like(fake if real is None else real, terms)
    return _shaped_like(real, terms[:split]), _shaped_like(fake, terms[split:])


@overload
def generator_loss(
    fake: Side,
    divergence: Named = ...,
    *,
    mode: Mode | None = ...,
    critic_divergence: Named | None = ...,
    weight: Weight = ...,
    reduction: Reduced = ...,
) -> Tensor: ...
@overload
def generator_loss(
    fake: Tensor,
    divergence: Named = ...,
    *,
    mode: Mode | None = ...,
    critic_divergence: Named | None = ...,
    weight: Weight = ...,
    reduction: str,
) -> Tensor: ...
@overload
def generator_loss(
    fake: Side,
    divergence: Named = ...,
    *,
    mode: Mode | None = ...,
    critic_divergence: Named | None = ...,
    weight: Weight = ...,
    reduction: str,
) -> Any: ...
def generator_loss(
    fake: Side,
    divergence: Named = "gan",
    *,
    mode: Mode | None = None,
    critic_divergence: Named | None = None,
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
    weights = [] if weight is None else _companions(weight, fake, logits, "weight")
    if mode not in (None, "minimax", "non_saturating"):
        raise ValueError(f"mode must be 'minimax', 'non_saturating' or None, got {mode!r}")
    term = choose(mode or "generator", divergence, critic_divergence)

    mean = reduction == "mean"
    if mean or reduction == "sum":
        return _run("total_of", term, logits, weights, [], 0, mean)
    _check_unreduced(reduction)
    return _shaped_like(
        fake, _run("terms_of", term, logits, weights, [], 0, False, [], 0, 0, False)
    )


def _elementwise(term: Term, logits: Tensor) -> Tensor:
    if not isinstance(logits, Tensor):
        raise TypeError(f"logits must be a tensor, got {type(logits).__name__}")
    return _run("terms_of", term, [logits], [], [], 0, False, [], 0, 0, False)[0]


def activation(
    logits: Tensor, divergence: Named = "gan", *, critic_divergence: Named | None = None
) -> Tensor:
    """a(v) = g_f(v), the output activation, elementwise."""
    return _elementwise(choose("activation", divergence, critic_divergence), logits)


def conjugate(
    logits: Tensor, divergence: Named = "gan", *, critic_divergence: Named | None = None
) -> Tensor:
    """b(v) = f*(g_f(v)), the conjugate of the activation, elementwise."""
    return _elementwise(choose("conjugate", divergence, critic_divergence), logits)


def log_ratio(logits: Tensor, divergence: Named = "gan") -> Tensor:
    """d(v), the log p/q that an optimal critic's logits encode, elementwise."""
    return _elementwise(choose("log_ratio", divergence), logits)


def critic_stats(
    real: Side | None,
    fake: Side | None,
    divergence: Named = "gan",
    *,
    critic_divergence: Named | None = None,
) -> CriticStats:
    """The bound F, the critic's accuracies and its mean logits, in one pass and with no host read.

    A logit is classed as real where its log ratio is positive; a tie counts as fake. The fields
    of a side that is None are NaN.
    """
    logits = _tensors(real, "real")
    split = len(logits)
    logits += _tensors(fake, "fake")
    term = choose("critic", divergence, critic_divergence)
    return CriticStats(*_run("stats_of", term, logits, [], [], split, True))
