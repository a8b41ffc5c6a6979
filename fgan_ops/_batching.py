"""Batching rules: under vmap, each op is one call of `terms` on the whole batch."""

import math
from typing import Any

import torch
from torch import Tensor

from ._plain import Spec, stats_from_terms, sum_over_tensors, term_dtype

Dims = list[int | None] | None
_ops = torch.ops.fgan_ops


def _batch_first(logits: list[Tensor], dims: Dims, size: int) -> list[Tensor]:
    return [
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(logits, dims or [None] * len(logits), strict=True)
    ]


def _aligned(operands: list[Any], dims: Dims, logits: list[Tensor]) -> list[Any]:
    """Weights or upstream tensors that broadcast to logits which have the batch first."""
    aligned = []
    for x, dim, v in zip(operands, dims or [None] * len(operands), logits, strict=False):
        rank = 0 if x is None else x.dim() + (dim is None)
        if rank > v.dim():
            raise ValueError("a weight has more dimensions than its logits, so cannot broadcast")
        aligned.append(
            x if dim is None else x.movedim(dim, 0)[(slice(None),) + (None,) * (v.dim() - rank)]
        )
    return aligned


def _terms(
    info: Any,
    dims: tuple[Dims, ...],
    logits: list[Tensor],
    weights: list[Tensor | None],
    upstream: list[Tensor],
    order: int,
    narrow: bool,
    *arguments: Any,
) -> tuple[list[Tensor], list[int]]:
    spec = Spec(*arguments)
    logits = _batch_first(logits, dims[0], info.batch_size)
    weights, upstream = _aligned(weights, dims[1], logits), _aligned(upstream, dims[2], logits)
    if spec.mean:  # the op would divide by the size of the whole batch
        upstream = [
            g.to(term_dtype(v)) / math.prod(v.shape[1:])
            for g, v in zip(upstream or [v.new_ones(()) for v in logits], logits, strict=True)
        ]
    results = _ops.terms(logits, weights, upstream, order, narrow, *spec._replace(mean=False))
    return results, [0] * len(results)


def _total(
    info: Any,
    dims: tuple[Dims, ...],
    logits: list[Tensor],
    weights: list[Tensor | None],
    *arguments: Any,
) -> tuple[Tensor, int]:
    spec = Spec(*arguments)
    unreduced = spec._replace(mean=False)
    terms, _ = _terms(info, (*dims[:2], None), logits, weights, [], 0, False, *unreduced)
    return sum_over_tensors(terms, spec.mean, kept=1), 0


def _stats(
    info: Any, dims: tuple[Dims, ...], logits: list[Tensor], divergence: str, real_count: int
) -> tuple[list[Tensor], list[int]]:
    logits = [x.detach() for x in _batch_first(logits, dims[0], info.batch_size)]
    terms = _ops.terms(logits, [], [], 0, False, divergence, "critic", real_count, False)
    fields = stats_from_terms(logits, terms, divergence, real_count, kept=1)
    return fields, [0] * len(fields)


def _terms_of_batched_gradients(
    logits: list[Tensor],
    weights: list[Tensor | None],
    upstream: list[Tensor],
    order: int,
    narrow: bool,
    *arguments: Any,
) -> list[Tensor]:
    """For the older vmap behind `is_grads_batched`, which batches only the upstream tensors."""
    if not upstream:
        raise NotImplementedError("use torch.vmap to batch the logits of fgan_ops")
    terms = _ops.terms(logits, weights, [], order, False, *arguments)
    dtypes = [v.dtype if narrow else term_dtype(v) for v in logits]
    return [(y * g).to(dtype) for y, g, dtype in zip(terms, upstream, dtypes, strict=True)]


_library = torch.library.Library("fgan_ops", "IMPL")
_library.impl("terms", _terms_of_batched_gradients, "Batched")
_RULES: dict[str, Any] = {"total": _total, "terms": _terms, "stats": _stats}
for _name, _rule in _RULES.items():
    torch.library.register_vmap(f"fgan_ops::{_name}", _rule, lib=_library)
