"""Does the default trainer minimise the divergence named? A Gaussian, fitted to random mixtures.

python bench/training_fits.py [--mixtures 10] [--seed 100] [--ideal]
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
SAMPLES = 100_000
START = (0.5, 1.35)  # The generator's mean and deviation.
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

    def log_density(self) -> np.ndarray:
        return logsumexp(norm.logpdf(GRID[:, None], self.means, self.deviations), 1, self.weights)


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
    log_p = mixture.log_density()

    def exact(fit: np.ndarray) -> float:
        return INTEGRANDS[name](log_p, norm.logpdf(GRID, *fit)).sum() * SPACING

    random = np.random.default_rng(seed)
    mode = random.choice(len(weights), (SAMPLES, 1), p=weights)
    torch.manual_seed(seed)
    critic = networks.mlp_critic((1,), (64, 64), activation=nn.Tanh)
    trainer = Trainer(networks.Gaussian(*START), critic, 1, name, lr=3e-3, seed=seed, **options)
    data = random.normal(means[mode], deviations[mode])
    rows = trainer.fit(data, 2500, batch_size=512, progress=False)
    learned = trainer.averaged.state_dict()
    fit = np.array([learned["mu"].item(), abs(learned["sigma"].item())])
    best, reached = minimize(exact, fit, method="Nelder-Mead"), exact(fit)
    mean, deviation = fit - best.x
    return Errors(mean, deviation, reached / best.fun - 1, rows[-1]["divergence"] / reached - 1)


def ideal_error(mixture: Mixture) -> float:
    """Of `reverse_kl`, with a critic that is exact as far as the data reaches, and flat beyond."""
    log_p = mixture.log_density()
    below, slope = np.exp(log_p).cumsum() * SPACING, np.gradient(log_p, SPACING)

    def descend(fit: np.ndarray, seen: np.ndarray | bool) -> np.ndarray:
        for _ in range(1500):
            z = (GRID - fit[0]) / fit[1]
            pull = norm.pdf(z) / fit[1] * SPACING * seen * (slope + z / fit[1])
            fit = fit + 0.05 * np.array([pull.sum(), pull @ z])
        return fit

    fit = descend(np.array(START), np.minimum(below, 1 - below) > 1 / SAMPLES)
    return np.abs(fit - descend(fit, True)).max()


def print_row(name: str, errors: np.ndarray, *more: str) -> None:
    within = f"{(errors <= 0.05).sum()} of {len(errors)}"
    cells = name, within, f"{np.median(errors):.3f}, {errors.max():.3f}", *more
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixtures", type=int, default=10)
    parser.add_argument("--seed", type=int, default=100, help="of the first mixture")
    parser.add_argument("--ideal", action="store_true", help="no training: an ideal critic's row")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.mixtures)
    print("| divergence | within 0.05 | median, worst error | worst excess | metric's worst |")
    if arguments.ideal:
        print_row("ideal", np.array([ideal_error(random_mixture(seed)) for seed in seeds]))
    else:
        for name in INTEGRANDS:
            errors = np.abs([fit_errors(name, random_mixture(seed), seed) for seed in seeds])
            excess, metric = errors[:, 2:].max(0)
            print_row(f"`{name}`", errors[:, :2].max(1), f"{excess:.1%}", f"{metric:.0%}")
