"""Any rank, strides, offset and dtype, with weights, labels and lists."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fgan_ops import conjugate, conjugate_loss, get_divergence, reference
from support import DTYPES, LOSSES, kernel_derivatives, shapes, value_and_gradients, views

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
many = settings(max_examples=8 * settings().max_examples)


@many
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(DTYPES), name=st.sampled_from(LOSSES))
def test_views_equal_their_contiguous_copies(device, data, shape, dtype, name):
    v = data.draw(views(shape, dtype, device))
    found, expected = (kernel_derivatives(name, "conjugate", x) for x in (v, v.contiguous()))
    assert all(map(torch.equal, found, expected))


@st.composite
def sides(draw, device):
    """A list of logits, and a list of weights that broadcast to them."""
    tensors, weights = [], []
    for shape in draw(st.lists(shapes, min_size=1, max_size=3)):
        tensors.append(draw(views(shape, draw(st.sampled_from(DTYPES)), device)))
        reduced = [
            draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, len(shape))) :]
        ]
        dtype = draw(st.sampled_from([None, torch.bool, *INTEGERS, *DTYPES]))
        weights.append(dtype and draw(views(reduced, dtype, device)))
    return tensors, weights


@many
@given(
    data=st.data(),
    name=st.sampled_from(LOSSES),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    labels=st.tuples(st.sampled_from([1, 0.9, 0]), st.sampled_from([0, 0.25])),
)
def test_lists_weights_and_labels_match_the_reference(device, data, name, reduction, labels):
    (real, real_weight), (fake, fake_weight) = data.draw(sides(device)), data.draw(sides(device))
    leaves = [x.requires_grad_() for x in real + fake]
    before = [x.clone() for x in leaves]
    result = conjugate_loss(
        real,
        fake,
        name,
        reduction=reduction,
        real_weight=real_weight,
        fake_weight=fake_weight,
        real_label=labels[0],
        fake_label=labels[1],
    )
    outputs = result[0] + result[1] if reduction == "none" else [result] * len(leaves)
    upstream = [torch.full_like(y, 0.5).cumsum(0).cos() for y in outputs]
    count = len(leaves) if reduction == "none" else 1
    gradients = torch.autograd.grad(outputs[:count], leaves, upstream[:count])

    divergence, total, scale = get_divergence(name), 0, 0
    for i, (v, weight) in enumerate(zip(leaves, real_weight + fake_weight, strict=True)):
        term = reference.critic_term(divergence.name, divergence.parameter, labels[i >= len(real)])
        factor = (1 if weight is None else weight.double()) / (
            v.numel() if reduction == "mean" else 1
        )
        value, slope = (reference.derivative(term, v.double(), order) for order in (0, 1))
        total, scale = (
            total + (value * factor).sum(),
            scale + ((value.abs() + 1) * abs(factor)).sum(),
        )
        wide = torch.promote_types(v.dtype, torch.float32)
        noise, rounding = 32 * torch.finfo(wide).eps, torch.finfo(v.dtype)
        if reduction == "none":
            assert (outputs[i].dtype, outputs[i].shape) == (wide, v.shape)
            assert (
                (outputs[i] - value * factor).abs() <= noise * (value.abs() + 1) * abs(factor)
            ).all()
        exact = slope * factor * upstream[i]
        allowed = rounding.eps / 2 * exact.abs().clamp(min=rounding.tiny) + noise * (
            slope.abs() + 1
        ) * abs(factor)
        assert gradients[i].dtype == v.dtype
        assert ((gradients[i] - exact).abs() <= allowed).all()
        assert torch.equal(v, before[i])
    if reduction != "none":
        assert result.dtype == (
            torch.float64 if any(v.dtype == torch.float64 for v in leaves) else torch.float32
        )
        assert abs(result - total) <= 16 * torch.finfo(result.dtype).eps * scale


@pytest.mark.parametrize("dtype", DTYPES)
def test_short_slices_ignore_their_neighbours(dtype, device):
    for offset in range(1, 8):
        for length in range(1, 34):
            storage = torch.full((offset + length + 16,), math.nan, dtype=dtype, device=device)
            v = storage[offset : offset + length].normal_()
            found, expected = (
                value_and_gradients(lambda x: conjugate_loss(x, x), x) for x in (v, v.clone())
            )
            assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("length", [511, 512, 513, 1024, 1500, 5000])
def test_a_factor_for_each_row_equals_its_expanded_copy(length, device):
    """Rows that end before, at and after the CPU's blocks of 512 and tiles of 2,048."""
    v = torch.randn(7, length, device=device, requires_grad=True)
    weight, upstream = torch.rand(2, 7, 1, device=device).expand(2, 7, length)

    def results(weight, upstream):
        terms = conjugate_loss(None, v, fake_weight=weight, reduction="none")
        total = conjugate_loss(None, v, fake_weight=weight)
        return terms, total, *torch.autograd.grad(terms, v, upstream)

    expected = results(weight.contiguous(), upstream.contiguous())
    torch.testing.assert_close(results(weight, upstream), expected, rtol=0, atol=0)


def test_results_keep_the_memory_format(device):
    v = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert conjugate(v).stride() == v.stride()
    assert value_and_gradients(lambda x: conjugate_loss(x, None), v)[1].stride() == v.stride()


def test_lazily_negated_tensors(device):
    v, weight = (torch.randn(5, dtype=torch.complex64, device=device).conj().imag for _ in range(2))
    assert v.is_neg()
    expected = conjugate_loss(v.resolve_neg(), None, real_weight=weight.resolve_neg())
    assert conjugate_loss(v, None, real_weight=weight) == expected


@pytest.mark.parametrize("count", [1, 16, 17, 100])
def test_lists_of_any_length_are_one_node(count, device):
    tensors = [torch.randn(i + 1, device=device, requires_grad=True) for i in range(count)]
    loss = conjugate_loss(tensors[::2], tuple(tensors[1::2]))
    assert [node.variable for node, _ in loss.grad_fn.next_functions] == tensors[::2] + tensors[
        1::2
    ]
    parts = [
        conjugate_loss(None, x) if i % 2 else conjugate_loss(x, None) for i, x in enumerate(tensors)
    ]
    torch.testing.assert_close(loss, sum(parts))
    torch.testing.assert_close(
        torch.autograd.grad(loss, tensors), torch.autograd.grad(sum(parts), tensors)
    )
