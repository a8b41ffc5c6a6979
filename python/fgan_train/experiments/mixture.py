"""The paper's Table 3: a Gaussian fitted to a mixture, learned and by quadrature."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

import fgan_ops

from .._common.devices import one_thread
from .._common.seeding import seeded, stratified
from ..networks import Gaussian, mlp_critic
from ..training.adversarial import Trainer

TABLE_3 = ("kl", "reverse_kl", "js", "jeffrey", "pearson")
EXPONENTIAL = ("jeffrey", "pearson")  # Their optimal logits grow as the ratio, not as its log.
WEIGHTS, MEANS, DEVIATIONS = (0.33, 0.67), (-1.0, 2.0), (0.25, math.sqrt(2))
BATCH = 1024
STEPS = 3000
LEARNING_RATE = 1e-2
GRID = torch.linspace(-16, 18, 6801, dtype=torch.float64)
GRID_SPACING = float(GRID[1] - GRID[0])


class Fit(NamedTuple):
    objective: float
    mu: float
    sigma: float


def mixture_log_density(x: Tensor) -> Tensor:
    parts = zip(WEIGHTS, MEANS, DEVIATIONS, strict=True)
    return torch.stack([math.log(w) + Normal(m, s).log_prob(x) for w, m, s in parts]).logsumexp(0)


def exact_divergence(divergence: str, mu: Tensor, sigma: Tensor) -> Tensor:
    """D_f(P || N(mu, sigma^2)) by quadrature."""
    log_p, log_q = mixture_log_density(GRID), Normal(mu, sigma).log_prob(GRID)
    if fgan_ops.get_divergence(divergence).name == "total_variation":
        return (log_p.exp() - log_q.exp()).abs().sum() * GRID_SPACING / 2
    d = log_p - log_q
    a = fgan_ops.activation(d, divergence, critic_divergence="gan")
    b = fgan_ops.conjugate(d, divergence, critic_divergence="gan")
    return (log_p.exp() * a - log_q.exp() * b).sum() * GRID_SPACING


def exact_fit(divergence: str) -> Fit:
    mu = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    log_sigma = torch.tensor(0.6, dtype=torch.float64, requires_grad=True)
    search = torch.optim.LBFGS([mu, log_sigma], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        search.zero_grad()
        value = exact_divergence(divergence, mu, log_sigma.exp())
        value.backward()
        return value.detach()

    search.step(objective)
    return Fit(objective().item(), mu.item(), log_sigma.exp().item())


def learn_fit(
    divergence: str,
    seed: int = 0,
    *,
    steps: int = STEPS,
    frozen: Fit | None = None,
    on_step: Callable[[], object] = lambda: None,
) -> Fit:
    """Fit by the single-step method. With `frozen`, Q stays there and only the critic learns."""
    with seeded("mixture", seed), one_thread():
        model = Gaussian(frozen.mu, frozen.sigma) if frozen else Gaussian()
        critic = _Critic(stretched=fgan_ops.get_divergence(divergence).name in EXPONENTIAL)
        trainer = Trainer(
            model,
            critic,
            1,
            divergence,
            mode="minimax",
            critic_loss="own",
            penalty=None,
            critic_decay=0,
            independent_samples=True,
            clip=1.0,
            device="cpu",
        )
        # At the upper edge of each cell, so that a draw rounds to the nearest grid point.
        quantiles = (mixture_log_density(GRID).exp() * GRID_SPACING).cumsum(0)
        for step in range(steps):
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            for name, optimizer in trainer.optimizers.items():
                still = frozen is not None and name == "generator"
                optimizer.param_groups[0]["lr"] = 0.0 if still else LEARNING_RATE * decay
            cells = torch.searchsorted(quantiles, stratified(BATCH, 1)).clamp_max(len(GRID) - 1)
            trainer.step(GRID[cells], latents=torch.special.ndtri(stratified(BATCH, 1)))
            on_step()
    mu, sigma = model.mu.item(), abs(model.sigma.item())
    return Fit(_bound(critic, divergence, mu, sigma), mu, sigma)


class _Critic(nn.Module):
    """Two layers of 64 tanh units; if `stretched`, with sinh on the output."""

    def __init__(self, stretched: bool) -> None:
        super().__init__()
        self.stretched = stretched
        self.network = mlp_critic((1,), (64, 64), activation=nn.Tanh)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).sinh() if self.stretched else self.network(x)


@torch.no_grad()
def _bound(critic: nn.Module, divergence: str, mu: float, sigma: float) -> float:
    """The critic's F by quadrature, free of sampling noise.

    Where Q has samples and P almost never does, nothing stops the critic from falling. Any
    critic gives a bound, so this is that of the critic raised to its best floor.
    """
    logits = critic(GRID.float().unsqueeze(1)).double().squeeze(1)
    p = mixture_log_density(GRID).exp() * GRID_SPACING
    q = Normal(mu, sigma).log_prob(GRID).exp() * GRID_SPACING
    losses = [
        fgan_ops.conjugate_loss(v, v, divergence, reduction="sum", real_weight=p, fake_weight=q)
        for v in (logits.clamp_min(-(2.0**power)) for power in range(16))
    ]
    return -float(min(losses))
