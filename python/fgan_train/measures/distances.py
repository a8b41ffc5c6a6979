"""Distances between two sets of samples that need no critic: MMD and the energy distance."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.checks import Samples, require_positive
from .._common.devices import to_device
from .pairwise import middle, squared_distance_blocks
from .samples import two_sets

MEDIAN_POINTS = 2048
NEGLIGIBLE_EXPONENT = -700.0  # Beyond it, exp takes its slow path towards subnormal numbers.


class Kernel(Protocol):
    """A function k of the squared distance. Both methods may overwrite their argument."""

    def value(self, squared: Tensor) -> Tensor: ...
    def slope(self, squared: Tensor) -> Tensor: ...


@dataclass
class GaussianKernel:
    """exp(-r^2 / 2h^2)"""

    bandwidth: Tensor | float

    def value(self, squared: Tensor) -> Tensor:
        return squared.mul_(-0.5 / self.bandwidth**2).clamp_min_(NEGLIGIBLE_EXPONENT).exp_()

    def slope(self, squared: Tensor) -> Tensor:
        return self.value(squared).mul_(-0.5 / self.bandwidth**2)


class EnergyKernel:
    """-r, with no slope between equal points."""

    def value(self, squared: Tensor) -> Tensor:
        return squared.sqrt_().neg_()

    def slope(self, squared: Tensor) -> Tensor:
        return squared.rsqrt_().mul_(-0.5).nan_to_num_(nan=math.nan, neginf=0.0)


def mmd(x: Samples, y: Samples, *, bandwidth: float | None = None, unbiased: bool = True) -> Tensor:
    """The squared maximum mean discrepancy under the kernel exp(-r^2 / 2h^2).

    h is `bandwidth`, by default the median distance in the pooled samples, taken as a constant.
    """
    x, y, *_ = two_sets(x=x, y=y, at_least=1 + unbiased)
    return discrepancy(x, y, [gaussian_kernel(x, y, bandwidth)], unbiased, exact=True)


def energy_distance(x: Samples, y: Samples, *, unbiased: bool = True) -> Tensor:
    """2 E|x - y| - E|x - x'| - E|y - y'|."""
    x, y, *_ = two_sets(x=x, y=y, at_least=1 + unbiased)
    return discrepancy(x, y, [EnergyKernel()], unbiased, exact=True)


def discrepancy(
    x: Tensor, y: Tensor, kernels: Sequence[Kernel], unbiased: bool = True, *, exact: bool = False
) -> Tensor:
    """The sum over `kernels` of E k(x, x') + E k(y, y') - 2 E k(x, y).

    It reads nothing back from the device, unless it must be `exact` beside huge values.
    """
    dtype, n, m = x.dtype, len(x), len(y)
    # The three means cancel, and so does each squared distance: float32 would not do.
    x, y = x.double(), y.double()
    total = x.new_zeros(())
    for kernel in kernels:
        for side, count in ((x, n), (y, m)):
            # torch.compile cannot trace a function that is given one tensor twice.
            pairs = 2 * _KernelSum.apply(side, side.view_as(side), kernel, True, exact)
            if unbiased:
                total = total + pairs / (count * (count - 1))
            else:
                total = total + (pairs + count * kernel.value(x.new_zeros(()))) / count**2
        total = total - 2 * _KernelSum.apply(x, y, kernel, False, exact) / (n * m)
    return total.to(dtype)


@torch.no_grad()
def median_distance(*sets: Tensor) -> Tensor:
    """Over the pooled rows, or a fixed random choice of them.

    Where most rows are equal, the mean distance between unequal ones stands in for that zero.
    """
    pooled = torch.cat(sets)
    if len(pooled) > MEDIAN_POINTS:
        pooled = pooled[_median_rows(len(pooled), pooled.device)]
    distances = torch.pdist(pooled.double())
    halves = (len(distances) + 1) // 2, len(distances) // 2 + 1
    median = torch.stack([distances.kthvalue(k).values for k in halves]).mean()
    apart = (distances.sum() / distances.count_nonzero()).nan_to_num(1.0)
    return median.where(median > 0, apart)


@cache
def _median_rows(count: int, device: torch.device) -> Tensor:
    """Kept on the device for good, since a CUDA graph can neither copy them there nor own them."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return to_device(order[:MEDIAN_POINTS].clone(), device)


def gaussian_kernel(x: Tensor, y: Tensor, bandwidth: float | None) -> GaussianKernel:
    require_positive(bandwidth=bandwidth)
    return GaussianKernel(median_distance(x, y) if bandwidth is None else float(bandwidth))


class _KernelSum(torch.autograd.Function):
    """The sum of k(x_i, y_j) over all pairs, or with `upper`, where y is x, over i < j.

    Backward makes the blocks again instead of keeping them.
    """

    @staticmethod
    def forward(
        context: Any, x: Tensor, y: Tensor, kernel: Kernel, upper: bool, exact: bool
    ) -> Tensor:
        context.save_for_backward(x, None if upper else y)
        context.kernel, context.upper, context.exact = kernel, upper, exact
        total = x.new_zeros(())
        for _, _, block in kernel_blocks(kernel.value, x, y, upper, exact):
            total += block.sum()
        return total

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, y = context.saved_tensors
        y = x if context.upper else y
        centre = middle(y) if context.exact else y.mean(0)
        x_gradient, y_gradient = torch.zeros_like(x), torch.zeros_like(y)
        blocks = kernel_blocks(context.kernel.slope, x, y, context.upper, context.exact)
        for rows, columns, slope in blocks:
            left, right = x[rows] - centre, y[columns] - centre
            x_gradient[rows] += slope.sum(1, keepdim=True) * left - slope @ right
            y_gradient[columns] += slope.sum(0).unsqueeze(1) * right - slope.T @ left
        return 2 * upstream * x_gradient, 2 * upstream * y_gradient, None, None, None


def kernel_blocks(
    function: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, upper: bool, exact: bool = True
) -> Iterator[tuple[slice, slice, Tensor]]:
    """`function` of the squared distances. With `upper`, only above the diagonal."""
    for rows, columns, block in squared_distance_blocks(x, y, upper=upper, exact=exact):
        block = function(block)
        yield rows, columns, block.triu_(1) if upper and rows == columns else block
