"""The trainer's gradients, against two plain backward passes of losses written out here."""

import copy
import math

import pytest
import torch
from torch import nn

import fgan_ops
from fgan_train import Trainer
from fgan_train.training.penalties import gradient_penalty

LOSSES = [*fgan_ops.DIVERGENCES, "alpha:0.5", "weighted_js:0.3"]
# h(u) = u^2 f''(u)
PULLS = {
    "kl": lambda u: u,
    "reverse_kl": torch.ones_like,
    "pearson": lambda u: 2 * u**2,
    "neyman": lambda u: 2 / u,
    "hellinger": lambda u: u.sqrt() / 2,
    "jeffrey": lambda u: 1 + u,
    "js": lambda u: u / (1 + u),
}


class TwoScales(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv1d(2, 1, 2), nn.Conv1d(2, 1, 5)

    def forward(self, x):
        return [self.fine(x), self.coarse(x).tanh()]


def make_critic(kind):
    if kind == "two_scales":
        return TwoScales()
    middle = [nn.BatchNorm1d(4)] if kind == "batch_norm" else []
    head = [nn.Conv1d(4, 1, 2)] if kind == "patch" else [nn.Flatten(), nn.Linear(16, 1)]
    critic = nn.Sequential(nn.Conv1d(2, 4, 3), *middle, nn.Tanh(), *head)
    critic.independent_samples = kind in ("independent", "patch")
    return critic


def set_up(kind, device="cpu"):
    generator = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Unflatten(1, (2, 6)))
    parts = generator, make_critic(kind), torch.randn(16, 2, 6), torch.randn(16, 3)
    return [part.to(device, torch.float64) for part in parts]


def assert_gradients(network, loss, twin):
    expected = torch.autograd.grad(loss, list(twin.parameters()), retain_graph=True)
    actual = [parameter.grad for parameter in network.parameters()]
    torch.testing.assert_close(actual, list(expected), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("kind", ["plain", "independent", "batch_norm", "patch", "two_scales"])
@pytest.mark.parametrize("mode", ["minimax", "non_saturating"])
@pytest.mark.parametrize("loss", LOSSES)
def test_single_step_equals_two_backward_passes(loss, mode, kind, device):
    generator, critic, real, latents = set_up(kind, device)
    twin_generator, twin_critic = copy.deepcopy((generator, critic))
    options = {"mode": mode, "critic_loss": "own", "clip": None, "device": device}
    trainer = Trainer(generator, critic, 3, loss, penalty="r2", penalty_weight=0.3, **options)
    trainer.step(real, latents=latents)

    fake = twin_generator(latents)
    logits = twin_critic(fake)
    per_sample = sum(x.flatten(1).mean(1) for x in (logits if kind == "two_scales" else [logits]))
    (slope,) = torch.autograd.grad(per_sample.sum(), fake, create_graph=True)
    penalty = 4 * 0.3 / 2 * slope.square().sum() / len(fake)
    critic_loss = fgan_ops.conjugate_loss(twin_critic(real), logits, loss) + penalty
    assert_gradients(critic, critic_loss, twin_critic)
    assert_gradients(generator, fgan_ops.generator_loss(logits, loss, mode=mode), twin_generator)


@pytest.mark.parametrize("loss", ["gan", "hinge"])
def test_generator_learns_where_the_critic_has_no_gradient(loss):
    generator, critic, real, latents = set_up("independent")
    nn.init.constant_(critic[-1].bias, -800.0)
    twin_generator, twin_critic = copy.deepcopy((generator, critic))
    Trainer(generator, critic, 3, loss, clip=None, device="cpu").step(real, latents=latents)
    expected = fgan_ops.generator_loss(twin_critic(twin_generator(latents)), loss)
    assert_gradients(generator, expected, twin_generator)


@pytest.mark.parametrize("kind", ["independent", "batch_norm", "patch"])
@pytest.mark.parametrize("loss", PULLS)
def test_gan_critic_weights_are_clipped_and_normalised(loss, kind):
    generator, critic, real, latents = set_up(kind)
    critic[-1].weight.data *= 20
    twin_generator, twin_critic = copy.deepcopy((generator, critic))
    trainer = Trainer(generator, critic, 3, loss, penalty=None, clip=None, device="cpu")
    trainer.step(real, latents=latents)

    logits = twin_critic(twin_generator(latents))
    ratio = logits.detach().exp() / logits.detach().exp().mean()
    assert ratio.min() < 0.1
    pull = PULLS[loss](ratio.clamp(0.1, 20))
    assert_gradients(generator, -(pull / pull.mean() * logits).mean(), twin_generator)
    assert_gradients(critic, fgan_ops.conjugate_loss(twin_critic(real), logits), twin_critic)


@pytest.mark.parametrize(
    ("loss", "mode", "kind", "passes"),
    [
        ("kl", "minimax", "batch_norm", 1),
        ("gan", "non_saturating", "independent", 1),
        ("gan", "non_saturating", "batch_norm", 2),
    ],
)
def test_one_back_propagation_where_that_is_exact(loss, mode, kind, passes):
    generator, critic, real, _ = set_up(kind)
    outputs, crossings = [], []
    critic[0].register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    critic[-1].register_forward_pre_hook(
        lambda *_: outputs[-1].register_hook(lambda _: crossings.append(1)) and None
    )
    trainer = Trainer(generator, critic, 3, loss, mode=mode, critic_loss="own", penalty=None)
    trainer.step(real)
    assert len(crossings) - (len(outputs) - 1) == passes


def test_alternating_moves_the_generator_every_kth_step_against_the_new_critic():
    generator, critic, real, latents = set_up("batch_norm")
    twin = copy.deepcopy(generator)
    options = {"update": "alternating", "critic_steps": 3, "clip": None, "device": "cpu"}
    trainer = Trainer(generator, critic, 3, **options)
    for _ in range(3):
        assert torch.equal(generator[0].weight, twin[0].weight)
        before = critic[0].weight.clone()
        trainer.step(real, latents=latents)
        assert not torch.equal(critic[0].weight, before)
    assert_gradients(generator, fgan_ops.generator_loss(critic(twin(latents))), twin)


def test_clipping_bounds_each_networks_gradient():
    generator, critic, real, _ = set_up("plain")
    trainer = Trainer(generator, critic, 3, clip=1e-3, betas=(0.0, 0.9))
    trainer.step(real)
    for adam in trainer.optimizers.values():
        norm = nn.utils.get_total_norm([state["exp_avg"] for state in adam.state.values()])
        assert norm.item() == pytest.approx(1e-3)


def test_penalties_on_a_quadratic_critic():
    real, fake = torch.randn(2, 50, 3, dtype=torch.float64)

    def penalty(name, score=lambda x: x.square().sum(1) / 2):
        return gradient_penalty(name, score, real, fake, "gan").item()

    on_real, on_fake = (side.square().sum(1).mean().item() / 2 for side in (real, fake))
    assert penalty("r1") == pytest.approx(on_real)
    assert penalty("r2") == pytest.approx(on_fake)
    assert penalty("r1+r2") == pytest.approx(on_real + on_fake)
    assert penalty("wgan_gp", lambda x: 2 * x.sum(1)) == pytest.approx((math.sqrt(12) - 1) ** 2)


def test_wgan_gp_is_taken_between_each_real_and_its_fake():
    seen = []
    real, fake = torch.zeros(500, 2, 3), torch.ones(500, 2, 3)
    gradient_penalty("wgan_gp", lambda x: seen.append(x) or x.sum((1, 2)), real, fake, "gan")
    places = seen[0].detach().flatten(1)
    assert torch.equal(places.amin(1), places.amax(1))
    assert places.std().item() == pytest.approx(12**-0.5, rel=0.1)


@pytest.mark.parametrize("loss", PULLS)
def test_roth_penalty_and_its_gradient(loss):
    weight = torch.tensor([0.3, -0.2], dtype=torch.float64, requires_grad=True)
    fake = torch.randn(20, 2, dtype=torch.float64, requires_grad=True)
    actual = gradient_penalty("roth", lambda x: x @ weight, fake, fake, loss)
    d = fgan_ops.log_ratio(fake @ weight, loss)
    (slope,) = torch.autograd.grad(d.sum(), fake, create_graph=True)
    expected = (PULLS[loss](d.exp()) * slope.square().sum(1)).mean() / 2
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, weight) for x in (actual, expected)))


class Point(nn.Module):
    """As a generator, the samples theta + z; as a critic, the logits omega . x."""

    def __init__(self, start, is_critic):
        super().__init__()
        self.value, self.is_critic = nn.Parameter(start), is_critic

    def forward(self, x):
        return x @ self.value if self.is_critic else x + self.value


def test_theorem_1_geometric_rate():
    """F = omega . (mean x - theta) + delta (|theta|^2 - |omega|^2) / 2, by plain gradient steps.

    The trainer gives the coupling's gradients, and weight decay the two quadratic terms. The
    Hessian of J is (1 + delta^2) I, which is L.
    """
    delta = 0.5
    smoothness = 1 + delta**2
    generator, critic = (Point(torch.randn(4).double(), is_critic) for is_critic in (False, True))
    real = torch.randn(8, 4).double()
    trainer = Trainer(generator, critic, 4, "wasserstein", mode="minimax", penalty=None, clip=None)
    for name, network in trainer.networks.items():
        trainer.optimizers[name] = torch.optim.SGD(
            network.parameters(), delta / smoothness, weight_decay=delta, fused=True
        )

    def half_squared_gradient():
        theta, omega = generator.value.detach().cpu(), critic.value.detach().cpu()
        gradient = torch.cat([delta * theta - omega, real.mean(0) - theta - delta * omega])
        return gradient.square().sum().item() / 2

    for _ in range(60):
        before = half_squared_gradient()
        trainer.step(real, latents=torch.zeros(8, 4))
        # This problem meets the theorem's bound with equality.
        assert half_squared_gradient() / before == pytest.approx(1 - delta**2 / smoothness)
