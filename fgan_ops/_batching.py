"""Batching rules: under vmap, each op is one call of `terms_of` on the whole batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._plain import Arguments, stats_from_terms, sum_over_tensors, term_dtype
from ._term import registered


def _aligned(operands: Sequence[Any], dims: Any, logits: list[Tensor]) -> list[Any]:
    """Weights, labels or upstream tensors that broadcast to logits which have the batch first."""
    aligned = []
    for x, dim, v in zip(operands, dims or [None] * len(operands), logits, strict=False):
        rank = 0 if x is None else x.dim() + (dim is None)
        if rank > v.dim():
            raise ValueError(
                "a weight or label has more dimensions than its logits, so cannot broadcast"
            )
        aligned.append(
            x if dim is None else x.movedim(dim, 0)[(slice(None),) + (None,) * (v.dim() - rank)]
        )
    return aligned


def _batch_first(call: Arguments, dims: Arguments, size: int) -> Arguments:
    """`dims` holds the batch dimension of each tensor in its place."""
    of_logits: Any = dims.logits or [None] * len(call.logits)
    logits = [
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(call.logits, of_logits, strict=True)
    ]
    return call._replace(
        logits=logits,
        weights=_aligned(call.weights, dims.weights, logits),
        labels=_aligned(call.labels, dims.labels, logits),
        upstream=_aligned(call.upstream, dims.upstream, logits),
    )


def _undivided(call: Arguments) -> list[Tensor]:
    return registered("terms_of", call.term)(*call._replace(mean=False))


def _terms(call: Arguments) -> tuple[list[Tensor], list[int]]:
    if call.mean:  # the op would divide by the size of the whole batch
        factors = call.upstream or [v.new_ones(()) for v in call.logits]
        pairs = zip(factors, call.logits, strict=True)
        call = call._replace(
            upstream=[g.to(term_dtype(v)) / math.prod(v.shape[1:]) for g, v in pairs]
        )
    return _undivided(call), [0] * len(call.logits)


def _total(call: Arguments) -> tuple[Tensor, int]:
    return sum_over_tensors(_undivided(call), call.mean, kept=1), 0


def _stats(call: Arguments) -> tuple[list[Tensor], list[int]]:
    call = call._replace(logits=[v.detach() for v in call.logits])
    fields = stats_from_terms(call, _undivided(call), kept=1)
    return fields, [0] * len(fields)


def _terms_of_batched_gradients(*given: Any) -> list[Tensor]:
    """For the older vmap behind `is_grads_batched`, which batches only the upstream tensors."""
    call = Arguments(*given)
    if not call.upstream:
        raise NotImplementedError("use torch.vmap to batch the logits of fgan_ops")
    terms = registered("terms_of", call.term)(*call._replace(upstream=[], narrow=False))
    dtypes = [v.dtype if call.narrow else term_dtype(v) for v in call.logits]
    return [(y * g).to(dtype) for y, g, dtype in zip(terms, call.upstream, dtypes, strict=True)]


_library = torch.library.Library("fgan_ops", "IMPL")
_library.impl("terms_of", _terms_of_batched_gradients, "Batched")
_RULES: dict[str, Any] = {"total": _total, "terms": _terms, "stats": _stats}
for _name, _rule in _RULES.items():
    for _overload in ("", ".live"):
        torch.library.register_vmap(
            f"fgan_ops::{_name}_of{_overload}",
            lambda info, dims, *given, rule=_rule: rule(
                _batch_first(Arguments(*given), Arguments(*dims), info.batch_size)
            ),
            lib=_library,
        )
