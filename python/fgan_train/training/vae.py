"""Learning a sampler by the ELBO, as a variational autoencoder."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._common.checks import require_choice
from .base_trainer import BaseTrainer, Found, Parameters
from .gradients import Metrics, gradients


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
        return self._descend(("generator", "encoder"), self._of_both, real, labels, latents)

    def _of_both(
        self, parameters: Parameters, real: Tensor, labels: Tensor | None, latents: Tensor
    ) -> Found:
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
        loss, extra = reconstruction + kl, self._extra_losses(decoded, real, labels)
        total, split = sum(extra.values(), loss), len(parameters[0])
        found = gradients([total], [*parameters[0], *parameters[1]])
        metrics = {"loss": loss, "reconstruction": reconstruction, "kl": kl, **extra}
        return [found[:split], found[split:]], total, metrics
