"""Mutual information: the KL divergence of a joint law from the product of its marginals.

In a batch's matrix of scores, the diagonal holds joint pairs and the rest independent ones.
"""

import math
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn

import fgan_ops

from .._common.checks import Samples, require_choice
from .._common.devices import threads_for
from .._common.precision import plain_modes
from .._common.progress import with_progress
from .._common.seeding import seeded
from .column_views import Views, correction_network, has_full_covariance, inverse_root
from .copies import without_copied_pairs
from .cross_fitting import FEWEST_SAMPLES, FOLDS, Split, draw, fit_with_early_stopping, splits
from .divergence import Estimate
from .samples import one_set

BATCH = 256
VALIDATION_BLOCK = 512
TEST_BLOCK = 2048
EMBEDDING = 32
CLIPS = (14.0, 6.0, 4.0, 2.0)  # The first is about the log of the pairs in a test block.


@plain_modes()
def mutual_information(
    x: Samples, y: Samples, *, estimator: Literal["nwj", "dv", "js"] = "js", seed: int = 0
) -> Estimate:
    """A lower bound on I(X; Y) in nats, from paired rows, on held-out pairs.

    "nwj" and "dv" train on their own bound. "js" trains on the steadier Jensen-Shannon bound,
    and reports the Donsker-Varadhan bound of that critic.
    """
    require_choice("estimator", estimator, ("nwj", "dv", "js"))
    x, y = one_set("x", x, at_least=FEWEST_SAMPLES), one_set("y", y, at_least=FEWEST_SAMPLES)
    if len(x) != len(y):
        raise ValueError(f"x and y must be paired, but have {len(x)} and {len(y)} rows")
    x, y = without_copied_pairs(x, y.to(x.device))
    x_views, y_views = _views(x), _views(y)
    terms = []
    with seeded("information", seed, device=x.device):
        folds = splits(torch.cat([x_views, y_views], dim=2), TEST_BLOCK)
        for split in with_progress(folds, "fitting critics", FOLDS):
            critic = _fit(split, x_views.shape[2], estimator)
            terms += [_terms(*critic(block)) for block in _blocks(split.test, TEST_BLOCK)]
    estimates = [_estimate(estimator, *each) for each in torch.cat(terms, dim=2)]
    return max(estimates, key=lambda each: each.value - 2 * each.stderr).warn_if_vague()


def _views(rows: Tensor) -> Tensor:
    """With one more column, the distance from the middle: heavy tails share a scale."""
    standard = Views(rows)(rows)[:, 0]
    if has_full_covariance(standard):
        standard = standard @ inverse_root(nn.functional.normalize(standard, dim=1))
    rows = torch.column_stack([rows, standard.norm(dim=1).asinh().to(rows)])
    return Views(rows)(rows)


def _terms(x: Tensor, y: Tensor) -> Tensor:
    """For each of several critics made from these factors' scores, and for each pair: its own
    score, and its mean ratio with the other pairs' halves.

    Any critic gives a bound, and a few wild scores would sink the plain one. So the scores are
    clipped at several levels, and also divided by their row's or column's mean, as InfoNCE does.
    """
    scores = (x @ y.T).clamp_(-CLIPS[0], CLIPS[0])
    ratios, count, terms = scores.exp_(), len(scores), []
    for clip in CLIPS:
        own = ratios.clamp_(math.exp(-clip), math.exp(clip)).diagonal().double()
        by_row, by_column = (ratios.sum(axis, dtype=torch.float64) for axis in (1, 0))
        terms += [
            [own.log(), (by_row + by_column - 2 * own) / (2 * count - 2)],
            [(count * own / (by_row * by_column).sqrt()).log(), torch.ones_like(own)],
        ]
    return torch.stack([torch.stack(pair) for pair in terms])


def _estimate(estimator: str, joint: Tensor, product: Tensor) -> Estimate:
    count, mass = len(joint), float(product.mean())
    if estimator == "nwj":
        value, slope = float(joint.mean()) - mass + 1, 1.0
    else:
        mass = max(mass, 1 / (count * min(count, TEST_BLOCK)))
        value, slope = float(joint.mean()) - math.log(mass), 1 / mass
    # Each pair enters the mean over the product twice, by its x and by its y.
    stderr = math.hypot(float((joint - 2 * slope * product).std()) / math.sqrt(count), 2 / count)
    barely_overlap = value > math.log(min(count / 5, TEST_BLOCK))
    return Estimate(
        max(value, 0.0), stderr, "mutual information", "I(X; Y) in nats", barely_overlap
    )


def _fit(split: Split, x_width: int, estimator: str) -> nn.Module:
    def validation_loss(critic: nn.Module) -> Tensor:
        blocks = _blocks(split.validation, VALIDATION_BLOCK)
        return torch.stack([_loss(estimator, *critic(block)) for block in blocks]).mean()

    def training_loss(critic: nn.Module) -> Tensor:
        return _loss(estimator, *critic(draw(split.train, BATCH)))

    starts = _gaussian_scores(split.train, x_width)
    start = min(starts, key=lambda start: float(validation_loss(start).nan_to_num(math.inf)))
    critic = _Critic(start, x_width, split.train.shape[2] - x_width).to(split.train.device)
    with threads_for(critic, split.train[:BATCH].flatten(1)):
        return fit_with_early_stopping(critic, training_loss, validation_loss)


def _loss(estimator: str, x: Tensor, y: Tensor) -> Tensor:
    """Minus the bound, for factors whose inner products stand for log ratios."""
    if estimator == "js":
        return fgan_ops.pairwise_loss(x, y, "js")
    loss = fgan_ops.pairwise_loss(x, y, "kl", bias=1)  # A `kl` logit is the log ratio plus 1.
    if estimator == "nwj":
        return loss
    joint = torch.linalg.vecdot(x, y).mean()
    mass = loss + joint + 1  # The mean ratio off the diagonal.
    return mass.clamp_min(1e-4).log() - joint


def _blocks(pairs: Tensor, size: int) -> tuple[Tensor, ...]:
    return pairs.tensor_split(math.ceil(len(pairs) / size))


class _GaussianScores(nn.Module):
    """The log ratio of a joint Gaussian in one view, by its canonical correlations."""

    def __init__(
        self, view: int, mean: Tensor, x_axes: Tensor, y_axes: Tensor, rho: Tensor
    ) -> None:
        super().__init__()
        self.view, self.mean, self.rho = view, nn.Buffer(mean), nn.Buffer(rho)
        self.x_axes, self.y_axes = nn.Buffer(x_axes), nn.Buffer(y_axes)

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Features of x and of y whose inner products are the scores."""
        x, y = (pairs[:, self.view] - self.mean).tensor_split([len(self.x_axes)], dim=1)
        x, y, rest = x @ self.x_axes, y @ self.y_axes, 1 - self.rho.square()
        x_own, y_own = ((-self.rho.square() / (2 * rest) * z.square()).sum(1) for z in (x, y))
        ones = torch.ones_like(x_own)
        return (
            torch.column_stack([x * self.rho / rest, x_own - rest.log().sum() / 2, ones]),
            torch.column_stack([y, ones, y_own]),
        )


def _gaussian_scores(pairs: Tensor, x_width: int) -> Iterator[_GaussianScores]:
    """Independence; then, in the first two views, the strongest 1, 2, 4, ... correlations."""
    width = pairs.shape[2]
    none = pairs.new_zeros(width, 0)
    yield _GaussianScores(0, none.sum(1), none[:x_width], none[x_width:], none[0])
    for view in (0, 1) if has_full_covariance(pairs) else ():
        mean = pairs[:, view].mean(0)
        x, y = (pairs[:, view] - mean).tensor_split([x_width], dim=1)
        x_root, y_root = inverse_root(x), inverse_root(y)
        cross = (x @ x_root).T @ (y @ y_root) / (len(pairs) - 1)
        left, rho, right = torch.linalg.svd(cross, full_matrices=False)
        x_axes, y_axes, rho = x_root @ left, y_root @ right.T, rho.clamp_max(0.9999)
        for rank in (2**power for power in range(len(rho).bit_length() + 1)):
            yield _GaussianScores(view, mean, x_axes[:, :rank], y_axes[:, :rank], rho[:rank])


class _Critic(nn.Module):
    """Gaussian scores, corrected by the inner product of two learned embeddings."""

    def __init__(self, start: _GaussianScores, x_width: int, y_width: int) -> None:
        super().__init__()
        self.start, self.x_width = start, x_width
        self.trust = nn.Parameter(torch.ones(()))
        self.x_network = correction_network(x_width, EMBEDDING, silent=True)
        self.y_network = correction_network(y_width, EMBEDDING, silent=False)

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        x, y = pairs[:, 1:].tensor_split([self.x_width], dim=2)
        x_start, y_start = self.start(pairs)
        x = torch.cat([self.trust * x_start, self.x_network(x)], dim=1)
        return x, torch.cat([y_start, self.y_network(y)], dim=1)
