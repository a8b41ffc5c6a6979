"""A permutation test of whether two sets of samples follow one law."""

from typing import Literal

import torch

from .._common.checks import Samples, as_two_sets, require_choice, require_positive
from .distances import EnergyKernel, Kernel, gaussian_kernel, kernel_blocks


@torch.no_grad()
def two_sample_test(
    x: Samples,
    y: Samples,
    statistic: Literal["mmd", "energy"] = "mmd",
    *,
    bandwidth: float | None = None,
    permutations: int = 999,
    seed: int = 0,
) -> float:
    """The p-value, by permutation, of the hypothesis that x and y follow one law."""
    require_choice("statistic", statistic, ("mmd", "energy"))
    require_positive(permutations=permutations)
    x, y = as_two_sets(x=x, y=y, at_least=2)
    kernel: Kernel = gaussian_kernel(x, y, bandwidth) if statistic == "mmd" else EnergyKernel()
    x, y = sorted((x, y), key=len)  # The larger set's sum is found by subtraction.
    pooled, n, m = torch.cat([x, y]).double(), len(x), len(y)
    generator = torch.Generator().manual_seed(int(seed))
    orders = (torch.randperm(n + m, generator=generator) < n for _ in range(permutations))
    in_x = torch.stack([torch.arange(n + m) < n, *orders], dim=1).to(pooled.device)

    # Every relabelling shares one pass over the kernel matrix K: it needs s'Ks and s'K1.
    within_x, from_x = pooled.new_zeros(2, permutations + 1)
    total = pooled.new_zeros(())
    for rows, columns, block in kernel_blocks(kernel.value, pooled, pooled, upper=True):
        left, right = in_x[rows].double(), in_x[columns].double()
        within_x += 2 * (left * (block @ right)).sum(0)
        from_x += block.sum(1) @ left + block.sum(0) @ right
        total += 2 * block.sum()
    across, within_y = from_x - within_x, total - 2 * from_x + within_x
    values = within_x / (n * (n - 1)) + within_y / (m * (m - 1)) - 2 * across / (n * m)
    rounding = 1e-11 * total.abs() / (n + m) ** 2  # Ties must count, or discrete data rejects.
    return int((values >= values[0] - rounding).sum()) / (permutations + 1)
