"""Gradients that the CPU forms in the forward pass must be those of an ordinary backward."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fgan_ops import GANLoss, conjugate_loss, generator_loss
from support import DTYPES, LOSSES, WITH_RATIO, shapes, spread, views


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def rehearse(loss, leaves, *scales):
    """Runs a step for each upstream gradient."""
    for scale in scales:
        value = loss()
        torch.autograd.grad(value, leaves, torch.full_like(value, scale))


def settle(loss, leaves, scale):
    """Makes `scale` the next call's guess: three steps of history, and two that agree."""
    rehearse(loss, leaves, *[scale] * 5)


def guessing_one(loss, v):
    """loss(v), with its gradient formed early for an upstream gradient of 1."""
    settle(lambda: loss(v), v, 1)
    return loss(v)


def ordinary_backwards(call):
    """How many losses had no early gradient during a call, and its result."""
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        result = call()
    return sum(event.name == "fgan_ops::terms" for event in trace.events()), result


def check_against_the_ordinary_path(loss, leaves, guess, scale, *, must_be_early=True):
    """The first backward takes the early gradients, so the second has to compute its own."""
    with torch.no_grad():
        expected = loss()
    settle(loss, leaves, guess)
    value = loss()
    assert_same_bits(value, expected)

    def backward():
        return torch.autograd.grad(value, leaves, torch.full_like(value, scale), retain_graph=True)

    ordinary, (first, second) = ordinary_backwards(lambda: (backward(), backward()))
    assert ordinary == 1 or not must_be_early
    assert_same_bits(first, second)
    assert all(
        x.data_ptr() != y.data_ptr() for x, y in zip(first, second, strict=True) if x.numel()
    )


# Right and wrong guesses. 1e-37 underflows when it is divided by the count.
GUESSES = [(1, 1), (0.3, 0.3), (65536, 65536), (1e-37, 1e-37), (1, 0.3), (0.3, 1), (1, 0)]


@pytest.mark.parametrize(("guess", "scale"), GUESSES)
@pytest.mark.parametrize("label", [0, 0.2, 1])
@pytest.mark.parametrize("name", LOSSES)
def test_every_exponent(name, label, guess, scale):
    v = torch.cat([spread(2000), torch.tensor([math.inf, -math.inf, math.nan])])
    for leaf in (v.double(), v.half(), v, v[v.abs() < 10]):
        leaf = leaf.detach().requires_grad_()
        check_against_the_ordinary_path(
            lambda leaf=leaf: conjugate_loss(None, leaf, name, fake_label=label), leaf, guess, scale
        )


@pytest.mark.parametrize("critic", ["gan", "pearson", "jeffrey"])
@pytest.mark.parametrize("name", WITH_RATIO)
def test_other_critics(name, critic):
    v = (torch.rand(700) * 6 - 1).requires_grad_()
    check_against_the_ordinary_path(
        lambda: generator_loss(v, name, critic_divergence=critic), v, 0.3, 0.3
    )


@settings(max_examples=8 * settings().max_examples)
@given(
    data=st.data(),
    reduction=st.sampled_from(["mean", "sum"]),
    scales=st.sampled_from([*GUESSES, (-2.5, -2.5), (math.inf, math.inf)]),
    wanted=st.lists(st.booleans(), min_size=3, max_size=3).filter(any),
)
def test_layouts_weights_and_constant_tensors(data, reduction, scales, wanted):
    logits, weights = [], []
    for needs_gradient in wanted:
        shape = data.draw(shapes)
        v = data.draw(views(shape, data.draw(st.sampled_from(DTYPES)), "cpu"))
        logits.append(v.requires_grad_(needs_gradient))
        dtype = data.draw(st.sampled_from([None, torch.bool, torch.float32]))
        weights.append(dtype and data.draw(views(shape, dtype, "cpu")))
    options = {"reduction": reduction, "real_weight": weights[:2], "fake_weight": weights[2]}
    check_against_the_ordinary_path(
        lambda: conjugate_loss(logits[:2], logits[2], **options),
        [v for v in logits if v.requires_grad],
        *scales,
        must_be_early=False,
    )


def test_overlapping_windows():
    v = torch.randn(3000, dtype=torch.float64).unfold(0, 700, 1).t().requires_grad_()
    check_against_the_ordinary_path(
        lambda: conjugate_loss(v, None, "kl"), v, 1, 1, must_be_early=False
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "layout",
    [
        lambda v: v[:0],
        lambda v: v[0, 0, 0, 0, 0],
        lambda v: v[0].contiguous(memory_format=torch.channels_last),
        lambda v: v[:3, :3, :3, :3, :3],  # too many dimensions to read in place
    ],
)
def test_unusual_layouts(layout, dtype):
    v = layout(torch.randn(4, 4, 4, 4, 4).to(dtype)).requires_grad_()
    check_against_the_ordinary_path(lambda: generator_loss(v), v, 0.3, 0.3)


@pytest.mark.parametrize("guess", [1e39, 1e-60, 0.1])
def test_a_float64_guess_that_a_float32_loss_cannot_hold(guess):
    v = torch.randn(8, requires_grad=True)
    wide, upstream = v.detach().double().requires_grad_(), torch.tensor(guess)
    expected = torch.autograd.grad(generator_loss(v), v, upstream)
    settle(lambda: generator_loss(wide), wide, guess)
    assert_same_bits(torch.autograd.grad(generator_loss(v), v, upstream), expected)


def test_the_loss_may_change_in_place_and_the_logits_may_not():
    v = torch.randn(8, requires_grad=True)
    expected = torch.autograd.grad(3 * generator_loss(v), v)
    assert_same_bits(torch.autograd.grad(guessing_one(generator_loss, v).mul_(3), v), expected)
    loss = guessing_one(generator_loss, v)
    v.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("pairs", [1, 2], ids=["pix2pix", "CycleGAN"])
def test_identical_calls_with_different_factors_are_told_apart(pairs):
    criterion, v = GANLoss("lsgan"), torch.randn(30, requires_grad=True)

    def step():
        yield sum(criterion(v, True) for _ in range(pairs))
        for _ in range(pairs):
            yield 0.5 * (criterion(v, True) + criterion(v, False))

    for _ in range(4):
        for loss in step():
            loss.backward()
    for loss in step():
        saved = v.data.clone()
        v.data.fill_(math.nan)  # unseen by autograd, but not by a second computation
        assert torch.autograd.grad(loss, v)[0].isfinite().all()
        v.data.copy_(saved)


def test_a_side_that_is_not_asked_for_gets_no_gradient():
    real, fake = torch.randn(3, requires_grad=True), torch.tensor([math.nan], requires_grad=True)
    for scale in (1, 2):
        loss = guessing_one(lambda v: conjugate_loss(v, fake), real)
        with torch.autograd.set_detect_anomaly(True):
            assert torch.autograd.grad(scale * loss, real)[0].isfinite().all()


def held_by(call):
    """The bytes that a call leaves allocated, and its result."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        result = call()
    return sum(event.self_cpu_memory_usage for event in trace.events()), result


@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_backward_allocates_no_second_gradient(scale):
    v = torch.randn(100_000, requires_grad=True)
    settle(lambda: generator_loss(v), v, 3)
    in_forward, loss = held_by(lambda: generator_loss(v))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        loss.backward(torch.tensor(scale))
    assert v.nbytes <= in_forward < v.nbytes + 1024
    assert max(event.cpu_memory_usage for event in trace.events()) < 1024


@pytest.mark.parametrize("scales", [(1, 1, 0.5), (0.5, 1, 0.5, 1), (0, 0), (math.nan, math.nan)])
def test_no_gradient_is_held_without_a_steady_upstream_gradient(scales):
    v = torch.randn(100_000, requires_grad=True)
    rehearse(lambda: generator_loss(v), v, 1, 1, 1, *scales)
    assert held_by(lambda: generator_loss(v))[0] < v.nbytes / 10


def test_losses_that_are_only_collected_hold_one_gradient_in_all():
    v = torch.randn(100_000, requires_grad=True)
    settle(lambda: generator_loss(v), v, 1)
    assert held_by(lambda: [generator_loss(v) for _ in range(10)])[0] < 1.1 * v.nbytes


def test_no_gradient_is_held_where_memory_is_being_saved():
    v = torch.randn(100_000, requires_grad=True)
    for loss in (
        lambda: checkpoint(generator_loss, v, use_reentrant=False),
        lambda: checkpoint(generator_loss, v, use_reentrant=True),
        torch.no_grad()(lambda: generator_loss(v)),
    ):
        settle(lambda: generator_loss(v), v, 1)
        assert held_by(loss)[0] < v.nbytes / 10


def test_upstream_gradients_that_only_look_like_one():
    v = torch.randn(9, requires_grad=True)
    (expected,) = torch.autograd.grad(generator_loss(v), v)
    negated = torch._neg_view(torch.tensor(1.0))
    assert_same_bits(torch.autograd.grad(guessing_one(generator_loss, v), v, negated)[0], -expected)
    loss = guessing_one(generator_loss, v)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor(1.0), torch.tensor(2.0))
        tangent = forward_ad.unpack_dual(torch.autograd.grad(loss, v, dual)[0]).tangent
    assert_same_bits(tangent, 2 * expected)


def test_a_dispatch_mode_sees_both_passes():
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            seen.append(op)
            return op(*arguments, **(options or {}))

    v = torch.randn(9, requires_grad=True)
    earlier = guessing_one(generator_loss, v)
    settle(lambda: generator_loss(v), v, 1)
    with Record():
        generator_loss(v)
        earlier.backward()
    assert {torch.ops.fgan_ops.total.default, torch.ops.fgan_ops.terms.default} <= set(seen)


def test_logits_resized_behind_autograd_are_refused():
    v = torch.randn(9, requires_grad=True)
    loss = guessing_one(generator_loss, v)
    v.data = torch.randn(90_000)
    with pytest.raises(RuntimeError, match="invalid gradient"):
        (2 * loss).backward()
