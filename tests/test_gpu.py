"""What only a GPU can show: streams, graphs, launches and synchronisation."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fgan_ops import conjugate, conjugate_loss, critic_stats
from support import DTYPES, value_and_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def fake_loss(v):
    return conjugate_loss(None, v)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_current():
    loss, gradient = value_and_gradients(fake_loss, torch.zeros(2, device="cuda:1"))
    assert loss.device == gradient.device == torch.device("cuda:1")
    assert loss.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("size", [64, 2**20])
def test_graph_replay(size):
    v = torch.zeros(size, device="cuda")
    value_and_gradients(fake_loss, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, gradient = value_and_gradients(fake_loss, v)
    v.fill_(1)
    for _ in range(2):
        graph.replay()
        assert loss.item() == pytest.approx(1.3132617)
        assert gradient.sum().item() == pytest.approx(0.7310586, rel=1e-5)


def test_streams_share_nothing():
    inputs = torch.randn(2, 2**20, device="cuda")
    expected = [fake_loss(v) for v in inputs]
    torch.cuda.synchronize()
    streams, found = [torch.cuda.Stream() for _ in inputs], [[], []]
    for _ in range(100):
        for v, stream, losses in zip(inputs, streams, found, strict=True):
            with torch.cuda.stream(stream):
                losses.append(fake_loss(v))
    torch.cuda.synchronize()
    for losses, loss in zip(found, expected, strict=True):
        assert (torch.stack(losses) == loss).all()


@pytest.mark.parametrize("size", [64, 2**20])
def test_no_host_synchronisation(size):
    v = torch.zeros(size, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = value_and_gradients(
            lambda x: conjugate_loss(x, [x], real_weight=v == 0, fake_label=0.1), v
        )
        stats = critic_stats(v, v)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.item() == pytest.approx(-stats.objective.item())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [700, 9_000, 2**21 + 5])
def test_every_kernel_agrees_with_the_cpu(size, dtype):
    """Small enough for compute-sanitizer: one block, a few, and rings that wrap around."""

    def results(real, fake, weight):
        def loss(r, f):
            return conjugate_loss(r, f, fake_weight=weight) + conjugate(r).square().mean()

        return [*value_and_gradients(loss, real, fake), *critic_stats(real, fake)]

    inputs = torch.randn(size).to(dtype), torch.randn(size).to(dtype), torch.rand(size)
    found = results(*(x.cuda() for x in inputs))
    torch.testing.assert_close(found, results(*inputs), check_device=False)


def test_sixteen_small_tensors_take_one_launch_each_way():
    tensors = [torch.randn(200 + i, device="cuda", requires_grad=True) for i in range(16)]
    one = torch.ones((), device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        torch.autograd.grad(conjugate_loss(tensors[:8], tensors[8:]), tensors, one)
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events()) == 2
