"""The ops behave as built-in ones do under the rest of PyTorch."""

import gc
import io

import pytest
import torch
import torch._lazy.ts_backend
import torch.distributed as dist
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel

from fgan_ops import (
    GANLoss,
    activation,
    alpha,
    conjugate,
    conjugate_loss,
    critic_stats,
    generator_loss,
    get_divergence,
    log_ratio,
)
from support import DTYPES, LOSSES, value_and_gradients

MODULE, FAMILY_MEMBER = GANLoss("hinge"), alpha(3)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def everything(real, fake):
    unreduced = conjugate_loss(real, [fake], "js", reduction="none", real_label=0.9)
    return (
        conjugate_loss([real, real.T], fake, "Reverse KL", real_weight=[real[0] > 0, None])
        + generator_loss(fake, alpha(0.5), critic_divergence="gan", reduction="sum")
        + unreduced[0].square().sum()
        + unreduced[1][0].sum()
        + (activation(real[:, ::2]) * log_ratio(real[:, ::2], "jeffrey")).sum()
        + critic_stats(real, fake).fake_accuracy
        + MODULE(fake, True, is_disc=False)
        + conjugate_loss(real.detach(), fake, FAMILY_MEMBER, reduction="none")[1].mean()
        + conjugate_loss(real, fake, get_divergence("kl"), reduction="none")[0].mean()
    )


def plain_call(real, fake):
    return conjugate_loss(real, fake)


@pytest.mark.parametrize("function", [plain_call, everything])
def test_compile_once_for_all_sizes(function, device):
    counter, counts = CompileCounterWithBackend("inductor"), []
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for size in (4, 7):
        inputs = torch.randn(size, size + 2, device=device), torch.randn(size, device=device)
        torch.testing.assert_close(
            value_and_gradients(compiled, *inputs), value_and_gradients(function, *inputs)
        )
        counts.append(counter.frame_count)
    # Floats read from a module make the first call trace twice, before any code is generated.
    assert counts[1] == counts[0] <= (1 if function is plain_call else 2)


def test_compiled_autograd(device):
    counter = CompileCounterWithBackend("aot_eager")
    inputs = torch.randn(3, 4, device=device), torch.randn(5, device=device)
    functions = [everything, everything]
    # These differ only in constants, which must therefore be part of the cache key.
    functions += [
        lambda r, f, n=n, y=y: conjugate_loss(r, f, n, real_label=y)
        for n, y in [("gan", 1.0), ("kl", 1.0), ("kl", 0.9)]
    ]
    for function in functions:
        leaves = [x.clone().requires_grad_() for x in inputs]
        loss = function(*leaves)
        with compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
            loss.backward()
        torch.testing.assert_close(
            tuple(x.grad for x in leaves), value_and_gradients(function, *inputs)[1:]
        )
    assert counter.frame_count == 4


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, device):
    class Loss(nn.Module):
        def forward(self, real, fake):
            return everything(real, fake)

    example = torch.randn(3, 4, device=device), torch.randn(5, device=device)
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(Loss(), example, dynamic_shapes=sizes, strict=strict)
    assert "fgan_ops.total" in str(program)
    saved = io.BytesIO()
    torch.export.save(program.run_decompositions(), saved)
    inputs = torch.randn(6, 4, device=device), torch.randn(9, device=device)
    torch.testing.assert_close(
        value_and_gradients(torch.export.load(saved).module(), *inputs),
        value_and_gradients(everything, *inputs),
    )


def test_exported_statistics_can_be_saved():
    class Stats(nn.Module):
        def forward(self, v):
            return critic_stats(v, v)

    v, saved = torch.randn(5), io.BytesIO()
    torch.export.save(torch.export.export(Stats(), (v,)), saved)
    assert torch.export.load(saved).module()(v) == critic_stats(v, v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["transposed", "sliced", "expanded"])
def test_opcheck(layout, dtype, device):
    base = torch.randn(4, 6, device=device).to(dtype)
    v = {"transposed": base.T, "sliced": base.T[::2], "expanded": base[:, 0].expand(3, 4)}[layout]
    logits = [v.requires_grad_(), torch.randn(2, device=device, requires_grad=True)]
    weights, upstream = (
        [torch.rand(4, device=device) > 0.5, None],
        [torch.rand((), device=device, requires_grad=True) for _ in logits],
    )
    ops, spec = torch.ops.fgan_ops, ("gan", "critic", 1, True, 0.9, 0.0, "")
    # opcheck overwrites its inputs' copies, which an expanded tensor does not allow.
    checks = ("test_faketensor", "test_autograd_registration") + (
        "test_schema",
        "test_aot_dispatch_dynamic",
    ) * (layout != "expanded")
    for op, arguments in [
        (ops.total, (logits, weights, *spec)),
        (ops.terms, (logits, [], [], 0, False, *spec)),
        (ops.terms, (logits, weights, upstream, 1, True, *spec)),
        (ops.terms, (logits, weights, upstream, 2, True, *spec)),
        (ops.stats, (logits, "kl", 1)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments, test_utils=checks).values()) == {
            "SUCCESS"
        }


@pytest.mark.parametrize("dtype", DTYPES)
def test_meta_and_fake_tensors(dtype):
    def describe(device):
        real, fake = torch.ones(3, 4, dtype=dtype, device=device), torch.ones(5, device=device)
        results = [*value_and_gradients(everything, real, fake), conjugate(real.T)]
        return [(y.shape, y.dtype) for y in results], results[-1].stride()

    expected = describe("cpu")
    assert describe("meta") == expected
    with FakeTensorMode():
        assert describe("cpu") == expected


def test_tensor_subclasses_see_the_op():
    class Marked(torch.Tensor):
        pass

    assert type(conjugate_loss(torch.zeros(2).as_subclass(Marked), None)) is Marked


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_gradient_scaler(dtype, device):
    critic, x = nn.Linear(4, 1, device=device), torch.randn(64, 4, device=device)
    (expected,) = torch.autograd.grad(conjugate_loss(*critic(x).chunk(2)), critic.weight)
    optimizer, scaler = (
        torch.optim.SGD(critic.parameters(), 0.1),
        torch.amp.GradScaler(device, init_scale=2.0**12),
    )
    with torch.autocast(device, dtype):
        logits = critic(x)
        loss = conjugate_loss(*logits.chunk(2))
    assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.testing.assert_close(critic.weight.grad, expected, rtol=0.02, atol=0.003)


def test_inference_and_deterministic_modes(device):
    inputs = torch.randn(3, 4, device=device), torch.randn(5, device=device)
    expected = value_and_gradients(everything, *inputs)
    with torch.inference_mode():
        assert everything(*(x.clone() for x in inputs)).equal(expected[0])
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        assert all(map(torch.equal, value_and_gradients(everything, *inputs), expected))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def lazy():
    """A device that has no kernel of ours, as MPS, XPU and XLA have none."""
    torch._lazy.ts_backend.init()
    return "lazy"


@pytest.mark.parametrize("name", LOSSES)
def test_other_devices_get_the_same_values(name, lazy):
    def loss(real, fake):
        mask = fake.detach() > -1
        return conjugate_loss(real, fake, name, fake_weight=mask, real_label=0.9) + generator_loss(
            fake, name
        )

    inputs = torch.randn(3, 4), torch.randn(5)
    found = [
        *value_and_gradients(loss, *(x.to(lazy) for x in inputs)),
        *critic_stats(*(x.to(lazy) for x in inputs), name),
    ]
    assert {y.device.type for y in found} == {lazy}
    torch.testing.assert_close(
        [y.cpu() for y in found],
        [*value_and_gradients(loss, *inputs), *critic_stats(*inputs, name)],
    )


@pytest.mark.parametrize("name", LOSSES)
def test_other_devices_get_the_same_limits(name, lazy):
    v = torch.tensor([-torch.inf, -30, -1e-6, 0, 20, torch.inf, torch.nan])
    for label in (0, 0.5, 1):
        found, expected = (
            conjugate_loss(x, None, name, real_label=label, reduction="none")
            for x in (v.to(lazy), v)
        )
        torch.testing.assert_close(
            found.cpu(), expected, equal_nan=True, rtol=1e-5, atol=1e-6 * (label == 0.5)
        )
    found, expected = (
        value_and_gradients(lambda x: conjugate(x, name).sum(), x)[1]
        for x in (v[1:5].to(lazy), v[1:5])
    )
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-36)


def _rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    critic, x = nn.Linear(3, 1), torch.randn(8, 3)
    (alone,) = torch.autograd.grad(conjugate_loss(*critic(x).chunk(2)), critic.weight)
    parallel, weight = DistributedDataParallel(critic), torch.tensor(float(rank))
    for _ in range(2):  # a rank that left a gradient undefined would fail on the second pass
        critic.zero_grad()
        conjugate_loss(*parallel(x).chunk(2), real_weight=weight, fake_weight=weight).backward()
        torch.testing.assert_close(critic.weight.grad, alone / 2)
    (folder / f"done{rank}").touch()
    # If DDP outlives the group, torch frees it under the GIL and can deadlock with gloo's thread.
    del parallel
    gc.collect()
    dist.destroy_process_group()


def test_ddp_with_one_rank_fully_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, (tmp_path,), nprocs=2)
    assert len(list(tmp_path.glob("done*"))) == 2
