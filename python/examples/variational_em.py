"""Two ways to maximise the ELBO of x = W z + b + sigma * noise, whose likelihood is known.

Variational EM keeps a Gaussian posterior for every data point. A VAE amortises them in an
encoder. On this linear model both should reach the maximum likelihood, which PCA gives.
"""

import torch
from torch import Tensor, nn
from torch.distributions import LowRankMultivariateNormal

from fgan_train import VAETrainer

POINTS, WIDTH, LATENT = 2000, 6, 2
torch.manual_seed(0)
data = torch.randn(POINTS, LATENT) @ torch.randn(LATENT, WIDTH) + 0.5 * torch.randn(POINTS, WIDTH)
centred = data - data.mean(0)


def log_likelihood(weight: Tensor, bias: Tensor, variance: Tensor) -> float:
    law = LowRankMultivariateNormal(bias.cpu(), weight.cpu(), variance.cpu().expand(WIDTH))
    return law.log_prob(data).mean().item()


def maximum_likelihood() -> float:
    """Probabilistic PCA, in closed form."""
    values, vectors = torch.linalg.eigh(centred.T @ centred / POINTS)
    variance = values[:-LATENT].mean()
    weight = vectors[:, -LATENT:] * (values[-LATENT:] - variance).sqrt()
    return log_likelihood(weight, data.mean(0), variance)


def variational_em() -> float:
    weight, variance = torch.randn(WIDTH, LATENT), torch.ones(())
    means = torch.zeros(POINTS, LATENT)
    for _ in range(300):
        # E step: the best factorised posterior of each point, one coordinate at a time.
        variances = (variance / (variance + weight.square().sum(0))).expand(POINTS, LATENT)
        for k in range(LATENT):
            unexplained = centred - means @ weight.T + means[:, k].outer(weight[:, k])
            means[:, k] = unexplained @ weight[:, k] * variances[:, k] / variance
        # M step: the best decoder under those posteriors.
        weight = centred.T @ means @ (means.T @ means + variances.sum(0).diag()).inverse()
        spread = (variances @ weight.square().T).mean()
        variance = (centred - means @ weight.T).square().mean() + spread
    return log_likelihood(weight, data.mean(0), variance)


def amortised() -> float:
    decoder, encoder = nn.Linear(LATENT, WIDTH), nn.Linear(WIDTH, 2 * LATENT)
    trainer = VAETrainer(decoder, encoder, LATENT, "gaussian", lr=1e-2)
    trainer.fit(data, 2000, batch_size=500, progress=False)
    fitted = trainer.averaged.state_dict()
    variance = (2 * fitted["log_scale"]).exp()
    return log_likelihood(fitted["network.weight"], fitted["network.bias"], variance)


print("exact log-likelihood per point")
print(f"maximum likelihood {maximum_likelihood():.3f}")
print(f"variational EM     {variational_em():.3f}")
print(f"amortised VAE      {amortised():.3f}")
