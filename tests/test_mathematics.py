"""The kernels compute the divergences that they are named for."""

import math

import mpmath as mp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fgan_ops
import literal
from support import WITH_RATIO, formulas

ratios = st.floats(-3, 3).map(math.exp)


def optimal_logits(name, log_ratio):
    """Invert the kernel's own log ratio: bisection, then a Newton step that carries a gradient."""
    low, high = torch.full_like(log_ratio, -1e12), torch.full_like(log_ratio, 1e12)
    for _ in range(100):
        middle = (low + high) / 2
        under = fgan_ops.log_ratio(middle, name) < log_ratio
        low, high = torch.where(under, middle, low), torch.where(under, high, middle)
    v = high.requires_grad_()
    (slope,) = torch.autograd.grad(fgan_ops.log_ratio(v, name).sum(), v)
    return v.detach() + (log_ratio - log_ratio.detach()) / slope


@pytest.mark.parametrize("name", WITH_RATIO)
@given(u=ratios)
def test_fenchel_young(name, device, u):
    f = literal.definitions(name)[0]
    v = torch.linspace(-5, 5, 201, dtype=torch.float64, device=device)
    assert (u * fgan_ops.activation(v, name) - fgan_ops.conjugate(v, name)).max() <= float(
        f(u)
    ) + 1e-12
    best = optimal_logits(name, v.new_tensor(math.log(u)))
    a, b = fgan_ops.activation(best, name).item(), fgan_ops.conjugate(best, name).item()
    assert a == pytest.approx(float(mp.diff(f, u)), rel=1e-9, abs=1e-12)
    assert u * a - b == pytest.approx(float(f(u)), rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("name", [*WITH_RATIO, "total_variation"])
@given(masses=st.lists(st.tuples(st.floats(0.1, 1), st.floats(0.1, 1)), min_size=2, max_size=6))
def test_the_bound_is_tight_at_the_optimal_critic(name, device, masses):
    masses = torch.tensor(masses, dtype=torch.float64, device=device)
    p, q = (masses / masses.sum(0)).T
    f = literal.definitions(name)[0]
    divergence = float(sum(y * f(x / y) for x, y in zip(p.tolist(), q.tolist(), strict=True)))
    v = 50 * (p - q).sign() if name == "total_variation" else optimal_logits(name, (p / q).log())

    def bound(v):
        return -fgan_ops.conjugate_loss(
            v, v, name, reduction="sum", real_weight=p, fake_weight=q
        ).item()

    assert bound(v) == pytest.approx(divergence, abs=1e-12, rel=1e-9)
    assert bound(v + 0.3) <= divergence + 1e-12


@pytest.mark.parametrize("through_gan_critic", [False, True])
@pytest.mark.parametrize("name", [name for name in WITH_RATIO if name != "gan"])
def test_the_default_generator_loss_has_the_divergences_gradient(name, through_gan_critic, device):
    z = torch.linspace(-9, 9, 721, dtype=torch.float64, device=device)
    mass = (-z.square() / 2).softmax(0)
    mu, sigma = 0.3, 1.05

    def log_ratio(x, mu, sigma):  # of N(0, 1) to N(mu, sigma^2)
        return ((x - mu) / sigma) ** 2 / 2 - x**2 / 2 + math.log(sigma)

    def divergence(mu, sigma):
        f = literal.definitions(name)[0]
        pairs = zip(mass.tolist(), log_ratio(mu + sigma * z, mu, sigma).tolist(), strict=True)
        return float(sum(m * f(mp.exp(d)) for m, d in pairs))

    parameters = z.new_tensor([mu, sigma], requires_grad=True)
    d = log_ratio(parameters[0] + parameters[1] * z, mu, sigma)
    v, critic = (d, "gan") if through_gan_critic else (optimal_logits(name, d), None)
    fgan_ops.generator_loss(
        v, name, critic_divergence=critic, weight=mass, reduction="sum"
    ).backward()
    h = 1e-5
    expected = [
        (divergence(mu + i, sigma + j) - divergence(mu - i, sigma - j)) / (2 * h)
        for i, j in [(h, 0), (0, h)]
    ]
    assert parameters.grad.tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", WITH_RATIO)
def test_accuracy_turns_where_the_log_ratio_does(name, device):
    centre = optimal_logits(name, torch.zeros((), dtype=torch.float64)).float()
    v = torch.stack(
        [centre * (1 + k * 2.0**-23) for k in range(-3, 4)] + [centre - 1e-6, centre + 1e-6]
    )
    v = v[v.abs() > 1e-12]
    share = (formulas(name).d(v.double()) > 0).float().mean().item()
    stats = fgan_ops.critic_stats(v.to(device), v.to(device), name)
    assert 0 < share < 1
    assert [stats.real_accuracy.item(), stats.fake_accuracy.item()] == pytest.approx(
        [share, 1 - share]
    )
