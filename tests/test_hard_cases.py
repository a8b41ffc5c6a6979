"""Inputs on which other implementations of these losses have gone wrong."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fgan_ops import conjugate, conjugate_loss
from support import kernel_derivatives, value_and_gradients

inf, f32, f64 = math.inf, torch.float32, torch.float64


def fake_loss(v, name="gan"):
    return conjugate_loss(None, v, name)


@pytest.mark.parametrize(
    ("name", "v", "dtype", "expected"),
    [
        ("gan", 20, f32, [20]),
        ("gan", 100, f32, [100, 1]),
        ("gan", -20, f32, [2.0611536e-9, 2.0611536e-9]),
        ("gan", 0.0, f32, [0.6931472, 0.5, 0.25]),
        ("gan", -0.0, f32, [0.6931472, 0.5, 0.25]),
        ("gan", 20.5, f64, [20.5000000013]),
        ("gan", 40, f64, [None, None, 4.24835425529e-18]),
        ("gan", -40, f64, [None, None, 4.24835425529e-18]),
        ("gan", -inf, f32, [0, 0]),
        ("gan", inf, f32, [inf, 1]),
        ("js", 1e-6, f32, [5.0000013e-7]),
        ("hellinger", 20, f32, [4.8516519e8]),
        ("hellinger", -20, f32, [None, 2.0611536e-9]),
        ("reverse_kl", 110, f32, [109, 1]),
        ("reverse_kl", -100, f32, [-101, 1]),
        ("kl", 89.5, f32, [2.7230878e38]),
        ("pearson", -inf, f32, [inf]),
        ("jeffrey", -1000, f32, [-7.90083002, 0.00100593687]),
        ("jeffrey", 1e-4, f32, [1.000025e-4]),
        ("jeffrey", 1, f32, [1.33036612]),
        ("jeffrey", 50, f32, [1.90734657e21]),
        ("total_variation", 10, f32, [None, 4.1223072e-9]),
        ("weighted_js:0.3", 0, f32, [-0.17653228]),
        ("weighted_js:0.3", 200, f32, [138.907547, 0.7]),
        ("alpha:0.5", 0, f32, [0, 1, 0.5]),
        ("alpha:0.5", 30, f32, [6538032.745]),
        ("alpha:3", -2, f32, [-1 / 3, 0]),
        ("alpha:3", 1, f32, [1.39871747]),
        ("hinge", -1, f32, [0, 0, 0]),
    ],
)
def test_values(name, v, dtype, expected, device):
    v = torch.tensor(v, dtype=dtype, device=device)
    for found in (
        kernel_derivatives(name, "conjugate", v),
        value_and_gradients(lambda x: fake_loss(x, name), v),
    ):
        for y, exact in zip(found, expected, strict=False):
            if exact is not None:
                assert y.item() == pytest.approx(exact, rel=3e-7 if dtype == f32 else 3e-12, abs=0)


def test_half_sums_do_not_overflow(device):
    assert fake_loss(torch.ones(70_000, device=device).half()).item() == pytest.approx(
        1.3132617, rel=2e-7
    )
    v = torch.tensor([0] * 1023 + [13], dtype=torch.float16, device=device)
    assert fake_loss(v, "kl").item() == pytest.approx(159.308, abs=1e-3)


def test_a_long_sum_does_not_stall(device, set_threads):
    set_threads(1)
    assert fake_loss(torch.ones(2**25, device=device), "kl").item() == pytest.approx(1, abs=2**-23)


def test_half_gradients_are_rounded_after_scaling(device):
    v = torch.full((65_536,), -8, dtype=torch.float16, device=device)
    _, gradient = value_and_gradients(lambda x: fake_loss(x) * 65_536, v)
    assert (gradient == torch.tensor(3.354e-4).half().item()).all()


@pytest.mark.parametrize("position", [0, 500, 999])
def test_one_nan(position, device):
    v = torch.zeros(1000, device=device)
    v[position] = math.nan
    loss, gradient = value_and_gradients(fake_loss, v)
    assert loss.isnan()
    assert gradient.isnan().nonzero().tolist() == [[position]]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**31 - 2, 2**31 + 8])
def test_past_two_to_the_31(size, device):
    v = torch.zeros(size, dtype=torch.float16, device=device)
    loss, gradient = value_and_gradients(lambda x: fake_loss(x) * 2**20, v)
    assert loss.item() / 2**20 == pytest.approx(0.6931472, rel=2e-7)
    assert gradient[-1].item() == gradient.min().item() == gradient.max().item() == 2**-12


def test_upstream_gradients(device):
    assert (
        value_and_gradients(lambda x: conjugate(x).sum(), torch.zeros(4, device=device))[1].tolist()
        == [0.5] * 4
    )
    v = torch.zeros(3, device=device, requires_grad=True)
    conjugate(v).backward(v.new_tensor([1, 0, -2]))
    assert v.grad.tolist() == [0.5, 0, -1]


def test_repeated_backward(device):
    v = torch.zeros(2, device=device, requires_grad=True)
    loss = 3 * fake_loss(v)
    for expected in (0.75, 1.5):
        loss.backward(retain_graph=True)
        assert v.grad.tolist() == [expected] * 2
    assert v.tolist() == [0, 0]


def test_backward_after_the_graph_is_freed(device):
    loss = fake_loss(torch.zeros(2, device=device, requires_grad=True))
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("changed", ["logits", "weight"])
def test_inputs_changed_before_backward(changed, device):
    v = torch.zeros(2, device=device, requires_grad=True).clone()
    weight = torch.ones(2, device=device)
    loss = conjugate_loss(None, v, fake_weight=weight)
    (v if changed == "logits" else weight).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_loss_may_change_in_place(device):
    v = torch.zeros(2, device=device, requires_grad=True)
    loss = fake_loss(v)
    loss += v.sum()
    loss *= 2
    loss.backward()
    assert v.grad.tolist() == [2.5, 2.5]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant, device):
    v = torch.zeros(2, device=device, requires_grad=True)
    checkpoint(fake_loss, v, use_reentrant=reentrant).backward()
    assert v.grad.tolist() == [0.25, 0.25]
