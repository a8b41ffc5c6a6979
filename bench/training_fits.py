"""Does the default trainer minimise the divergence named? A Gaussian, fitted to random mixtures.

python bench/training_fits.py [--mixtures 10] [--seed 100]
"""

import argparse
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import norm
from torch import nn

from fgan_train import Trainer, networks

GRID, SPACING = np.linspace(-20, 20, 8001, retstep=True)
# Of the two log densities, and written without fgan_ops.
INTEGRANDS = {
    "kl": lambda p, q: np.exp(p) * (p - q),
    "reverse_kl": lambda p, q: np.exp(q) * (q - p),
    "hellinger": lambda p, q: (np.exp(p / 2) - np.exp(q / 2)) ** 2,
    "pearson": lambda p, q: np.exp(2 * p - q) - np.exp(p),
}


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    deviations: np.ndarray


class Errors(NamedTuple):
    """From the nearest local optimum. The last two are shares of the exact value."""

    mean: float
    deviation: float
    divergence: float
    metric: float


def random_mixture(seed: int) -> Mixture:
    """Two or three modes, with means at least 1.5 apart."""
    random = np.random.default_rng(seed)
    count = random.integers(2, 4)
    means = random.uniform(1.5, 9 / count, count).cumsum()
    means += random.uniform(-1, 1) - means.mean()
    return Mixture(random.dirichlet([4] * count), means, random.uniform(0.3, 0.8, count))


def fit_errors(name: str, mixture: Mixture, seed: int = 0, **options: Any) -> Errors:
    weights, means, deviations = mixture
    log_p = logsumexp(norm.logpdf(GRID[:, None], means, deviations), 1, weights)

    def exact(fit: np.ndarray) -> float:
        return INTEGRANDS[name](log_p, norm.logpdf(GRID, *fit)).sum() * SPACING

    random = np.random.default_rng(seed)
    mode = random.choice(len(weights), (100_000, 1), p=weights)
    torch.manual_seed(seed)
    critic = networks.mlp_critic((1,), (64, 64), activation=nn.Tanh)
    trainer = Trainer(networks.Gaussian(0.5, 1.35), critic, 1, name, lr=3e-3, seed=seed, **options)
    data = random.normal(means[mode], deviations[mode])
    rows = trainer.fit(data, 2500, batch_size=512, progress=False)
    fit = np.array([trainer.averaged.mu.item(), abs(trainer.averaged.sigma.item())])
    best, reached = minimize(exact, fit, method="Nelder-Mead"), exact(fit)
    return Errors(*(fit - best.x), reached / best.fun - 1, rows[-1]["divergence"] / reached - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixtures", type=int, default=10)
    parser.add_argument("--seed", type=int, default=100, help="of the first mixture")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.mixtures)
    print("| divergence | within 0.05 | median, worst error | worst excess | metric's worst |")
    for name in INTEGRANDS:
        errors = np.abs([fit_errors(name, random_mixture(seed), seed) for seed in seeds])
        fits, (excess, metric) = errors[:, :2].max(1), errors[:, 2:].max(0)
        cells = f"{(fits <= 0.05).sum()} of {len(fits)} | {np.median(fits):.3f}, {fits.max():.3f}"
        print(f"| `{name}` | {cells} | {excess:.1%} | {metric:.0%} |", flush=True)
