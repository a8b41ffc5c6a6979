"""Noise-contrastive estimation is `conjugate_loss` with a generator that never moves.

The critic is log model - log noise. At the optimum it equals log data - log noise, so the model
learns the data's density, normalising constant and all, without a single integral.
"""

import torch
from torch.distributions import MultivariateNormal

from fgan_ops import conjugate_loss

torch.manual_seed(0)
truth = MultivariateNormal(torch.tensor([1.0, -0.5]), torch.tensor([[1.0, 0.6], [0.6, 0.8]]))
noise = MultivariateNormal(torch.zeros(2), 4 * torch.eye(2))
real, fake = truth.sample((20_000,)), noise.sample((50_000,))

mean = torch.zeros(2, requires_grad=True)
root = torch.eye(2, requires_grad=True)
log_normaliser = torch.zeros((), requires_grad=True)


def unnormalised_log_density(x: torch.Tensor) -> torch.Tensor:
    return -((x - mean) @ root).square().sum(1) / 2


def critic(x: torch.Tensor) -> torch.Tensor:
    return unnormalised_log_density(x) - log_normaliser - noise.log_prob(x)


optimizer = torch.optim.LBFGS([mean, root, log_normaliser], line_search_fn="strong_wolfe")


def closure() -> torch.Tensor:
    optimizer.zero_grad()
    loss = conjugate_loss(critic(real), critic(fake), "gan")
    loss.backward()
    return loss.detach()


for _ in range(3):
    optimizer.step(closure)

with torch.no_grad():
    exact_log_normaliser = -truth.log_prob(truth.mean)
    points = truth.sample((5000,))
    error = unnormalised_log_density(points) - log_normaliser - truth.log_prob(points)
print(f"log normaliser: learned {log_normaliser.item():.3f}, exact {exact_log_normaliser:.3f}")
print(f"mean absolute error of the log density: {error.abs().mean():.3f}")
