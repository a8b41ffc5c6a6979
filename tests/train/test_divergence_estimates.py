"""Estimates of divergences, ratios and mutual information against closed forms."""

import copy
import math
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import fgan_ops
from comparing_information import LAWS
from fgan_train import (
    estimate_divergence,
    log_density_ratio,
    mutual_information,
    parzen_log_likelihood,
)
from fgan_train.measures.density_ratio import FittedRatio, fit_ratio
from fgan_train.measures.divergence import estimate_from_ratio

# Between N(0.8, 1) and N(0, 1).
SHIFT = 0.8
EXACT = {
    "kl": SHIFT**2 / 2,
    "reverse_kl": SHIFT**2 / 2,
    "jeffrey": SHIFT**2,
    "hellinger": 2 - 2 * math.exp(-(SHIFT**2) / 8),
    "pearson": math.expm1(SHIFT**2),
    "neyman": math.expm1(SHIFT**2),
    "total_variation": math.erf(SHIFT / 8**0.5),
    "alpha:0.5": 4 - 4 * math.exp(-(SHIFT**2) / 8),
    "js": 0.1485,
    "weighted_js:0.5": 0.1485 / 2,
}


def estimate(fit, name):
    return estimate_from_ratio(fit, fgan_ops.get_divergence(name))


@pytest.fixture(scope="module")
def shifted():
    """In odd units, with unequal counts, sorted, and with a constant and a noise column."""
    random = np.random.default_rng(0)
    p, q = random.normal(size=(12_000, 3)), random.normal(size=(7000, 3))
    p[:, 0] = np.sort(p[:, 0]) + SHIFT
    return fit_ratio(*(side * [1e-6, 1e6, 0] + [5, 0, 3] for side in (p, q)), None, 0)


@pytest.mark.parametrize("name", EXACT)
def test_shifted_gaussians(shifted, name):
    result = estimate(shifted, name)
    assert abs(result.value - EXACT[name]) < 3 * result.stderr < 0.35 * EXACT[name]
    assert not result.barely_overlap
    assert "lower bound" in str(result)


@pytest.mark.parametrize("name", ["kl", "js", "hellinger", "total_variation"])
def test_the_standard_error_is_the_spread_of_estimates(name):
    def with_the_true_ratio():
        p, q = torch.randn(2, 2000, dtype=torch.float64)
        return estimate(
            FittedRatio(None, *(SHIFT * x - SHIFT**2 / 2 for x in (p + SHIFT, q))), name
        )

    results = [with_the_true_ratio() for _ in range(200)]
    spread = np.std([result.value for result in results])
    assert np.mean([result.stderr for result in results]) == pytest.approx(spread, rel=0.15)


def test_equal_laws_give_zero_within_the_error():
    fit = fit_ratio(torch.randn(4000, 20).exp(), torch.randn(3000, 20).exp(), None, 0)
    for name in EXACT:
        result = estimate(fit, name)
        assert 0 <= result.value < 2 * result.stderr < 0.08


def test_a_difference_that_no_gaussian_sees():
    signs = torch.randint(2, (3000,)) * 2 - 1
    p, q = 0.95 * signs + math.sqrt(1 - 0.95**2) * torch.randn(3000), torch.randn(3000)
    x = torch.linspace(-6, 6, 2001)
    halves = [torch.distributions.Normal(m, math.sqrt(1 - 0.95**2)) for m in (-0.95, 0.95)]
    density = sum(half.log_prob(x).exp() for half in halves) / 2
    normal = torch.distributions.Normal(0, 1).log_prob(x).exp()
    exact = torch.trapezoid((density.sqrt() - normal.sqrt()) ** 2, x).item()
    assert estimate_divergence(p, q, "hellinger").value == pytest.approx(exact, rel=0.15)


@pytest.mark.usefixtures("brief_fits")
def test_units_do_not_matter():
    p, q = torch.randn(2, 500, 2, dtype=torch.float64)
    units = torch.tensor([1e-9, 1e9])
    plain = estimate_divergence(p + 1, q)
    scaled = estimate_divergence((p + 1001) * units, (q + 1000) * units)
    assert scaled.value == pytest.approx(plain.value, abs=0.1 * plain.stderr)


@pytest.mark.usefixtures("brief_fits")
def test_samples_that_barely_overlap_say_so(device):
    p, q = torch.randn(2, 100, 2, device=device)
    with pytest.warns(RuntimeWarning, match="barely overlap"):
        result = estimate_divergence(p + 50, q, "js")
    assert result.barely_overlap
    assert 1.3 < result.value <= math.log(4)
    assert "twice the usual Jensen-Shannon" in str(result)
    assert "+-" not in str(result)


@pytest.mark.usefixtures("brief_fits")
def test_mass_beyond_the_other_sample_is_flagged_where_it_has_no_limit():
    p, q = torch.randn(2, 600, 1)
    p[:300] += 30
    fit = fit_ratio(p, q, None, 0)
    flagged = [
        name for name in [*EXACT, "alpha:3", "alpha:-1"] if estimate(fit, name).barely_overlap
    ]
    assert flagged == ["kl", "jeffrey", "pearson", "alpha:3"]


def test_a_users_critic_gets_the_samples_own_shape_and_is_left_alone():
    critic = nn.Sequential(nn.Conv1d(1, 1, 2), nn.Flatten())
    before = copy.deepcopy(critic.state_dict())
    p, q = np.random.default_rng(0).normal(size=(2, 4000, 1, 2))
    result = estimate_divergence(p + 0.5, q, critic=critic)
    assert abs(result.value - 0.25) < 3 * result.stderr < 0.06
    torch.testing.assert_close(critic.state_dict(), before)


def test_log_density_ratio():
    model = log_density_ratio(np.random.default_rng(0).normal(1, 1, 4000), torch.randn(2000))
    x = np.linspace(-1, 2, 7)
    np.testing.assert_allclose(model(x), x - 0.5, atol=0.15)
    with pytest.raises(ValueError, match="width 2"):
        model(np.zeros((3, 2)))


@pytest.mark.parametrize("estimator", ["nwj", "dv", "js"])
def test_mutual_information_of_warped_gaussians(estimator, device):
    x, noise = torch.randn(2, 2000, 2, device=device)
    y = (0.7 * x + math.sqrt(1 - 0.7**2) * noise).exp()
    result = mutual_information(x, torch.cat([y, torch.ones_like(y)], 1), estimator=estimator)
    assert abs(result.value + math.log(1 - 0.7**2)) < 3 * result.stderr < 0.12


def test_mutual_information_without_correlation():
    x, noise = torch.randn(2, 1500)
    y = x * (torch.randint(2, (1500,)) * 2 - 1) + 0.2 * noise
    assert mutual_information(x, y).value > 0.8
    independent = mutual_information(x, noise)
    assert independent.value < 2 * independent.stderr


@pytest.mark.parametrize(
    ("law", "least"), [("Student t(1), 2 + 2", 0.374), ("spiral, 3 + 3", 0.71)]
)
def test_a_few_huge_ratios_do_not_sink_mutual_information(law, least):
    x, y, exact = LAWS["development"][law](np.random.default_rng(0), 2000)
    result = mutual_information(x, y)
    assert least < result.value < exact + 2 * result.stderr


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def every_estimate(mode):
    with mode():
        p, q = torch.tensor(np.random.default_rng(0).normal(size=(2, 60, 70))).float()
        x, y = p[:, 0], q[:, 0]
        fit = fit_ratio(x + 1, y, None, 0)
        return [
            estimate(fit, "js").value,
            fit.model(x[:1]).item(),
            mutual_information(x, x + y).value,
            parzen_log_likelihood(p, q, 0.1).mean().item(),
        ]


@pytest.mark.usefixtures("brief_fits")
def test_the_callers_modes_do_not_matter():
    expected = every_estimate(nullcontext)
    assert every_estimate(torch.inference_mode) == expected
    assert every_estimate(lambda: torch.autocast("cpu")) == expected
    # The default dtype changes the random weights that the networks start from.
    assert every_estimate(float64_by_default) == pytest.approx(expected, abs=0.3)


@pytest.mark.usefixtures("brief_fits")
def test_a_model_refuses_samples_in_another_layout():
    model = log_density_ratio(torch.randn(20, 2, 3), torch.randn(20, 6))
    with pytest.raises(ValueError, match="differ in layout"):
        model(torch.randn(5, 3, 2))


@pytest.mark.parametrize("name", ["gan", "lsgan", "hinge", "wasserstein"])
def test_training_losses_are_refused_with_a_pointer(name):
    with pytest.raises(ValueError, match="; use "):
        estimate_divergence(torch.randn(50), torch.randn(50), name)


@pytest.mark.parametrize("function", [estimate_divergence, log_density_ratio, mutual_information])
def test_bad_samples_are_named(function):
    x = torch.randn(50, 2)
    with pytest.raises(ValueError, match="too few samples: 5"):
        function(x[:5], x)
    with pytest.raises(ValueError, match=r"NaN.*row 4"):
        function(x, x.index_fill(0, torch.tensor(4), torch.nan))
    with pytest.raises(ValueError, match=r"differ in width|must be paired"):
        function(x, torch.randn(40, 3))
