"""The log density ratio of two sets of samples, by cross-fitted logistic critics."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fgan_ops

from .._common.checks import Samples, as_rows, as_two_sets, require_one_layout
from .._common.devices import threads_for
from .._common.precision import full_precision, plain_modes
from .._common.seeding import seeded
from .column_views import Views, correction_network, has_full_covariance, inverse_root
from .cross_fitting import (
    FEWEST_SAMPLES,
    LEARNING_RATE,
    Split,
    draw,
    fit_with_early_stopping,
    splits,
)

BATCH = 256
SCORING_BATCH = 4096
USER_LEARNING_RATE = 2e-3  # A network of unknown depth takes gentler steps.
BINS_PER_UNIT = 16
BIN_REACH = 4  # Normal scores beyond it share the last bin.
SMOOTHING_WIDTHS = (0.07, 0.15, 0.3)


class LogDensityRatio(nn.Module):
    """A fitted log p/q. Call it on an array or tensor of samples, for one value each."""

    def __init__(
        self, prepare: nn.Module, critics: list[nn.Module], like: Tensor, shape: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.prepare, self.critics = prepare, nn.ModuleList(critics)
        self.example, self.shape = nn.Buffer(torch.zeros_like(like[:1])), shape

    @full_precision()
    def forward(self, samples: Samples) -> Tensor:
        rows = as_rows("samples", samples, at_least=1)
        if rows.shape[1] != self.example.shape[1]:
            raise ValueError(
                f"samples has width {rows.shape[1]}; the model was fitted on "
                f"width {self.example.shape[1]}"
            )
        require_one_layout(samples=np.shape(samples)[1:], p=self.shape)
        inputs = self.prepare(rows.to(self.example.device))
        return torch.stack([_score(critic, inputs) for critic in self.critics]).mean(0).to(rows)


class FittedRatio(NamedTuple):
    """The model, and each sample's log ratio by the critic that did not see it."""

    model: LogDensityRatio
    on_p: Tensor
    on_q: Tensor


def log_density_ratio(
    p: Samples, q: Samples, *, critic: nn.Module | None = None, seed: int = 0
) -> LogDensityRatio:
    """Fit log p(x)/q(x) to samples of each. `critic` is as in `estimate_divergence`."""
    return fit_ratio(p, q, critic, seed).model


@plain_modes()
def fit_ratio(p: Samples, q: Samples, critic: nn.Module | None, seed: int) -> FittedRatio:
    p_rows, q_rows = as_two_sets(p=p, q=q, at_least=FEWEST_SAMPLES)
    pooled, shape = torch.cat([p_rows, q_rows]), np.shape(p)[1:] or (1,)
    prepare: nn.Module
    if critic is None:
        prepare = Views(pooled)
    elif not isinstance(critic, nn.Module) or not list(critic.parameters()):
        raise TypeError(f"critic must be an nn.Module with parameters, not {critic!r}")
    else:
        prepare = _AsGiven(shape, next(critic.parameters()).dtype)
    p_inputs, q_inputs = prepare(pooled).split([len(p_rows), len(q_rows)])
    critics, on_p, on_q = [], [], []
    with seeded("ratio", seed, device=pooled.device):
        for p_split, q_split in zip(splits(p_inputs), splits(q_inputs), strict=True):
            start = _Critic(p_split, q_split) if critic is None else copy.deepcopy(critic)
            critics.append(_fit(start.to(pooled.device), p_split, q_split))
            on_p.append(_score(critics[-1], p_split.test))
            on_q.append(_score(critics[-1], q_split.test))
    model = LogDensityRatio(prepare, critics, pooled, shape).eval()
    return FittedRatio(model, torch.cat(on_p).double(), torch.cat(on_q).double())


def _fit(critic: nn.Module, p: Split, q: Split) -> nn.Module:
    def training_loss(model: nn.Module) -> Tensor:
        p_batch, q_batch = draw(p.train, BATCH), draw(q.train, BATCH)
        # One call, or batch normalisation would hide the very difference to be found.
        logits = model(torch.cat([p_batch, q_batch]))
        return fgan_ops.conjugate_loss(logits[: len(p_batch)], logits[len(p_batch) :], "js")

    lr = LEARNING_RATE if isinstance(critic, _Critic) else USER_LEARNING_RATE
    batch = p.train[:BATCH].flatten(1) if isinstance(critic, _Critic) else p.train[:BATCH]
    with threads_for(critic, batch):
        return fit_with_early_stopping(
            critic, training_loss, lambda m: _validation_loss(m, p, q), lr
        )


def _validation_loss(critic: nn.Module, p: Split, q: Split) -> Tensor:
    return fgan_ops.conjugate_loss(_score(critic, p.validation), _score(critic, q.validation), "js")


def _score(critic: nn.Module, inputs: Tensor) -> Tensor:
    logits = torch.cat([critic(batch) for batch in inputs.split(SCORING_BATCH)])
    if logits.numel() != len(inputs):
        raise ValueError(f"critic must give one logit a sample, not shape {tuple(logits.shape)}")
    return logits.flatten()


class _AsGiven(nn.Module):
    """Rows back in the samples' own shape, for a user's critic."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(shape), dtype

    def forward(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, *self.shape).to(self.dtype)


class _Critic(nn.Module):
    """The best of some ratios that have closed forms, corrected by a network.

    A network alone learns little of the tails, where few samples fall but KL has much weight.
    """

    def __init__(self, p: Split, q: Split) -> None:
        super().__init__()
        starts = [*_gaussian_ratios(p.train, q.train), *_column_ratios(p.train, q.train)]
        self.start = min(starts, key=lambda start: float(_validation_loss(start, p, q)))
        self.trust = nn.Parameter(torch.ones(()))
        self.correction = correction_network(p.train.shape[2], 1, silent=True)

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
