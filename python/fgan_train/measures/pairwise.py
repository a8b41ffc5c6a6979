"""Squared distances between two sets of rows, a cache-sized block at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

CPU_BLOCK = 512
GPU_BLOCK = 4096


def squared_distance_blocks(
    x: Tensor, y: Tensor, *, upper: bool = False
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield (rows of x, rows of y, block). The caller may overwrite a block.

    With `upper`, only the blocks on and above the diagonal come.
    """
    # |x|^2 + |y|^2 - 2 x.y is one matrix product, but cancels unless the origin is near the data.
    centre = y.mean(0)
    right = y - centre
    right = torch.cat([right, _squared_norms(right), torch.ones_like(right[:, :1])], dim=1)
    side = CPU_BLOCK if x.is_cpu else GPU_BLOCK
    for top in range(0, len(x), side):
        rows = slice(top, top + side)
        left = x[rows] - centre
        left = torch.cat([-2 * left, torch.ones_like(left[:, :1]), _squared_norms(left)], dim=1)
        for start in range(top if upper else 0, len(y), side):
            columns = slice(start, start + side)
            yield rows, columns, (left @ right[columns].T).clamp_min_(0)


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


def _squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vecdot(rows, rows).unsqueeze(1)
