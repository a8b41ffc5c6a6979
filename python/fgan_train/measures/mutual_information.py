"""Mutual information: the KL divergence of a joint law from the product of its marginals.

In a batch's matrix of scores, the diagonal holds joint pairs and the rest independent ones.
"""

import math
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn

import fgan_ops

from .._common.checks import Samples, as_rows, require_choice
from .._common.devices import threads_for
from .._common.precision import plain_modes
from .._common.seeding import seeded
from .column_views import Views, correction_network, has_full_covariance, inverse_root
from .cross_fitting import FEWEST_SAMPLES, Split, draw, fit_with_early_stopping, splits
from .divergence import Estimate

BATCH = 256
VALIDATION_BLOCK = 256
TEST_BLOCK = 2048
EMBEDDING = 32
LARGEST_SCORE = 14.0  # About the log of the pairs in a test block: none can vouch for more.


@plain_modes()
def mutual_information(
    x: Samples, y: Samples, *, estimator: Literal["nwj", "dv", "js"] = "js", seed: int = 0
) -> Estimate:
    """A lower bound on I(X; Y) in nats, from paired rows, on held-out pairs.

    "nwj" and "dv" train on their own bound. "js" trains on the steadier Jensen-Shannon bound,
    and reports the Donsker-Varadhan bound of that critic.
    """
    require_choice("estimator", estimator, ("nwj", "dv", "js"))
    x = as_rows("x", x, at_least=FEWEST_SAMPLES)
    y = as_rows("y", y, at_least=FEWEST_SAMPLES).to(x.device)
    if len(x) != len(y):
        raise ValueError(f"x and y must be paired, but have {len(x)} and {len(y)} rows")
    x_views, y_views = Views(x)(x), Views(y)(y)
    joint, product = [], []
    with seeded("information", seed, device=x.device):
        for split in splits(torch.cat([x_views, y_views], dim=2)):
            critic = _fit(split, x_views.shape[2], estimator)
            for block in _blocks(split.test, TEST_BLOCK):
                scores = critic(block).clamp_max(LARGEST_SCORE)
                joint.append(scores.diagonal().double())
                ratios = scores.exp().fill_diagonal_(0)
                product.append((ratios.sum(0) + ratios.sum(1)).double() / (2 * len(block) - 2))
    return _estimate(torch.cat(joint), torch.cat(product), estimator).warn_if_vague()


def _estimate(joint: Tensor, product: Tensor, estimator: str) -> Estimate:
    """From each pair's own score, and its mean ratio with the other pairs' halves."""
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
        return torch.stack([_loss(critic(block), estimator) for block in blocks]).mean()

    starts = _gaussian_scores(split.train, x_width)
    start = min(starts, key=lambda start: float(validation_loss(start).nan_to_num(math.inf)))
    critic = _Critic(start, x_width, split.train.shape[2] - x_width).to(split.train.device)
    with threads_for(critic, split.train[:BATCH].flatten(1)):
        return fit_with_early_stopping(
            critic, lambda model: _loss(model(draw(split.train, BATCH)), estimator), validation_loss
        )


def _loss(scores: Tensor, estimator: str) -> Tensor:
    """Minus the bound, for scores that stand for log ratios."""
    count, joint = len(scores), scores.diagonal()
    others = ~torch.eye(count, dtype=torch.bool, device=scores.device)
    if estimator == "js":
        weight = others * (count / (count - 1))  # The mean divides by the masked entries too.
        return fgan_ops.conjugate_loss(joint, scores, "js", fake_weight=weight)
    # `kl` has b(v) = exp(v - 1), so this is the mean ratio off the diagonal.
    total = fgan_ops.conjugate_loss(None, scores, "kl", fake_weight=others, reduction="sum")
    mass = total * (math.e / (count * (count - 1)))
    return (mass - 1 if estimator == "nwj" else mass.log()) - joint.mean()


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

    def factors(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Features of x and of y whose inner products are the scores."""
        x, y = (pairs[:, self.view] - self.mean).tensor_split([len(self.x_axes)], dim=1)
        x, y, rest = x @ self.x_axes, y @ self.y_axes, 1 - self.rho.square()
        x_own, y_own = ((-self.rho.square() / (2 * rest) * z.square()).sum(1) for z in (x, y))
        ones = torch.ones_like(x_own)
        return (
            torch.column_stack([x * self.rho / rest, x_own - rest.log().sum() / 2, ones]),
            torch.column_stack([y, ones, y_own]),
        )

    def forward(self, pairs: Tensor) -> Tensor:
        x, y = self.factors(pairs)
        return x @ y.T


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
        self.x_network = correction_network(x_width, EMBEDDING, silent=True)
        self.y_network = correction_network(y_width, EMBEDDING, silent=False)

    def forward(self, pairs: Tensor) -> Tensor:
        x, y = pairs[:, 1:].tensor_split([self.x_width], dim=2)
        x_start, y_start = self.start.factors(pairs)
        x = torch.cat([x_start, self.x_network(x)], dim=1)
        return x @ torch.cat([y_start, self.y_network(y)], dim=1).T
