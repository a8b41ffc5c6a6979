"""The other ways to learn a sampler: by a distance between batches, and by the ELBO."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .base import BaseTrainer
from .checks import require_choice
from .distances import EnergyKernel, GaussianKernel, Kernel, discrepancy, median_distance
from .graphs import Metrics

# At the median alone the kernel sees little more than the mean and the covariance.
BANDWIDTH_FACTORS = (1 / 16, 1 / 4, 1.0)


class DistanceTrainer(BaseTrainer):
    """Minimises the "mmd" or the "energy" distance between a real and a generated batch."""

    def __init__(
        self,
        generator: nn.Module,
        latent: int | Sequence[int] = 100,
        distance: Literal["mmd", "energy"] = "mmd",
        **options: Any,
    ) -> None:
        require_choice("distance", distance, ("mmd", "energy"))
        if options.get("conditional"):
            raise ValueError(f"{distance} does not compare labels, so it cannot be conditional")
        super().__init__({"generator": generator}, latent, **options)
        self.distance = distance

    def _learn(self, real: Tensor, labels: Tensor | None, latents: Tensor) -> Metrics:
        rows = real.reshape(len(real), -1)
        kernels: list[Kernel] = [EnergyKernel()]
        if self.distance == "mmd":
            median = median_distance(rows)
            kernels = [GaussianKernel(factor * median) for factor in BANDWIDTH_FACTORS]

        def objective() -> tuple[Tensor, Metrics]:
            fake = self._generate(real, None, latents)
            loss = discrepancy(rows, fake.reshape(len(fake), -1), kernels)
            return loss, {"loss": loss}

        return self._descend(("generator",), objective)


class Decoder(nn.Module):
    """p(x | z) around a network that gives its mean.

    With "bernoulli", for values in [0, 1], a sample is that mean, as is the custom for images.
    With "gaussian", a sample has noise added, at one learned scale.
    """

    def __init__(self, network: nn.Module, likelihood: Literal["bernoulli", "gaussian"]) -> None:
        super().__init__()
        require_choice("likelihood", likelihood, ("bernoulli", "gaussian"))
        self.network = network
        self.log_scale = nn.Parameter(torch.zeros(())) if likelihood == "gaussian" else None

    def forward(self, *inputs: Tensor) -> Tensor:
        mean = self.network(*inputs)
        if self.log_scale is None:
            return mean
        return mean + self.log_scale.exp() * torch.randn_like(mean)

    def log_likelihood(self, samples: Tensor, mean: Tensor) -> Tensor:
        if self.log_scale is None:
            # Unlike binary_cross_entropy, this passes a NaN on instead of aborting on it.
            epsilon = torch.finfo(mean.dtype).eps
            terms = samples * (mean + epsilon).log() + (1 - samples) * (1 - mean + epsilon).log()
        else:
            residuals = (samples - mean) / self.log_scale.exp()
            terms = -residuals.square() / 2 - self.log_scale - math.log(2 * math.pi) / 2
        return terms.reshape(len(samples), -1).sum(1)


class VAETrainer(BaseTrainer):
    """Maximises the ELBO. `encoder` gives `latent` posterior means, then as many log variances."""

    def __init__(
        self,
        generator: nn.Module,
        encoder: nn.Module,
        latent: int = 20,
        likelihood: Literal["bernoulli", "gaussian"] = "bernoulli",
        **options: Any,
    ) -> None:
        require_choice("a VAE's prior", options.get("prior", "normal"), ("normal",))
        self.decoder, self.encoder = Decoder(generator, likelihood), encoder
        options = {"betas": (0.9, 0.999), "clip": None, **options}
        super().__init__({"generator": self.decoder, "encoder": encoder}, latent, **options)

    def _learn(self, real: Tensor, labels: Tensor | None, latents: Tensor) -> Metrics:
        def objective() -> tuple[Tensor, Metrics]:
            encoded = self._run(self.encoder, real, labels).to(real.dtype)
            if encoded.shape[1:] != (needed := (2 * self.latent[0], *self.latent[1:])):
                raise ValueError(
                    f"the encoder must give a mean and a log variance for each latent dimension, "
                    f"shape {needed} a sample, not {tuple(encoded.shape[1:])}"
                )
            mean, log_variance = encoded.chunk(2, 1)
            posterior = mean + (log_variance / 2).exp() * latents
            decoded = self._generate(real, labels, posterior, self.decoder.network)
            reconstruction = -self.decoder.log_likelihood(real, decoded).mean()
            kl = (mean.square() + log_variance.expm1() - log_variance).sum(1).mean() / 2
            loss = reconstruction + kl
            return loss, {"loss": loss, "reconstruction": reconstruction, "kl": kl}

        return self._descend(("generator", "encoder"), objective)
