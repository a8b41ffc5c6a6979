"""Logits on another loss's scale: `critic_divergence`."""

import math

import pytest
import torch

import accuracy
import fgan_ops
import literal
from fgan_ops import reference
from support import LE_CAM, WITH_RATIO, derivatives, formulas, spread

CRITICS = [
    "gan",
    "kl",
    "neyman",
    "hellinger",
    "pearson",
    "jeffrey",
    "weighted_js:0.3",
    "alpha:-1",
    "alpha:3",
]


@pytest.mark.parametrize("critic", CRITICS)
@pytest.mark.parametrize("mode", ["minimax", "non_saturating"])
def test_other_critics(critic, mode, device):
    v = spread(1200)
    v = v[formulas(critic).d(v.double()).abs() < 100]  # keeps the references within float64
    for name in WITH_RATIO:
        divergence = fgan_ops.get_divergence(name)
        function = reference.generator_term(
            divergence.name, divergence.parameter, mode, formulas(critic)
        )
        found = derivatives(
            lambda x, name=name: fgan_ops.generator_loss(
                x, name, mode=mode, critic_divergence=critic, reduction="none"
            ),
            v.to(device),
        )
        if name != critic:
            accuracy.check(found, accuracy.exact_derivatives(function, v, 3), v, False, [16] * 3)


@pytest.mark.parametrize(
    ("critic", "v"),
    [("pearson", 1.234e90), ("alpha:3", 7.7e180), ("jeffrey", -3.3e200), ("alpha:2.3", 1e100)],
)
@pytest.mark.parametrize("name", ["kl", "reverse_kl", "alpha:3", "alpha:-1", "hellinger"])
@pytest.mark.parametrize("mode", ["minimax", "non_saturating"])
def test_large_log_ratios_lose_nothing_in_float64(name, critic, v, mode, device):
    mp = literal.mp
    with mp.workdps(2000):
        x = mp.mpf(v)
        u = {
            "pearson": lambda: 1 + x / 2,
            "alpha:3": lambda: mp.sqrt(1 + 2 * x),
            "alpha:2.3": lambda: (1 + (mp.mpf(2.3) - 1) * x) ** (1 / (mp.mpf(2.3) - 1)),
            "jeffrey": lambda: 1 / mp.lambertw(mp.exp(1 - x)),
        }[critic]()
        f = literal.definitions(name)[0]
        slope = mp.diff(f, u, h=u * mp.mpf(10) ** -300)
        exact = float(-(u * slope - f(u)) if mode == "minimax" else -slope)
    found = fgan_ops.generator_loss(
        torch.tensor(v, dtype=torch.float64, device=device),
        name,
        mode=mode,
        critic_divergence=critic,
    )
    assert found.item() == pytest.approx(exact, rel=16 * 2**-52, abs=1e-307)


@pytest.mark.parametrize("name", ["gan", "js", "weighted_js:0.3", "kl", "jeffrey"])
def test_a_doubled_logit_keeps_its_tails(name, device):
    tail = torch.linspace(42, 46, 400)
    v = torch.cat([tail, -tail, torch.tensor([2e38, -2e38] * (name == "weighted_js:0.3"))])
    loss = fgan_ops.get_divergence(name)
    for role in ("activation", "conjugate"):
        function = reference.term(role, loss.name, loss.parameter, formulas("hellinger"), 0)
        found = derivatives(
            lambda x, role=role: getattr(fgan_ops, role)(x, name, critic_divergence="hellinger"),
            v.to(device),
        )
        accuracy.check(found, accuracy.exact_derivatives(function, v, 3), v, False, [16] * 3)


@pytest.mark.parametrize(
    ("name", "critic", "v", "slope", "curvature"),
    [
        ("kl", "pearson", 5e307, -0.5, 0),
        ("kl", "pearson", math.inf, -0.5, 0),
        # -b = 1 - u^2 overflows long before its slope -u does, where u = 1 + v / 2.
        ("pearson", "alpha:2", 1e200, -2e200, -2),
        ("alpha:3", "pearson", 1e150, -1.25e299, -2.5e149),
        ("alpha:3", "pearson", 1e200, -math.inf, -2.5e199),
        ("pearson", "alpha:3", 1.7e308, -2, 0),
        ("neyman", "jeffrey", -1e308, -2, 0),
        ("hellinger", "pearson", math.inf, 0, 0),
        ("alpha:1.5", "pearson", math.inf, -math.inf, 0),
    ],
)
def test_float64_derivatives_overflow_only_with_the_exact_ones(
    name, critic, v, slope, curvature, device
):
    found = derivatives(
        lambda x: fgan_ops.generator_loss(x, name, critic_divergence=critic),
        torch.tensor(v, dtype=torch.float64, device=device),
    )
    assert found[1].item() == pytest.approx(slope, rel=16 * 2**-52, abs=0)
    assert found[2].item() == pytest.approx(curvature, rel=16 * 2**-52, abs=1e-150)


@pytest.mark.parametrize("critic", [*CRITICS, LE_CAM])
@pytest.mark.parametrize("name", WITH_RATIO)
def test_every_call_follows_f_at_the_critics_ratio(name, critic, device):
    v = torch.rand(6, dtype=torch.float64) * 1.5 - 0.4
    label = torch.rand_like(v)
    f, d = literal.definitions(name)[0], formulas(critic).d(v)
    with literal.mp.workdps(40):
        pairs = [(u, literal.mp.diff(f, u)) for u in map(literal.mp.exp, d.tolist())]
        a, b = v.new_tensor([[float(t), float(u * t - f(u))] for u, t in pairs]).T
    x, scale = v.to(device), {"critic_divergence": critic}
    stats = fgan_ops.critic_stats(x, x, name, **scale)
    found = [
        fgan_ops.activation(x, name, **scale),
        fgan_ops.conjugate(x, name, **scale),
        fgan_ops.conjugate_loss(x, x, name, real_label=label.to(device), fake_label=0.1, **scale),
        stats.objective,
        stats.real_accuracy,
    ]
    loss = ((1.9 - label) * b - (label + 0.1) * a).mean()
    expected = [a, b, loss, (a - b).mean(), (d > 0).double().mean()]
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-13, check_device=False)
