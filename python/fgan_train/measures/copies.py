"""Copies of a row, which would pass for evidence: a critic can learn one and meet the next."""

import numpy as np
import torch
from torch import Tensor

from .._common.columns import FEW_VALUES
from .samples import TwoSets

POINT_MASS = 20  # Times the usual count. So frequent a row is a value of its own.
DISCRETE = 1 / 3
FEWEST_PAIRS = 100
MOST_COPIES_OF_A_PAIR = 10


def without_copies(sets: TwoSets) -> TwoSets:
    """A row that is repeated on one side only counts once. One found on both keeps its share.

    Nothing is dropped from a discrete table. There, a repeated row is on both sides about as often
    as dealing the rows out at random would have it.
    """
    n = len(sets.first)
    groups = row_groups(torch.cat(sets[:2]))
    totals = np.bincount(groups)
    counts = [np.bincount(side, minlength=len(totals)) for side in (groups[:n], groups[n:])]
    shared, share = (counts[0] > 0) & (counts[1] > 0), n / len(groups)
    if shared.sum() >= DISCRETE * (1 - share**totals - (1 - share) ** totals).sum() - 1e-6:
        return sets
    first, second = (
        rows[_kept(side, count, shared).to(rows.device)]
        for rows, side, count in zip(sets[:2], (groups[:n], groups[n:]), counts, strict=True)
    )
    return sets._replace(first=first, second=second)


def without_copied_pairs(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Repeated pairs count once, if a pair's x or its y is detailed enough to identify it."""
    x_groups, y_groups = row_groups(x), row_groups(y)
    _, firsts = np.unique(x_groups * len(y) + y_groups, return_index=True)
    identified = max(x_groups.max(), y_groups.max()) + 1 >= 0.9 * len(firsts)
    if not identified or len(firsts) < max(FEWEST_PAIRS, len(x) / MOST_COPIES_OF_A_PAIR):
        return x, y
    kept = torch.from_numpy(np.sort(firsts)).to(x.device)
    return x[kept], y[kept]


def row_groups(rows: Tensor) -> np.ndarray:
    """For each row a number, which only equal rows share."""
    array = np.ascontiguousarray(rows.numpy(force=True) + 0.0)  # Not -0.0.
    return np.unique(array.view(f"V{array[0].nbytes}").ravel(), return_inverse=True)[1]


def _kept(groups: np.ndarray, counts: np.ndarray, shared: np.ndarray) -> Tensor:
    """Of one side's rows, whether each stays."""
    own = (counts > 0) & ~shared
    if own.sum() < FEW_VALUES:
        return torch.ones(len(groups), dtype=torch.bool)
    own &= counts <= POINT_MASS * np.median(counts[own])
    allowed = np.where(own, 1, np.ceil(counts * own.sum() / counts[own].sum()))
    order = groups.argsort(kind="stable")
    occurrence = np.empty_like(order)
    occurrence[order] = np.arange(len(order)) - (counts.cumsum() - counts)[groups[order]]
    return torch.from_numpy(occurrence < allowed[groups])
