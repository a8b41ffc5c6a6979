"""The default critic for rows of numbers."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from .column_views import correction_network, has_full_covariance, inverse_root

BINS_PER_UNIT = 16
BIN_REACH = 4  # Normal scores beyond it share the last bin.
SMOOTHING_WIDTHS = (0.07, 0.15, 0.3)


class TableCritic(nn.Module):
    """The best of some ratios that have closed forms, corrected by a network.

    A network alone learns little of the tails, where few samples fall but KL has much weight.
    """

    def __init__(self, p: Tensor, q: Tensor, loss: Callable[[nn.Module], float]) -> None:
        super().__init__()
        starts = [*_gaussian_ratios(p, q), *_column_ratios(p, q)]
        self.start = min(starts, key=loss)
        self.trust = nn.Parameter(torch.ones(()))
        self.correction = correction_network(p.shape[2], 1, silent=True)

    def forward(self, views: Tensor) -> Tensor:
        return self.trust * self.start(views) + self.correction(views[:, 1:]).squeeze(1)


class _GaussianRatio(nn.Module):
    """Between two Gaussians in one view, each a mean and a whitening matrix or diagonal."""

    def __init__(self, view: int, means: list[Tensor], roots: list[Tensor]) -> None:
        super().__init__()
        self.view = view
        self.means, self.roots = nn.Buffer(torch.stack(means)), nn.Buffer(torch.stack(roots))
        logs = [
            root.log().sum() if root.dim() == 1 else root.double().slogdet()[1] for root in roots
        ]
        self.constant = float(logs[0] - logs[1])

    def forward(self, views: Tensor) -> Tensor:
        centred = views[:, self.view] - self.means.unsqueeze(1)
        white = centred * self.roots.unsqueeze(1) if self.roots.dim() == 2 else centred @ self.roots
        return self.constant + (white[1].square() - white[0].square()).sum(1) / 2


def _gaussian_ratios(p: Tensor, q: Tensor) -> Iterator[_GaussianRatio]:
    """Equal laws; then shared or separate covariances, diagonal or full, in the first two views."""
    zeros = p.new_zeros(p.shape[2])
    yield _GaussianRatio(0, [zeros, zeros], [zeros + 1, zeros + 1])
    for view in (0, 1):
        means = [side[:, view].mean(0) for side in (p, q)]
        separate = [side[:, view] - mean for side, mean in zip((p, q), means, strict=True)]
        for sides in ([torch.cat(separate)], separate):
            forms = [[(side.var(0) + 1e-3).rsqrt() for side in sides]]
            if all(map(has_full_covariance, sides)):
                forms.append([inverse_root(side) for side in sides])
            yield from (_GaussianRatio(view, means, [roots[0], roots[-1]]) for roots in forms)


class _ColumnRatio(nn.Module):
    """As if the columns were independent: a sum of tabulated functions of their normal scores."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table)

    def forward(self, views: Tensor) -> Tensor:
        place = _bin_place(views)
        lower = place.long().clamp_max(len(self.table) - 2)
        below, above = self.table.gather(0, lower), self.table.gather(0, lower + 1)
        return below.lerp(above, place - lower).sum(1)


def _column_ratios(p: Tensor, q: Tensor) -> Iterator[_ColumnRatio]:
    """From each column's histograms, smoothed to several degrees."""
    bins = torch.arange(2 * BIN_REACH * BINS_PER_UNIT + 1, device=p.device, dtype=p.dtype)
    shares = [
        side.new_zeros(len(bins), side.shape[2])
        .scatter_(0, _bin_place(side).round().long(), 1.0, reduce="add")
        .div(len(side))
        for side in (p, q)
    ]
    for width in SMOOTHING_WIDTHS:
        kernel = (-(((bins - bins.unsqueeze(1)) / (width * BINS_PER_UNIT)) ** 2) / 2).exp()
        p_mass, q_mass = (kernel @ share + 1 / (len(p) + len(q)) for share in shares)
        yield _ColumnRatio((p_mass / q_mass).log())


def _bin_place(views: Tensor) -> Tensor:
    return (views[:, 1].clamp(-BIN_REACH, BIN_REACH) + BIN_REACH) * BINS_PER_UNIT
