"""The ops behave as built-in ones do under the rest of PyTorch."""

import io

import pytest
import torch
import torch._lazy.ts_backend
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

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
    pairwise_loss,
    weighted_js,
)
from fgan_ops._term import choose
from support import DTYPES, LE_CAM, LOSSES, ROOT, value_and_gradients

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
        + conjugate_loss(fake, real, LE_CAM, real_label=fake.sigmoid(), fake_weight=real.square())
        + conjugate(fake, "kl", critic_divergence="hellinger").mean()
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


ANNEALED = {
    "label": lambda r, f, s, _: conjugate_loss(r * s, f, real_label=1 - s),
    "both labels": lambda r, f, s, _: conjugate_loss(r, f, "kl", real_label=1 - s, fake_label=s),
    "unreduced": lambda r, f, s, _: (
        conjugate_loss(r, None, real_label=s, reduction="none").sum() + f.sum()
    ),
    "weight": lambda r, f, s, _: conjugate_loss(r, [f], real_weight=s, fake_weight=[2 * s]),
    "alpha through 0 and 1": lambda r, f, s, _: conjugate_loss(r, f, alpha(4 * s - 1)),
    "weighted_js": lambda r, f, s, _: (
        conjugate_loss(r, f) + critic_stats(r, f, weighted_js(s)).objective
    ),
    "critic": lambda r, f, s, _: generator_loss([r, f], "kl", critic_divergence=alpha(s + 0.7)),
    "made outside": lambda r, f, _, module: conjugate_loss(r, f, module.member),
    "module": lambda r, f, _, module: module(r, True) + module(f, False),
}


@pytest.mark.parametrize("case", ANNEALED)
def test_annealed_numbers_are_data_to_the_compiler(case, device):
    counter, function, module = CompileCounterWithBackend("inductor"), ANNEALED[case], GANLoss()
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    inputs = torch.rand(2, 5, device=device)
    for s in [i / 16 for i in range(1, 13)]:
        module.real_label, module.member = 1 - s, alpha(2 * s)
        found, expected = (
            value_and_gradients(lambda r, f, s=s, each=each: each(r, f, s, module), *inputs)
            for each in (compiled, function)
        )
        torch.testing.assert_close(found, expected)
    assert counter.frame_count <= 2


def test_an_annealed_label_is_still_checked():
    compiled = torch.compile(
        lambda s: conjugate_loss(torch.ones(2), None, real_label=s), backend="aot_eager"
    )
    compiled(0.1), compiled(0.2)
    with pytest.raises(ValueError, match="real_label must be in"):
        compiled(1.5)


@pytest.mark.parametrize(("size", "calls_in_backward"), [(8192, 0), (8193, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_small_compiled_loss_has_no_opaque_backward(size, calls_in_backward, dtype):
    def loss(real, fake):
        return conjugate_loss(real, fake, "js", real_label=real > 1, fake_weight=fake > 0) * 1000

    backend, inputs = AotEagerAndRecordGraphs(), torch.randn(2, size).to(dtype)
    found = value_and_gradients(torch.compile(loss, backend=backend), *inputs)
    torch.testing.assert_close(found, value_and_gradients(loss, *inputs))
    assert backend.bw_graphs[0].code.count("ops.fgan_ops") == calls_in_backward


def test_compiled_func_transforms():
    function, v = torch.vmap(torch.func.grad(plain_call)), torch.randn(2, 3, 4)
    torch.testing.assert_close(torch.compile(function, backend="aot_eager")(*v), function(*v))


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


def test_a_program_exported_with_the_first_release_loads():
    program = torch.export.load(ROOT / "tests" / "exported_0.1.0.pt2")
    found = program.module()(torch.tensor([-1, 0.5, 2]), torch.tensor([0.25, -3]))
    printed = [-1.1477, 1.0754, [-0.3723, 0.3333], 2.75, [-3.5176, -0.5024, 1.4885], 0.2547]
    torch.testing.assert_close(found, tuple(map(torch.tensor, printed)), rtol=0, atol=5e-5)


@pytest.mark.parametrize(("divergence", "critic"), [("alpha:0.5", ""), ("kl", "alpha:-1")])
def test_an_old_program_whose_logits_changed_scale_is_refused(divergence, critic):
    with pytest.raises(RuntimeError, match="export it again"):
        torch.ops.fgan_ops.total([torch.zeros(2)], [], divergence, "minimax", 0, critic=critic)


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
    labels = [None, torch.rand(2, device=device, requires_grad=True)]
    ops, term = torch.ops.fgan_ops, choose("critic", "gan", None, 0.9, 0.0)
    live = (*term[:2], torch.tensor([0, 0, 0.8, 0], dtype=torch.float64))
    # opcheck overwrites its inputs' copies, which an expanded tensor does not allow.
    checks = ("test_faketensor", "test_autograd_registration") + (
        "test_schema",
        "test_aot_dispatch_dynamic",
    ) * (layout != "expanded")
    for op, arguments in [
        (ops.total_of.default, (*term, logits, weights, [], 1, True)),
        (ops.total_of.live, (*live, logits, weights, labels, 1, True)),
        (ops.terms_of.default, (*term, logits, [], [], 1, True, [], 0, 0, False)),
        (ops.terms_of.default, (*term, logits, weights, labels, 1, True, upstream, 1, 0, True)),
        (ops.terms_of.default, (*term, logits, weights, [], 1, True, upstream, 2, 0, True)),
        (ops.stats_of.default, (*choose("critic", "kl"), logits, [], [], 1, True)),
    ]:
        assert set(torch.library.opcheck(op, arguments, test_utils=checks).values()) == {"SUCCESS"}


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


@pytest.mark.parametrize("name", [*LOSSES, LE_CAM])
def test_other_devices_get_the_same_values(name, lazy):
    def loss(real, fake):
        mask = fake.detach() > -1
        return (
            conjugate_loss(real, fake, name, fake_weight=mask, real_label=0.9)
            + conjugate_loss(real, None, name, real_label=real[0].sigmoid(), real_weight=real[1])
            + generator_loss(fake, name)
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


@pytest.mark.parametrize("name", [*LOSSES, LE_CAM])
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


@pytest.mark.parametrize("positives", [None, [2, 0, 0], [[0, 0, 2], [1, 1, -1]]])
def test_other_devices_get_the_same_pairwise_loss(positives, lazy):
    def results(device):
        pairs = positives and torch.tensor(positives).to(device)
        return value_and_gradients(
            lambda x, y, bias: pairwise_loss(x, y, positives=pairs, scale=2, bias=bias),
            *(x.to(device) for x in inputs),
        )

    inputs = torch.randn(3, 4), torch.randn(3, 4), torch.randn(3)
    torch.testing.assert_close([y.cpu() for y in results(lazy)], list(results("cpu")))
