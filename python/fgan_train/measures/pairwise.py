"""Squared distances between two sets of rows, a cache-sized block at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

CPU_BLOCK = 512
GPU_BLOCK = 4096
SURVEY = 64
REPAIR_VALUES = 2**20


def squared_distance_blocks(
    x: Tensor, y: Tensor, *, upper: bool = False, exact: bool = True
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield (rows of x, rows of y, block). The caller may overwrite a block.

    With `upper`, only the blocks on and above the diagonal come. Without `exact`, nothing is read
    back from the device, and rows far from the rest lose their distances to each other.
    """
    # |x|^2 + |y|^2 - 2 x.y is one matrix product, but cancels unless the origin is near the data.
    centre = middle(y) if exact else y.mean(0)
    right = y - centre
    right = torch.cat([right, _squared_norms(right), torch.ones_like(right[:, :1])], dim=1)
    side = CPU_BLOCK if x.is_cpu else GPU_BLOCK
    for top in range(0, len(x), side):
        rows = slice(top, top + side)
        left = x[rows] - centre
        left = torch.cat([-2 * left, torch.ones_like(left[:, :1]), _squared_norms(left)], dim=1)
        for start in range(top if upper else 0, len(y), side):
            columns = slice(start, start + side)
            block = left @ right[columns].T
            if exact:
                _repair(block, left[:, -1:], x[rows], y[columns])
            yield rows, columns, block.clamp_min_(0)


def middle(rows: Tensor) -> Tensor:
    """A point among the rows that a few fill values cannot drag away."""
    return rows[:: 1 + len(rows) // SURVEY].median(0).values


def nearest(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of x, the squared distance to the nearest row of y, and its index."""
    distances = x.new_full((len(x),), torch.inf)
    indices = torch.zeros_like(distances, dtype=torch.int64)
    for rows, columns, block in squared_distance_blocks(x, y):
        distance, index = block.min(1)
        indices[rows] = torch.where(
            distance < distances[rows], index + columns.start, indices[rows]
        )
        distances[rows] = distances[rows].minimum(distance)
    return distances, indices


def _repair(block: Tensor, norms: Tensor, x: Tensor, y: Tensor) -> None:
    """Where the product has lost half of its digits, or overflowed, take differences instead."""
    least = norms * torch.finfo(block.dtype).eps ** 0.5
    if (block.amin(1, keepdim=True) >= least).all():
        return
    for pairs in (~(block >= least)).nonzero().split(max(1, REPAIR_VALUES // x.shape[1])):
        rows, columns = pairs.T
        block[rows, columns] = (x[rows] - y[columns]).square().sum(1)


def _squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vecdot(rows, rows).unsqueeze(1)
