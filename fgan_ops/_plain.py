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
from .divergences import get_divergence


class Spec(NamedTuple):
    """The arguments that choose the term, as in the ops' schemas."""

    divergence: str
    role: str
    real_count: int
    mean: bool = True
    real_label: float = 1.0
    fake_label: float = 0.0
    critic: str = ""

    def term(self, index: int) -> reference.Function:
        loss = get_divergence(self.divergence)
        if self.role == "critic":
            label = self.real_label if index < self.real_count else self.fake_label
            return reference.critic_term(loss.name, loss.parameter, label)
        if field := {"activation": "a", "conjugate": "b", "log_ratio": "d"}.get(self.role):
            return getattr(reference.formulas(loss.name, loss.parameter), field)
        trained = get_divergence(self.critic or loss)
        critic = None if trained == loss else reference.formulas(trained.name, trained.parameter)
        mode = loss.default_mode if self.role == "generator" else self.role
        return reference.generator_term(loss.name, loss.parameter, mode, critic)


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


def stats_from_terms(
    logits: list[Tensor], terms: list[Tensor], divergence: str, real_count: int, kept: int = 0
) -> list[Tensor]:
    objective = -sum_over_tensors(terms, True, kept)
    loss = _C.describe(divergence)

    def above(x: Tensor) -> Tensor:
        if x.dtype == torch.float64:
            return x > loss["threshold"]
        return x.float() > loss["float32_threshold"]

    def average(tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.full_like(objective, math.nan)
        return sum_over_tensors([x.to(objective.dtype) for x in tensors], True, kept) / len(tensors)

    real, fake = logits[:real_count], logits[real_count:]
    accuracies = [average([above(x) for x in real]), average([~above(x) for x in fake])]
    return [objective, *accuracies, average(real), average(fake)]


def _terms(
    logits: list[Tensor],
    weights: list[Tensor | None],
    upstream: list[Tensor],
    order: int,
    narrow: bool,
    *arguments: Any,
) -> list[Tensor]:
    spec = Spec(*arguments)
    require_kernels_for(logits[0])
    results = []
    for i, v in enumerate(logits):
        y = reference.derivative(spec.term(i), _widest(v), order)
        y = y * (upstream[i].to(y.dtype) if upstream else 1)
        if spec.mean:
            y = y / v.numel()
        if weights and (weight := weights[i]) is not None:
            y = torch.where(weight == 0, 0, y * weight.to(y.dtype))
        results.append(y.to(v.dtype if narrow else term_dtype(v)))
    return results


def _total(logits: list[Tensor], weights: list[Tensor | None], *arguments: Any) -> Tensor:
    spec = Spec(*arguments)
    terms = _terms(logits, weights, [], 0, False, *spec._replace(mean=False))
    return sum_over_tensors(terms, spec.mean)


def _stats(logits: list[Tensor], divergence: str, real_count: int) -> list[Tensor]:
    terms = _terms(logits, [], [], 0, False, divergence, "critic", real_count, False)
    return stats_from_terms(logits, terms, divergence, real_count)


_library = torch.library.Library("fgan_ops", "IMPL")
for _name, _kernel in {"plain_total": _total, "plain_terms": _terms, "plain_stats": _stats}.items():
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
