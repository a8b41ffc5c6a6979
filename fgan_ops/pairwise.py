"""The critic's loss on all pairs of two sets of embeddings, without the matrix of their logits."""

from typing import Any, Literal

import torch
from torch import Tensor

from ._extension import CUDA
from ._plain import term_dtype
from ._term import Term, as_data, choose, is_constant, op, registered
from .divergences import Divergence, number


def _optional(value: float | Tensor, default: float, like: Tensor, argument: str) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.reshape(()) if value.shape == (1,) else value
    value = number(value, argument, "a number or a tensor")
    if is_constant(value) and value == default:
        return None
    return as_data(value, term_dtype(like), like.device)


def _products(x: Tensor, y: Tensor) -> torch.dtype:
    """The dtype in which matrices are multiplied. The CPU has no half products with float sums."""
    if not x.is_cuda or torch.float64 in (x.dtype, y.dtype):
        return term_dtype(x, y)
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return x.dtype if x.dtype == y.dtype else torch.float32


def _on_the_stored_matrix(term: Term, tensors: list[Any], mean: bool) -> Tensor:
    """For devices that have no kernel."""
    on_meta = [None if each is None else each.detach().to("meta") for each in tensors]
    registered("pairwise_loss", term)(*term, *on_meta, mean, torch.float32)  # for its checks
    x, y, scale, bias, positives = tensors
    v = x.to(term_dtype(x, y)) @ y.to(term_dtype(x, y)).T
    v = v * (1 if scale is None else scale) + (0 if bias is None else bias)
    rows = torch.arange(len(x), device=x.device)
    pairs = rows if positives is None else positives.long()
    mask = torch.zeros_like(v, dtype=torch.bool)
    mask = mask.index_put((rows, pairs) if pairs.dim() == 1 else tuple(pairs), mask.new_ones(()))
    return registered("total_of", term)(*term, [v[mask], v[~mask]], [], [], 1, mean)


def pairwise_loss(
    x: Tensor,
    y: Tensor,
    divergence: str | Divergence = "gan",
    *,
    positives: Tensor | None = None,
    scale: float | Tensor = 1,  # ints, as in conjugate_loss
    bias: float | Tensor = 0,
    reduction: Literal["mean", "sum"] = "mean",
    real_label: float = 1,
    fake_label: float = 0,
) -> Tensor:
    """The critic's loss on the logits scale * x @ y.T + bias, which are never stored.

    The positive pairs are the real side, and all others the fake side. `positives` is None for the
    diagonal, each row's column (N,), or index pairs (2, K). `bias` may be one for each column.
    "mean" adds the means of the two sides, and "sum" adds up all pairs.
    """
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        argument, given = ("y", y) if isinstance(x, Tensor) else ("x", x)
        raise TypeError(f"{argument} must be a tensor, got {type(given).__name__}")
    if positives is not None and not isinstance(positives, Tensor):
        raise TypeError(f"positives must be a tensor or None, got {type(positives).__name__}")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
    labels = number(real_label, "real_label"), number(fake_label, "fake_label")
    term, mean = choose("critic", divergence, None, *labels), reduction == "mean"
    wider = y if y.dtype == torch.float64 else x
    tensors = [
        x,
        y,
        _optional(scale, 1, wider, "scale"),
        _optional(bias, 0, wider, "bias"),
        positives,
    ]
    if not (x.is_cpu or x.is_meta or (x.is_cuda and CUDA)):
        return _on_the_stored_matrix(term, tensors, mean)
    return op("pairwise_loss", term, tensors)(*term, *tensors, mean, _products(x, y))
