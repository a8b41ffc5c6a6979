"""Choosing a device, and CUDA graphs. Stand-ins check the logic; the `cuda` tests need a GPU."""

import gc
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils._python_dispatch import TorchDispatchMode

from fgan_train import (
    DistanceTrainer,
    Trainer,
    VAETrainer,
    default_device,
    networks,
    parzen_log_likelihood,
)
from fgan_train._common import devices
from fgan_train.measures import cross_fitting
from fgan_train.measures.distances import median_distance
from fgan_train.training.batches import Position, stream_batches
from fgan_train.training.cuda_graphs import StepGraphs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_networks(outputs=1):
    torch.manual_seed(0)
    generator = networks.mlp_generator((2,), 4, (32,), image=False)
    return generator, networks.mlp_critic((2,), (32,), outputs=outputs)


@pytest.fixture
def four_gpus(monkeypatch):
    """The third is the current one. Returns the trial that decides whether one works."""
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    for name, value in {"is_available": True, "device_count": 4, "current_device": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(devices, "_run_a_loss", trial := mock.Mock())
    return trial


def test_a_process_gets_its_own_gpu(four_gpus, monkeypatch):
    assert default_device() == devices.resolve_device("cuda") == torch.device("cuda:2")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert default_device() == torch.device("cuda:3")
    assert devices.resolve_device("cuda:1") == torch.device("cuda:1")


def test_a_gpu_that_fails_is_passed_over_or_refused_with_the_cause(four_gpus):
    four_gpus.side_effect = NotImplementedError("built without kernels\nand a long list")
    with pytest.warns(RuntimeWarning, match="using the CPU.*built without kernels"):
        assert default_device() == torch.device("cpu")
    with pytest.raises(ValueError, match=r"cuda:2.*\(built without kernels\)"):
        devices.resolve_device("cuda")


def test_indices_are_on_the_device_of_their_data():
    places = []

    class Indices(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            if op is torch.ops.aten.index.Tensor:
                places.append(args[1][0].device.type)
            return op(*args, **(kwargs or {}))

    rows = torch.empty(3000, 2, device="meta")
    with Indices():
        next(stream_batches(rows, Position(), batch_size=8, seed=0))
        cross_fitting.draw(rows, 8)
        with mock.patch("torch.pdist", return_value=torch.ones(3)):
            median_distance(rows)
    assert places == ["meta"] * 3


@pytest.fixture
def products():
    """Puts torch's precision of matrix products back."""
    yield [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


def test_rough_products_change_no_score(products, device):
    samples, points = torch.rand(2, 600, 784, device=device)
    expected = parzen_log_likelihood(samples, points, 0.17)
    torch.set_float32_matmul_precision("medium")
    assert torch.equal(parzen_log_likelihood(samples, points, 0.17), expected)
    assert torch.get_float32_matmul_precision() == "medium"


def test_products_still_follow_the_general_setting_afterwards(products):
    torch.backends.fp32_precision = "tf32"
    parzen_log_likelihood(torch.rand(5, 2), torch.rand(5, 2), 1.0)
    assert [backend.fp32_precision for backend in products] == ["tf32", "tf32"]
    torch.backends.fp32_precision = "ieee"
    assert [backend.fp32_precision for backend in products] == ["ieee", "ieee"]


def test_graphs_share_a_pool_and_read_the_rate_of_each_step(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := mock.MagicMock())
    optimizer = torch.optim.Adam([torch.zeros(1)], 0.5, fused=True)
    group, graphs = optimizer.param_groups[0], StepGraphs()

    def rate_seen(variant):
        # Like a graph, the stand-in never calls this again after the capture.
        return graphs.run(lambda: {"lr": torch.as_tensor(group["lr"])}, variant, (), [optimizer])

    for step in range(12):
        group["lr"] = step / 16
        assert rate_seen(step % 2)["lr"] == step / 16
        assert isinstance(group["lr"], float)
    assert (cuda.graph.call_count, cuda.graph_pool_handle.call_count) == (2, 1)
    replays = cuda.CUDAGraph().replay.call_count
    group["betas"] = (0.1, 0.9)
    rate_seen(0)
    assert cuda.CUDAGraph().replay.call_count == replays == 6


def after_steps(trainer, schedule=None, batch_size=32):
    schedulers = list(map(schedule, trainer.optimizers.values())) if schedule else []
    for batch in torch.randn(24, batch_size, 2):
        trainer.step(batch)
        for scheduler in schedulers:
            scheduler.step()
    return trainer.networks.state_dict()


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"update": "alternating", "critic_steps": 2}])
@pytest.mark.parametrize(
    "schedule",
    [
        None,
        lambda optimizer: LambdaLR(optimizer, lambda step: float(step < 12)),
        lambda optimizer: OneCycleLR(optimizer, 1e-2, total_steps=25),
    ],
)
def test_cuda_graphs_follow_eager_steps(schedule, options):
    graphed, eager = (
        after_steps(Trainer(*make_networks(), 4, "kl", cuda_graph=graph, **options), schedule)
        for graph in (True, False)
    )
    torch.testing.assert_close(graphed, eager, atol=1e-4, rtol=0)


@needs_gpu
def test_cuda_graphs_of_mmd_on_large_batches():
    graphed, eager = (
        after_steps(DistanceTrainer(make_networks()[0], 4, cuda_graph=graph), batch_size=2100)
        for graph in (True, False)
    )
    torch.testing.assert_close(graphed, eager, atol=1e-4, rtol=0)


@needs_gpu
def test_cuda_graphs_outlive_the_collection_of_others():
    first = Trainer(*make_networks(), 4, cuda_graph=True)
    expected = after_steps(first)
    first.cycle, second = first, Trainer(*make_networks(), 4, cuda_graph=True)

    @second.critic.register_forward_hook
    def collect(*_):
        if torch.cuda.is_current_stream_capturing():
            gc.collect()

    gc.disable()
    try:
        del first
        torch.testing.assert_close(after_steps(second), expected, atol=1e-4, rtol=0)
    finally:
        gc.enable()


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("place", ["cpu", "cuda"], ids=["host data", "device data"])
def test_cuda_steps_never_wait(place):
    rows = torch.randn(500, 2, device=place)
    batches = stream_batches(rows, Position(), batch_size=32, seed=0)
    for trainer in (
        Trainer(*make_networks(), 4, "kl"),
        DistanceTrainer(make_networks()[0], 4),
        VAETrainer(*make_networks(outputs=8), 4, "gaussian"),
    ):
        for step in range(6):
            with no_waiting() if step else nullcontext():
                metrics = trainer.step(next(batches)[0][0])
                cross_fitting.draw(rows, 8)
        assert metrics["skipped"] == 0


@needs_gpu
def test_cuda_is_the_default_device_and_the_current_one():
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        assert Trainer(*make_networks(), 4).device == torch.device("cuda", last)
