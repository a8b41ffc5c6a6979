"""A small GAN on a ring of eight Gaussians, and one Gaussian fitted to two blobs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fgan_ops

from .._common.seeding import seeded
from ..networks import mlp_critic, mlp_generator
from ..training.adversarial import Trainer
from ..training.penalties import fades_by_default

MODES = 8
SPREAD = 0.2
STEPS = 5000
WEAK_STEPS = 2500
BATCH = 256
SHOWN = 2000
ANGLES = torch.arange(MODES) * 2 * math.pi / MODES
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)
BLOBS = torch.tensor([[-1.6, 0.0], *[[1.6, 0.0]] * 4])  # The right one has 80% of the mass.
BLOB_SPREAD = 0.5


class DemoResult(NamedTuple):
    data: Tensor
    samples: Tensor
    modes_found: int
    share_on_a_mode: float


def run_demo(
    divergence: str = "gan", steps: int = STEPS, seed: int = 0, device: str | None = None
) -> DemoResult:
    with seeded("demo", seed):
        data = CENTRES.repeat(2000, 1) + SPREAD * torch.randn(2000 * MODES, 2)
        generator = mlp_generator((2,), 8, (64, 64), image=False)
        critic = mlp_critic((2,), (64, 64, 64), activation=nn.ReLU)
    options: dict[str, Any] = {"lr": 3e-4, "critic_lr": 3e-3, "penalty_weight": 0.05}
    options["adaptive"] = fades_by_default(fgan_ops.get_divergence(divergence), "r1")
    trainer = Trainer(generator, critic, 8, divergence, seed=seed, device=device, **options)
    trainer.fit(data, steps, batch_size=BATCH)
    samples = trainer.sample(SHOWN)
    return DemoResult(data[:SHOWN], samples, *coverage(samples))


def fit_one_gaussian(
    divergence: str, steps: int = WEAK_STEPS, seed: int = 0, device: str | None = None
) -> tuple[Tensor, Tensor]:
    """Two blobs, and a generator that cannot match them, so that the divergence must choose."""
    with seeded("two blobs", seed):
        data = BLOBS.repeat(4000, 1) + BLOB_SPREAD * torch.randn(4000 * len(BLOBS), 2)
        generator, critic = nn.Linear(2, 2), mlp_critic((2,), (64, 64), activation=nn.ReLU)
    nn.init.eye_(generator.weight)
    nn.init.zeros_(generator.bias)
    trainer = Trainer(generator, critic, 2, divergence, lr=3e-3, seed=seed, device=device)
    trainer.fit(data, steps, batch_size=BATCH)
    return data[:SHOWN], trainer.sample(SHOWN)


def coverage(samples: Tensor) -> tuple[int, float]:
    """How many modes have a fair share of the samples, and the share that is on any mode."""
    distance, mode = torch.cdist(samples, CENTRES).min(1)
    shares = mode[distance < 3 * SPREAD].bincount(minlength=MODES) / len(samples)
    return int((shares > 0.25 / MODES).sum()), float(shares.sum())
