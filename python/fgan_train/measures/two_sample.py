"""A permutation test of whether two sets of samples follow one law."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._common.checks import Samples, require_choice, require_positive
from .._common.image_layout import image_shape
from .._common.precision import plain_modes
from .._common.progress import with_progress
from .._common.seeding import seeded
from .column_views import has_full_covariance, inverse_root, normal_scores
from .copies import without_copies
from .cross_fitting import FEWEST_SAMPLES
from .density_ratio import held_out_scores
from .distances import EnergyKernel, GaussianKernel, Kernel, kernel_blocks, median_distance
from .image_critic import Pixels
from .samples import TwoSets, two_sets

Statistic = Literal["mmd", "energy"]
PERMUTATIONS = 999
GROUP = 2048
GROUPS_WITH_KERNELS = 6
MOST_IMBALANCE = 100
ORDERS = 4


class Evidence(NamedTuple):
    """The p-value of the whole, and of each column, allowing for the number of columns."""

    p_value: float
    of_columns: list[float]


class Looks(NamedTuple):
    """Matrices of the pooled samples, of which the first `first_count` are one side."""

    first_count: int
    by_column: list[Tensor]
    by_row: list[Tensor]


def two_sample_test(
    x: Samples,
    y: Samples,
    statistic: Statistic = "mmd",
    *,
    bandwidth: float | None = None,
    permutations: int = PERMUTATIONS,
    seed: int = 0,
) -> float:
    """The p-value, by permutation, of the hypothesis that x and y follow one law.

    By default it looks at each column's ranks, and by `statistic` at whole rows of them; images
    get a convolutional critic. With a `bandwidth` it is the plain statistic, in the data's units.
    """
    require_choice("statistic", statistic, ("mmd", "energy"))
    require_positive(permutations=permutations, bandwidth=bandwidth)
    sets = two_sets(x=x, y=y, at_least=2)
    if bandwidth is None:
        return find_evidence(without_copies(sets), statistic, permutations, seed).p_value
    kernel = GaussianKernel(float(bandwidth)) if statistic == "mmd" else EnergyKernel()
    first, second = sorted(sets[:2], key=len)
    with plain_modes(), seeded("test", int(seed)):
        pooled = torch.cat([first, second]).double()
        values, size = _discrepancies(
            kernel, pooled, _relabellings(pooled, len(first), permutations)
        )
    return _p_values(values, values[:1], rounding=1e-11 * size)[0]


@plain_modes()
def find_evidence(
    sets: TwoSets, statistic: Statistic = "mmd", permutations: int = PERMUTATIONS, seed: int = 0
) -> Evidence:
    """Several statistics share the relabellings, and the one that stands out most decides.

    All that is fitted to the pooled rows ignores their sides, so the p-value stays exact.
    """
    with seeded("test", int(seed), device=sets.first.device):
        x, y = (side[torch.randperm(len(side))] for side in sorted(sets[:2], key=len))
        y = y[: max(GROUP, MOST_IMBALANCE * len(x))]
        count, columns, views = (
            _of_images(x, y, sets.shape) if image_shape(sets.shape) else _of_tables(x, y)
        )
        of_columns, of_rows = _statistics(
            count, torch.cat(columns, 1), views, statistic, permutations
        )
    families = _standardised(of_columns).chunk(len(columns))
    strongest = torch.stack([family.amax(0) for family in families])
    overall = _standardised(torch.cat([strongest, of_rows])).amax(0)
    return Evidence(_p_values(overall, overall[:1])[0], _p_values(strongest[0], families[0][:, 0]))


def _of_tables(x: Tensor, y: Tensor) -> Looks:
    """Each column, and whole rows; then the same with the columns' correlations taken out."""
    scores = normal_scores(torch.cat([x, y]))
    if scores.shape[1] == 1 or not has_full_covariance(scores):
        return Looks(len(x), [scores], [scores])
    root = inverse_root(scores).double()
    whitened = (scores - scores.mean(0)) @ root
    # What the other columns leave unexplained of each. In float32, equal rows stay tied.
    residuals = normal_scores((whitened @ root).float())
    return Looks(len(x), [scores, residuals], [scores, whitened])


def _of_images(x: Tensor, y: Tensor, shape: tuple[int, ...]) -> Looks:
    """A critic learns on one half of the images. Its score is the only column of the other."""
    pixels = Pixels(torch.cat([x, y]), shape)
    x, y = pixels(x), pixels(y)
    if len(x) < FEWEST_SAMPLES:
        scores = torch.cat([x, y]).mean((1, 2, 3))
    else:
        (x, x_seen), (y, y_seen) = x.tensor_split(2), y.tensor_split(2)
        scores = held_out_scores(x_seen, y_seen, torch.cat([x, y]))
    return Looks(len(x), [normal_scores(scores.unsqueeze(1))], [torch.cat([x, y]).flatten(1)])


def _statistics(
    count: int, columns: Tensor, views: Sequence[Tensor], statistic: Statistic, permutations: int
) -> tuple[Tensor, Tensor]:
    """Of each column and each view, under each labelling. The first `count` rows are one side.

    Rows are relabelled within groups, whose statistics add up, so the cost is linear in the rows.
    """
    groups = min(math.ceil(len(columns) / GROUP), count // 2)
    sides = torch.arange(len(columns), device=columns.device).tensor_split([count])
    parts = list(zip(*(side.tensor_split(groups) for side in sides), strict=True))
    sums = columns.new_zeros(ORDERS, columns.shape[1], permutations + 1)
    of_rows = columns.new_zeros(len(views), permutations + 1)
    for index, (left, right) in enumerate(with_progress(parts, "testing")):
        rows = torch.cat([left, right])
        in_x = _relabellings(rows, len(left), permutations)
        sums += _rank_polynomials(columns[rows]).mT @ in_x.double()
        for place, view in enumerate(views if index < GROUPS_WITH_KERNELS else ()):
            pooled = view[rows].double()
            kernel: Kernel = EnergyKernel()
            if statistic == "mmd":
                kernel = GaussianKernel(
                    median_distance(pooled[:: 1 + len(rows) // 512]) / (1 + place)
                )
            of_rows[place] += _discrepancies(kernel, pooled, in_x)[0]
    # With these weights the sum is the start of the Anderson-Darling statistic's series.
    orders = torch.arange(1, ORDERS + 1, device=sums.device).view(-1, 1, 1)
    return (sums.square() / (orders * (orders + 1))).sum(0), of_rows


def _rank_polynomials(scores: Tensor) -> Tensor:
    """Legendre's, of the ranks: they see a column's place, spread, skew and tails."""
    ranks = torch.erf(scores / math.sqrt(2))
    values = [torch.special.legendre_polynomial_p(ranks, k) for k in range(1, ORDERS + 1)]
    return _standardised(torch.stack(values).mT).mT


def _relabellings(rows: Tensor, count: int, permutations: int) -> Tensor:
    """Whether each row is on the first side: as given, and then at random."""
    orders = (torch.randperm(len(rows)) < count for _ in range(permutations))
    return torch.stack([torch.arange(len(rows)) < count, *orders]).T.to(rows.device)


def _discrepancies(kernel: Kernel, pooled: Tensor, in_x: Tensor) -> tuple[Tensor, float]:
    """The unbiased statistic under each labelling, and the size of the terms that it sums.

    The first side should be the smaller, as the other's sum is found by subtraction.
    """
    n = int(in_x[:, 0].sum())
    m = len(pooled) - n
    # Every labelling s shares one pass over the kernel matrix K: it needs s'Ks and s'K1.
    within_x, from_x = pooled.new_zeros(2, in_x.shape[1])
    total = pooled.new_zeros(())
    for rows, columns, block in kernel_blocks(kernel.value, pooled, pooled, upper=True):
        left, right = in_x[rows].double(), in_x[columns].double()
        within_x += 2 * (left * (block @ right)).sum(0)
        from_x += block.sum(1) @ left + block.sum(0) @ right
        total += 2 * block.sum()
    across, within_y = from_x - within_x, total - 2 * from_x + within_x
    values = within_x / (n * (n - 1)) + within_y / (m * (m - 1)) - 2 * across / (n * m)
    return values, float(total.abs()) / (n + m) ** 2


def _standardised(values: Tensor) -> Tensor:
    """Along the last axis. What varies by rounding alone becomes zero."""
    deviation, mean = torch.std_mean(values, dim=-1, keepdim=True, correction=0)
    return (values - mean) / deviation.where(deviation > 1e-10, torch.inf)


def _p_values(values: Tensor, observed: Tensor, rounding: float = 1e-7) -> list[float]:
    """Ties must count, or discrete data rejects."""
    counts = (values >= observed.unsqueeze(1) - rounding).sum(1)
    return [count / len(values) for count in counts.tolist()]
