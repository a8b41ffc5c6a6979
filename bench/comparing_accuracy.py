"""Error of `estimate_divergence` on pairs of laws whose divergences are known.

python bench/comparing_accuracy.py [--pairs development|fresh] [--seeds 10]

The estimator was designed on the development pairs. The fresh ones were run only afterwards.
"""

import argparse
import math
import statistics
import time

import torch
from torch import Tensor
from torch import distributions as laws
from torch.distributions import Distribution

import fgan_ops
from fgan_train.measures.density_ratio import fit_ratio
from fgan_train.measures.divergence import activation_at, conjugate_at, estimate_from_ratio

SAMPLES = 20_000
TARGETED = ("kl", "js", "hellinger")
OTHERS = ("reverse_kl", "jeffrey", "total_variation", "pearson", "neyman")


def columns(law: Distribution, width: int) -> Distribution:
    return laws.Independent(law.expand(torch.Size([width])), 1)


def normal(width: int, mean: float = 0.0, deviation: float = 1.0) -> Distribution:
    return columns(laws.Normal(mean, deviation), width)


def chain(width: int, correlation: float, mean: float = 0.0) -> Distribution:
    lags = (torch.arange(width) - torch.arange(width).unsqueeze(1)).abs()
    return laws.MultivariateNormal(torch.full((width,), mean), correlation**lags)


def mixture(means: Tensor, deviation: float) -> Distribution:
    parts = laws.Independent(laws.Normal(means, deviation), 1)
    return laws.MixtureSameFamily(laws.Categorical(torch.ones(len(means))), parts)


def ring(modes: int, radius: float, deviation: float) -> Distribution:
    angles = torch.arange(modes) * 2 * math.pi / modes
    return mixture(radius * torch.stack([angles.cos(), angles.sin()], 1), deviation)


class RunningSums(laws.Transform):
    domain = codomain = laws.constraints.real_vector
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.diff(prepend=torch.zeros_like(y[..., :1]))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[:-1])


def mixed(law: Distribution) -> Distribution:
    """Running sums of the columns: the divergences stay, but no column is independent."""
    return laws.TransformedDistribution(law, [RunningSums()])


PAIRS = {
    "development": {
        "Gaussians, 1-D, shifted": (normal(1, 1.0), normal(1)),
        "Gaussians, 20-D, shifted": (normal(20, 0.2**0.5), normal(20)),
        "Gaussians, 10-D, correlated": (chain(10, 0.5), normal(10)),
        "ring of 8, Gaussian, 2-D": (ring(8, 2.0, 0.3), normal(2, 0.0, 1.5)),
        "gammas, 5-D": (columns(laws.Gamma(3.0, 1.0), 5), columns(laws.Gamma(2.0, 1.0), 5)),
        "Student t(3), 5-D, shifted": (
            columns(laws.StudentT(3.0, 0.7), 5),
            columns(laws.StudentT(3.0), 5),
        ),
    },
    "fresh": {
        "Gaussians, 3-D, wider": (normal(3, 0.3, 1.6), normal(3)),
        "Gaussians, 20-D, correlated": (chain(20, 0.6, 0.2), chain(20, 0.35)),
        "mixtures, 6-D": (mixture(2 * torch.eye(6)[:4], 0.8), mixture(torch.eye(6)[2:], 1.1)),
        "log-normals, 8-D": (
            columns(laws.LogNormal(0.3, 0.8), 8),
            columns(laws.LogNormal(0.0, 1.0), 8),
        ),
        "Laplace, Cauchy, 4-D": (
            columns(laws.Laplace(0.5, 1.0), 4),
            columns(laws.Cauchy(0.0, 1.0), 4),
        ),
        "Gumbel, Laplace, 12-D": (
            columns(laws.Gumbel(-0.3, 1.0), 12),
            columns(laws.Laplace(0.0, 1.0), 12),
        ),
        "sums of Student t(4), 6-D": (
            mixed(columns(laws.StudentT(4.0, 0.6, 0.8), 6)),
            mixed(columns(laws.StudentT(4.0), 6)),
        ),
        "equal Student t(2), 5-D": (columns(laws.StudentT(2.0), 5),) * 2,
    },
}


def true_values(p: Distribution, q: Distribution) -> dict[str, float]:
    """From the exact densities at 2 million draws. NaN if unsettled, or probably infinite."""
    x = torch.cat([p.sample((10**6,)), q.sample((10**6,))])
    d = (p.log_prob(x) - q.log_prob(x)).double().clamp(-300, 300)
    values = {"total_variation": float((d / 2).tanh().abs().mean())}
    for name in {*TARGETED, *OTHERS} - {*values}:
        terms = 2 * (d.sigmoid() * activation_at(d, name) - (-d).sigmoid() * conjugate_at(d, name))
        settled = terms.std() / math.sqrt(len(terms)) <= 0.02 * terms.mean().abs()
        finite = terms[(d.abs() == 300) & (terms > 100)].sum() <= 0.01 * terms.sum().abs()
        values[name] = float(terms.mean()) if settled and finite else math.nan
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", choices=list(PAIRS), default="fresh")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    names = (*TARGETED, *OTHERS)
    print("Each cell: the true value, then the median absolute error. * misses 5% and 0.01.")
    print(f"| pair | {' | '.join(names)} | slowest, CPU s |")
    for title, (p, q) in PAIRS[options.pairs].items():
        torch.manual_seed(1234)
        truth = true_values(p, q)
        errors: dict[str, list[float]] = {name: [] for name in names}
        seconds = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            start = time.process_time()
            # This is `estimate_divergence`, with one fit shared by all the divergences.
            fit = fit_ratio(p.sample((SAMPLES,)), q.sample((SAMPLES,)), None, seed)
            for name in names:
                estimate = estimate_from_ratio(fit, fgan_ops.get_divergence(name))
                errors[name].append(abs(estimate.value - truth[name]))
            seconds.append(time.process_time() - start)
        cells = []
        for name in names:
            error = statistics.median(errors[name])
            missed = name in TARGETED and error > max(0.05 * truth[name], 0.01)
            cells.append(
                "-" if math.isnan(error) else f"{truth[name]:.3f}, {error:.3f}" + "*" * missed
            )
        print(f"| {title} | {' | '.join(cells)} | {max(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    main()
