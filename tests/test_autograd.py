"""Derivatives of every order, in reverse and forward mode, and under torch.func."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jvp, vmap

import accuracy
from fgan_ops import conjugate, conjugate_loss, critic_stats, generator_loss
from support import (
    LE_CAM,
    LOSSES,
    WITH_RATIO,
    derivatives,
    formulas,
    kernel_derivatives,
    value_and_gradients,
)

# A batching fallback would warn.
pytestmark = pytest.mark.filterwarnings("error:.*(batching rule|autograd kernel).*")


def leaves(device, *shapes):
    return [
        (torch.rand(shape, dtype=torch.float64, device=device) * 1.2 - 0.4).requires_grad_()
        for shape in shapes
    ]


def fake_loss(v):
    return conjugate_loss(None, v)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", [*LOSSES, LE_CAM])
def test_gradcheck(name, reduction, device):
    weight = torch.tensor([2.0, 0, -1], device=device)

    def loss(first, second, fake):
        result = conjugate_loss(
            [first, second],
            fake,
            name,
            reduction=reduction,
            real_weight=[weight, None],
            real_label=0.8,
        )
        return (*result[0], result[1]) if reduction == "none" else result

    inputs = leaves(device, (2, 3), (), (2,))
    assert gradcheck(loss, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(loss, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("critic", ["gan", "kl", "pearson", "jeffrey"])
@pytest.mark.parametrize("name", [*WITH_RATIO, LE_CAM])
def test_gradcheck_through_another_critic(name, critic, device):
    def gradient(v):
        return torch.autograd.grad(
            generator_loss(v, name, critic_divergence=critic), v, create_graph=True
        )

    assert gradcheck(gradient, leaves(device, 3))
    assert gradgradcheck(gradient, leaves(device, 3))


@pytest.mark.parametrize("name", LOSSES)
def test_higher_orders_continue_the_kernels(name, device):
    v = torch.tensor([-0.3, 0, 0.7, 2.5], dtype=torch.float64, device=device)
    below, at, above = (kernel_derivatives(name, "conjugate", v + h, 5) for h in (-1e-6, 0, 1e-6))
    for order in range(2, 5):
        torch.testing.assert_close(
            at[order + 1], (above[order] - below[order]) / 2e-6, rtol=1e-6, atol=1e-7
        )


def test_only_the_wanted_gradients_are_computed(device):
    real, fake, constant = torch.randn(3, 4, device=device)
    fake.requires_grad_()
    conjugate_loss([real, constant], [constant, fake], "kl").backward()
    torch.testing.assert_close(fake.grad, (fake - 1).exp() / 4)
    real.requires_grad_()
    conjugate_loss(real, fake, "kl", reduction="none")[1].sum().backward()
    assert real.grad is None


def test_half_double_backward_is_rounded_once(device):
    v = torch.full((4,), -12.0, dtype=torch.float16, device=device)
    found = derivatives(lambda x: fake_loss(x) * 2.0**20, v)
    exact = accuracy.exact_derivatives(formulas("gan").b, v, 2)
    assert found[2].equal((exact[2] * 2**18).half())


def test_func_transforms(device):
    zeros = torch.zeros(3, 2, device=device)
    assert jvp(fake_loss, (zeros[0],), (zeros[0] + 1,))[1].item() == 0.5
    assert vmap(grad(fake_loss))(zeros).equal(zeros + 0.25)
    assert hessian(fake_loss)(zeros[0]).tolist() == [[0.125, 0], [0, 0.125]]
    assert jacfwd(jacfwd(fake_loss))(zeros[0]).tolist() == [[0.125, 0], [0, 0.125]]
    assert grad(grad(grad(grad(fake_loss))))(zeros[0, 0]).item() == -0.125
    assert jvp(conjugate, (zeros.half(),), (zeros.half() + 1,))[1].dtype == torch.float32


@pytest.mark.parametrize("dims", [(0, 0, 0), (2, None, None), (None, 1, 1), (None, None, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vmap_equals_a_loop(dims, reduction, dtype, device):
    batches = [torch.randn(5, *shape, device=device).to(dtype) for shape in [(2, 3), (4,), (3,)]]

    def loss(real, fake, weight):
        return conjugate_loss(
            real, fake, "js", reduction=reduction, real_weight=weight, real_label=0.9
        )

    def scalar(*inputs):
        return (
            sum(y.square().sum() for y in loss(*inputs)) if reduction == "none" else loss(*inputs)
        )

    inputs = [
        x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(batches, dims, strict=True)
    ]
    for function in (
        loss,
        grad(scalar, argnums=(0, 1)),
        lambda r, f, w: tuple(critic_stats([r, w], f, "kl")),
    ):
        found = vmap(function, dims)(*inputs)
        for i in range(5):
            expected = function(
                *(x[0 if dim is None else i] for x, dim in zip(batches, dims, strict=True))
            )
            torch.testing.assert_close(
                tuple(y[i] for y in found) if isinstance(found, tuple) else found[i], expected
            )


def test_backward_through_nested_vmap(device):
    (v,) = leaves(device, (2, 3, 4))
    found = vmap(vmap(fake_loss))(v)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), v)[0], v.sigmoid() / 4)


def test_weights_and_labels_under_func_transforms(device):
    v, x = torch.randn(3, device=device), torch.rand(2, 3, device=device)
    for argument, slope in [("real_weight", (-v).exp().log1p() / 3), ("real_label", -v / 3)]:

        def loss(x, argument=argument):
            return conjugate_loss(v, None, **{argument: x})

        torch.testing.assert_close(jvp(loss, (x[0],), (x[1],))[1], slope @ x[1])
        torch.testing.assert_close(vmap(grad(loss))(x), slope.expand(2, 3))
        torch.testing.assert_close(
            value_and_gradients(lambda x: vmap(loss)(x).sum(), x)[1], slope.expand(2, 3)
        )
    with pytest.raises(ValueError, match="broadcast"):
        vmap(lambda x: generator_loss(x, weight=torch.eye(3, device=device)))(
            torch.eye(3, device=device)
        )


def test_a_tiny_factor_meets_a_huge_slope_before_it_underflows(device):
    v = torch.full((10_000,), 81.0, device=device)
    _, gradient = value_and_gradients(lambda x: conjugate_loss(None, x, "kl").log(), v)
    torch.testing.assert_close(gradient, torch.full_like(v, 1e-4), rtol=1e-6, atol=0)
    weight = v.new_tensor(1e-35)
    _, gradient = value_and_gradients(
        lambda x: conjugate_loss(None, x, "kl", fake_weight=weight), v
    )
    assert gradient[0].item() == pytest.approx(5.5406224e-5, rel=1e-6)


def test_a_constant_side_is_not_saved(device):
    with torch.inference_mode():
        real = torch.zeros(2, device=device)
    fake = torch.zeros(2, device=device, requires_grad=True)
    conjugate_loss(real, fake).backward()
    assert fake.grad.tolist() == [0.25, 0.25]
    assert [y.requires_grad for y in conjugate_loss(real, fake, reduction="none")] == [False, True]


def test_float32_third_derivatives_keep_their_tails(device):
    v = torch.tensor([19.0, 25.0], device=device)
    found, wide = (
        kernel_derivatives("weighted_js:0.3", "conjugate", x, 3)[3] for x in (v, v.double())
    )
    assert found.equal(wide.float())
