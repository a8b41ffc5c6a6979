"""Sums: their accuracy, limits, determinism and memory."""

import math
from fractions import Fraction

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fgan_ops import conjugate, conjugate_loss, critic_stats, generator_loss
from support import DTYPES, LOSSES, value_and_gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 49, 513, 70_001, 1_000_003])
@pytest.mark.parametrize("kind", ["constant", "cancelling", "one large"])
def test_summing_error(kind, size, dtype, device):
    v = torch.full((size,), 0.1, dtype=dtype)
    if kind == "cancelling":
        v = torch.randn(size, dtype=dtype) * torch.randn(size, dtype=dtype).mul(5).exp()
    elif kind == "one large":
        v[0] = 0.2 / torch.finfo(dtype).eps
    found = conjugate_loss(None, v.to(device), "wasserstein").item()
    exact = Fraction(math.fsum(v.tolist())) / size
    assert abs(Fraction(found) - exact) <= 8 * torch.finfo(dtype).eps * v.abs().mean().item()


@pytest.mark.parametrize("size", [3, 1000, 100_000])
@pytest.mark.parametrize("value", [3e38, 2e-38])
def test_the_mean_of_extreme_terms(value, size, device):
    v = torch.full((size,), value, device=device)
    assert conjugate_loss(None, v, "wasserstein").item() == pytest.approx(value, rel=3e-7, abs=0)
    assert conjugate_loss(v, v, "wasserstein").item() == pytest.approx(0, abs=value * 1e-7)
    assert critic_stats(v, v).real_logit.item() == pytest.approx(value, rel=3e-7, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_infinite_term_makes_the_mean_infinite(dtype, device):
    v = torch.zeros(70_000, dtype=dtype, device=device)
    v[1234] = 720
    assert conjugate_loss(None, v, "kl").item() == math.inf
    v[1234] = 45 if dtype != torch.float64 else 360
    assert generator_loss(v, "kl", critic_divergence="hellinger").item() == -math.inf
    # This one is computed in float64, where e^90 alone would be finite.
    v[1234] = 91 if dtype != torch.float64 else 720
    assert generator_loss(v, "kl", critic_divergence="jeffrey").item() == -math.inf


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2)])
def test_empty(shape, device):
    empty, one = torch.zeros(shape, device=device), torch.zeros(1, device=device)
    loss, gradient = value_and_gradients(lambda x: conjugate_loss(x, one), empty)
    assert loss.isnan()
    assert gradient.shape == conjugate(empty).shape == shape
    assert conjugate_loss(empty, empty, reduction="sum").item() == 0
    assert conjugate_loss(empty, one, reduction="sum", real_weight=one).item() == pytest.approx(
        math.log(2)
    )


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bits_do_not_depend_on_threads(name, dtype, device, set_threads):
    real, fake = (torch.randn(n, dtype=dtype, device=device) for n in (100_003, 777))
    runs = []
    for threads in (1, 2, 3):
        set_threads(threads)
        runs.append(
            [
                *value_and_gradients(lambda r, f: conjugate_loss(r, f, name), real, fake),
                *critic_stats(real, fake, name),
            ]
        )
    for other in runs[1:]:
        assert all(map(torch.equal, runs[0], other))


def test_nothing_but_the_gradient_is_allocated():
    v = torch.randn(64, 4096, requires_grad=True)
    half, rows, mask = v.detach().half(), torch.rand(64, 1), torch.rand(4096) > 0.5
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        loss = conjugate_loss(half, v, real_weight=rows, fake_weight=mask, fake_label=0.1)
        (gradient,) = torch.autograd.grad(loss, v)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())
    assert gradient.nbytes <= allocated < gradient.nbytes + 1024


def test_forward_holds_no_gradient_whatever_came_before():
    v, target = torch.randn(2, 100_000)
    v.requires_grad_()
    mask = torch.ones(100_000, dtype=torch.int64)
    for _ in range(5):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            loss = conjugate_loss(v, v, real_label=target, fake_weight=mask)
        assert max(event.cpu_memory_usage for event in trace.events()) < 1024
        loss.backward()


def test_subnormal_handling_is_restored():
    conjugate_loss(torch.randn(100_000), None)
    assert (torch.full((100_000,), 1e-38) / 8).min() > 0


def test_expanded_logits_are_not_copied():
    v = torch.randn(8, 1, 16, 1, 16, 1).expand(8, 3, 16, 4, 16, 4)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        conjugate_loss(v, v)
        critic_stats(v, v)
    assert max(event.cpu_memory_usage for event in trace.events()) < 1024
