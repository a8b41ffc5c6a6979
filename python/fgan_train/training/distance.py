"""Learning a sampler with no critic, by a distance between batches."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from .._common.checks import require_choice
from ..measures.distances import EnergyKernel, GaussianKernel, Kernel, discrepancy, median_distance
from .base_trainer import BaseTrainer, Found, Parameters
from .gradients import Metrics, gradients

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
        median = median_distance(real.reshape(len(real), -1)) if self.distance == "mmd" else None
        return self._descend(("generator",), self._of_generator, real, latents, median)

    def _of_generator(
        self, parameters: Parameters, real: Tensor, latents: Tensor, median: Tensor | None
    ) -> Found:
        kernels: list[Kernel] = [EnergyKernel()]
        if median is not None:
            kernels = [GaussianKernel(factor * median) for factor in BANDWIDTH_FACTORS]
        fake = self._generate(real, None, latents)
        loss = discrepancy(real.reshape(len(real), -1), fake.reshape(len(fake), -1), kernels)
        extra = self._extra_losses(fake, real, None)
        total = sum(extra.values(), loss)
        return [gradients([total], parameters[0])], total, {"loss": loss, **extra}
