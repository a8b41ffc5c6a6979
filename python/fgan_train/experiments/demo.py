"""A small GAN on a ring of eight Gaussians: the quickest way to see the losses work."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._common.seeding import seeded
from ..networks import mlp_critic, mlp_generator
from ..training.adversarial import Trainer

MODES = 8
SPREAD = 0.2
STEPS = 5000
ANGLES = torch.arange(MODES) * 2 * math.pi / MODES
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)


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
    trainer = Trainer(generator, critic, 8, divergence, seed=seed, device=device, **options)
    trainer.fit(data, steps, batch_size=256)
    samples = trainer.sample(2000)
    distance, mode = torch.cdist(samples, CENTRES).min(1)
    shares = mode[distance < 3 * SPREAD].bincount(minlength=MODES) / len(samples)
    return DemoResult(data[:2000], samples, int((shares > 0.25 / MODES).sum()), float(shares.sum()))
