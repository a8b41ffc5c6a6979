"""With the default options, the trainer minimises and reports the divergence named."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fgan_ops
from fgan_train import Trainer, networks
from training_fits import INTEGRANDS, Mixture, fit_errors

TWO_MODES = Mixture(*np.array([(0.3, -2, 0.5), (0.7, 2, 0.6)]).T)


@pytest.mark.parametrize("name", INTEGRANDS)
def test_a_gaussian_fitted_to_two_modes(name):
    errors = fit_errors(name, TWO_MODES)
    assert max(abs(errors.mean), abs(errors.deviation)) < 0.05
    assert abs(errors.metric) < 0.25


class TrueRatio(nn.Module):
    """log N(1, 1) - log N(0, 1), as many times as there are `copies`."""

    def __init__(self, copies):
        super().__init__()
        self.slope, self.copies = nn.Parameter(torch.ones(())), copies

    def forward(self, x):
        return [self.slope * x - 0.5] * self.copies


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("kl", {}, 0.5),
        ("jeffrey", {"update": "alternating"}, 1.0),
        ("reverse_kl", {"critic_loss": "own"}, 0.5),
        ("hellinger", {"mode": "non_saturating"}, 2 - 2 * math.exp(-1 / 8)),
        ("gan", {}, 0.2228 - math.log(4)),
        *((name, {}, math.nan) for name in ("hinge", "least_squares", "wasserstein")),
    ],
)
def test_the_metric_is_the_divergence_at_the_true_ratio(name, options, expected, copies):
    normal = torch.special.ndtri((torch.arange(20_000) + 0.5) / 20_000).unsqueeze(1)
    trainer = Trainer(networks.Gaussian(), TrueRatio(copies), 1, name, **options)
    found = trainer.step(normal + 1, latents=normal)["divergence"].item()
    assert found == pytest.approx(expected, abs=0.005, nan_ok=True)


@pytest.mark.parametrize(
    ("formula", "name"),
    [("f:u * log(u)", "kl"), ("f:-log(u)", "reverse_kl"), ("f:(u - 1)^2", "pearson")],
)
def test_a_formula_trains_as_the_divergence_that_it_spells(formula, name, device):
    def run(divergence):
        torch.manual_seed(0)
        critic = networks.mlp_critic((1,), (16,))
        trainer = Trainer(networks.Gaussian(), critic, 1, divergence, lr=0.01, device=device)
        rows = trainer.fit(2 * torch.randn(500, 1) + 1, 30, progress=False)
        return rows[-1]["divergence"], trainer.generator.state_dict()

    torch.testing.assert_close(run(formula), run(name), atol=1e-4, rtol=0)


def test_total_variation_has_an_estimate():
    trainer = Trainer(networks.Gaussian(), nn.Linear(1, 1), 1, "total_variation", lr=1e-9)
    nn.init.constant_(trainer.critic.weight, 1000)
    nn.init.constant_(trainer.critic.bias, -500)
    found = trainer.step(torch.randn(20_000, 1) + 1)["divergence"].item()
    assert found == pytest.approx(math.erf(8**-0.5), abs=0.015)


def first_step(real, **options):
    """The penalty, and what one step leaves of a weight that has no gradient."""
    torch.manual_seed(0)
    width = real.shape[1]
    critic = nn.Linear(width, 1)
    critic.idle = nn.Parameter(torch.ones(()))
    critic.register_forward_hook(lambda layer, _, logits: logits + 0 * layer.idle)
    trainer = Trainer(nn.Linear(width, width), critic, width, critic_lr=0.1, **options)
    return trainer.step(real)["penalty"].item(), critic.idle.item()


@pytest.mark.parametrize(
    ("real", "fades"),
    [
        (torch.linspace(-2, 2, 512).unsqueeze(1), True),
        (torch.eye(100), False),
        (torch.full((64, 1), 5.0), False),
    ],
    ids=["one dimension", "many dimensions", "far apart"],
)
def test_the_penalty_and_the_decay_fade_only_where_samples_lie_close(real, fades):
    (penalty, left), (fixed, _) = first_step(real), first_step(real, penalty_weight=1.0)
    if fades:
        assert 0 < penalty < fixed / 1000
        assert left == pytest.approx(1, abs=1e-4)
    else:
        assert penalty == fixed
        assert left == pytest.approx(1 - 4 * 0.1 * 0.05)


def test_a_fake_in_a_gap_of_the_data_has_no_weight_under_kl():
    critic, latents = TrueRatio(1), torch.tensor([[-9.0], [0.0], [1.0]])
    model = networks.Gaussian()
    Trainer(model, critic, 1, "kl", clip=None, device="cpu").step(latents, latents=latents)
    assert model.sigma.grad.item() == pytest.approx(-(latents.softmax(0) * latents).sum().item())


def test_only_losses_with_a_ratio_fade_by_default():
    fixed = [
        name
        for name in fgan_ops.DIVERGENCES
        if not Trainer(nn.Linear(1, 1), nn.Linear(1, 1), 1, name).adaptive
    ]
    assert sorted(fixed) == ["hinge", "least_squares", "total_variation", "wasserstein"]
