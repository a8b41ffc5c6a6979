"""Views of a table that do not depend on its columns' units, for the default critics."""

import torch
from torch import Tensor, nn

KNOTS = 65
FULL_COVARIANCE_UP_TO_WIDTH = 256
HIDDEN = 64
FILL_DISTANCE = 1e4


class Views(nn.Module):
    """Maps rows to (rows, 3, width): standardised, as normal scores, and tamed and whitened.

    Gaussian data is simplest in the first view, skewed and heavy-tailed data in the second, and
    closely correlated columns in the third. Constant columns are dropped.
    """

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        varies = rows.amax(0) > rows.amin(0)
        varies[0] |= ~varies.any()
        self.varies = nn.Buffer(varies)
        ordered = rows[:, varies].sort(0).values
        self.reach = -float(torch.special.ndtri(torch.tensor(1 / (len(rows) + 1))))
        levels = torch.special.ndtr(torch.linspace(-self.reach, self.reach, KNOTS).double())
        knots = ordered[(levels * (len(rows) - 1)).round().long()].double()
        low, middle, high = (ordered[len(rows) * k // 6].double() for k in (1, 3, 5))
        # The quantiles of a mostly constant column coincide; its range keeps it in bounds.
        spread = torch.where(high > low, (high - low) / 2, (knots[-1] - knots[0]) / 4)
        middle, spread = _without_fill_values(ordered, middle, spread)
        self.middle, self.spread = nn.Buffer(middle), nn.Buffer(spread.where(spread > 0, 1))
        self.knots = nn.Buffer(((knots - self.middle) / self.spread).T.float().contiguous())
        tamed = _tame(self._standardise(rows))
        # Indicators add up to 1, and whitening would make that constant huge.
        self.mean = nn.Buffer(tamed.mean(0))
        self.whitening = nn.Buffer(inverse_root(tamed)) if has_full_covariance(tamed) else None

    def forward(self, rows: Tensor) -> Tensor:
        standard = self._standardise(rows)
        tamed = _tame(standard)
        whitened = tamed if self.whitening is None else (tamed - self.mean) @ self.whitening
        return torch.stack([standard, self._normal_scores(standard), whitened], dim=1)

    def _standardise(self, rows: Tensor) -> Tensor:
        return ((rows[:, self.varies] - self.middle) / self.spread).clamp(-1e6, 1e6).float()

    def _normal_scores(self, standard: Tensor) -> Tensor:
        columns = standard.T.contiguous()
        upper = torch.searchsorted(self.knots, columns).clamp(1, KNOTS - 1)
        low, high = self.knots.gather(1, upper - 1), self.knots.gather(1, upper)
        place = upper - 1 + ((columns - low) / (high - low).clamp_min(1e-20)).clamp(0, 1)
        return (self.reach * (2 * place / (KNOTS - 1) - 1)).T


def normal_scores(rows: Tensor) -> Tensor:
    """Each value as the normal quantile of its rank in its column. Ties share their mean rank."""
    ordered, order = rows.T.contiguous().sort(1)
    twice = sum(torch.searchsorted(ordered, ordered, right=right) for right in (False, True))
    scores = torch.special.ndtri(torch.as_tensor(twice).double() / (2 * len(rows)))
    return torch.empty_like(scores).scatter_(1, order, scores).T


def correction_network(width: int, outputs: int, *, silent: bool) -> nn.Sequential:
    """A small network on the last two views. A `silent` one starts by giving zeros."""
    last = nn.Linear(HIDDEN, outputs)
    if silent:
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
    hidden = [nn.Linear(2 * width, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU()]
    return nn.Sequential(nn.Flatten(), *hidden, last).float()


def has_full_covariance(rows: Tensor) -> bool:
    """Whether a covariance matrix is both cheap and well enough determined."""
    return rows.shape[-1] <= min(FULL_COVARIANCE_UP_TO_WIDTH, len(rows) // 4)


def inverse_root(rows: Tensor) -> Tensor:
    """The symmetric matrix that whitens `rows`."""
    values, vectors = torch.linalg.eigh(torch.atleast_2d(rows.double().T.cov()))
    return ((vectors / (values.clamp_min(0) + 1e-6).sqrt()) @ vectors.T).float()


def _without_fill_values(ordered: Tensor, middle: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """A fill value such as 1e36 can hold any share of the rows, but is only one distinct value."""
    gaps = ordered.double().diff(dim=0)
    rises = gaps > 0
    inner = gaps.where(rises, torch.nan).nanmedian(0).values * rises.sum(0)
    centre = ordered[:-1].double().where(rises, torch.nan).nanmedian(0).values
    filled = torch.maximum(spread, (middle - centre).abs()) > FILL_DISTANCE * inner
    return centre.where(filled, middle), inner.where(filled, spread)


def _tame(standard: Tensor) -> Tensor:
    return 2 * (standard / 2).asinh()
