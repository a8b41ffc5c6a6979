"""The ops in plain torch, for devices that have no kernel and derivatives beyond the second.

The extension calls these after checking the arguments; it also supplies their derivatives.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import reference
from ._extension import _C, require_kernels_for
from ._term import Term, unpack


class Arguments(NamedTuple):
    """As in the ops' schemas. The last four belong to `terms_of` alone."""

    names: str
    numbers: Sequence[float]
    live: Tensor | None
    logits: list[Tensor]
    weights: list[Tensor | None]
    labels: list[Tensor | None]
    real_count: int
    mean: bool
    upstream: Sequence[Tensor] = ()
    order: int = 0
    label_order: int = 0
    narrow: bool = False

    @property
    def term(self) -> Term:
        return self.names, self.numbers, self.live


def term_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


def _widest(x: Tensor) -> Tensor:
    return x.double() if x.is_cpu or x.is_cuda else x.to(term_dtype(x))


def sum_over_tensors(tensors: Sequence[Tensor], mean: bool, kept: int = 0) -> Tensor:
    """The sum of each tensor's sum or mean over all but its first `kept` dimensions."""

    def reduce(x: Tensor) -> Tensor:
        dims, count = tuple(range(kept, x.dim())), math.prod(x.shape[kept:]) if mean else 1
        # Floats cannot overflow in float64. Devices that may lack it divide first instead.
        x = _widest(x)
        if not dims:
            return x
        return (
            x.sum(dims) / count if x.dtype == torch.float64 or count == 0 else (x / count).sum(dims)
        )

    return sum(map(reduce, tensors[1:]), reduce(tensors[0])).to(term_dtype(*tensors))


def stats_from_terms(call: Arguments, terms: list[Tensor], kept: int = 0) -> list[Tensor]:
    objective = -sum_over_tensors(terms, True, kept)
    _, loss, critic, _ = unpack(call.term)
    name, parameter = (critic or loss).name, (critic or loss).parameter
    # A formula's logit is the log ratio, as that of `gan` is.
    scale = _C.describe(*(("gan", 0) if isinstance(parameter, str) else (name, parameter or 0)))

    def above(x: Tensor) -> Tensor:
        if x.dtype == torch.float64:
            return x > scale["threshold"]
        return x.float() > scale["float32_threshold"]

    def average(tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.full_like(objective, math.nan)
        return sum_over_tensors([x.to(objective.dtype) for x in tensors], True, kept) / len(tensors)

    real, fake = call.logits[: call.real_count], call.logits[call.real_count :]
    accuracies = [average([above(x) for x in real]), average([~above(x) for x in fake])]
    return [objective, *accuracies, average(real), average(fake)]


def _terms(call: Arguments) -> list[Tensor]:
    require_kernels_for(call.logits[0])
    role, loss, critic, numbers = unpack(call.term)
    own = loss.name, loss.parameter
    scale = reference.formulas(critic.name, critic.parameter) if critic else None
    results = []
    for i, v in enumerate(call.logits):
        wide = _widest(v)
        if call.labels and (label := call.labels[i]) is not None:
            y = reference.derivative_under_labels(
                *own, scale, wide, label.detach().to(wide.dtype), call.order, call.label_order
            )
        else:
            term = reference.term(role, *own, scale, numbers[i >= call.real_count])
            y = reference.derivative(term, wide, call.order)
        y = y * (call.upstream[i].to(y.dtype) if call.upstream else 1)
        if call.mean:
            y = y / v.numel()
        if call.weights and (weight := call.weights[i]) is not None:
            y = torch.where(weight == 0, 0, y * weight.to(y.dtype))
        results.append(y.to(v.dtype if call.narrow else term_dtype(v)))
    return results


def _total(call: Arguments) -> Tensor:
    return sum_over_tensors(_terms(call._replace(mean=False)), call.mean)


def _stats(call: Arguments) -> list[Tensor]:
    return stats_from_terms(call, _terms(call._replace(mean=False)))


_library = torch.library.Library("fgan_ops", "IMPL")
_KERNELS: dict[str, Any] = {"total": _total, "terms": _terms, "stats": _stats}
for _name, _kernel in _KERNELS.items():
    for _overload in ("", ".live"):
        _library.impl(
            f"plain_{_name}_of{_overload}",
            lambda *given, kernel=_kernel: kernel(Arguments(*given)),
            "CompositeExplicitAutograd",
        )
