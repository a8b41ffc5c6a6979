"""Timing beside stable eager torch: the code behind `fgan bench` and the scripts in bench/."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import relu, softplus
from torch.profiler import ProfilerActivity, profile

import fgan_ops

from .._common.devices import default_device

Function = Callable[[Tensor], Tensor]


def time_interleaved(
    candidates: dict[str, Callable[[], object]], *, seconds: float, device: str = "cpu"
) -> dict[str, float]:
    """Median seconds a call. The candidates take turns, so that noise falls on all alike."""
    wait = torch.get_device_module(torch.device(device).type).synchronize

    def batch(call: Callable[[], object], repeats: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats

    turn = min(seconds / (8 * len(candidates)), 0.02)
    repeats = {
        name: max(1, round(turn / min(batch(call, 1), batch(call, 2))))
        for name, call in candidates.items()
    }
    times: dict[str, list[float]] = {name: [] for name in candidates}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times.values())) < 3:
        for name, call in candidates.items():
            times[name].append(batch(call, repeats[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """The most memory that torch holds during a call, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = trace.profiler.kineto_results.events()  # the only record of each allocation
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


@dataclass(frozen=True)
class EagerLoss:
    """A loss as a careful user would write it: stable, and in as few torch calls as may be."""

    real: Function  # -a, or a if `subtract`, whichever is shorter
    fake: Function
    subtract: bool = False

    def combine(self, real: Tensor, fake: Tensor) -> Tensor:
        return fake - real if self.subtract else fake + real

    def __call__(self, real: Tensor, fake: Tensor) -> Tensor:
        return self.combine(self.real(widened(real)).mean(), self.fake(widened(fake)).mean())


def widened(v: Tensor) -> Tensor:
    """Half logits in float32, without which terms and sums overflow."""
    return v.float() if v.element_size() < 4 else v


def jeffrey_root(v: Tensor) -> Tensor:
    """The log ratio, detached."""
    v = v.detach()
    d = torch.where(v > 0, torch.maximum(v / 2, v - 1), -torch.log1p(-v))
    for _ in range(3):  # Newton's method reaches float32 in three steps
        m = torch.expm1(-d)
        d += (v - d + m) / (2 + m)
    return d


def _jeffrey_conjugate(v: Tensor) -> Tensor:
    d = jeffrey_root(v)
    # The conjugate is the maximum over u of u v - f(u), so u needs no gradient.
    return torch.exp(d) * (v - v.detach()) + (torch.expm1(d) + d)


def _js_conjugate(v: Tensor) -> Tensor:
    low = v.clamp(max=30)
    return torch.log1p(torch.expm1(low) / 2) + (v - low)


def _same(v: Tensor) -> Tensor:
    return v


def _weighted_js_conjugate(v: Tensor) -> Tensor:
    low = v.clamp(max=30)
    return 0.7 * (math.log(0.7) - torch.log(-torch.expm1(softplus(-low) / -0.3)) + (v - low))


EAGER_LOSSES = {
    "gan": EagerLoss(lambda v: softplus(-v), softplus),
    "kl": EagerLoss(_same, lambda v: torch.exp(v - 1), subtract=True),
    "reverse_kl": EagerLoss(lambda v: torch.exp(-v), lambda v: v - 1),
    "pearson": EagerLoss(_same, lambda v: torch.addcmul(v, v, v, value=0.25), subtract=True),
    "neyman": EagerLoss(lambda v: torch.expm1(-v), lambda v: -2 * torch.expm1(v * -0.5)),
    "hellinger": EagerLoss(lambda v: torch.expm1(-v), torch.expm1),
    "jeffrey": EagerLoss(_same, _jeffrey_conjugate, subtract=True),
    "js": EagerLoss(lambda v: _js_conjugate(-v), _js_conjugate),
    "total_variation": EagerLoss(lambda v: v.tanh() / 2, lambda v: v.tanh() / 2, subtract=True),
    "weighted_js:0.3": EagerLoss(
        lambda v: softplus(-v) + 0.3 * math.log(0.3), _weighted_js_conjugate
    ),
    "alpha:0.5": EagerLoss(lambda v: 2 * torch.expm1(v * -0.5), lambda v: 2 * torch.expm1(v / 2)),
    "least_squares": EagerLoss(lambda v: (v - 1).square(), torch.square),
    "hinge": EagerLoss(lambda v: relu(1 - v), lambda v: relu(1 + v)),
    "wasserstein": EagerLoss(_same, _same, subtract=True),
}


def with_backward(
    loss: Callable[[], Tensor], leaves: Sequence[Tensor]
) -> Callable[[], list[Tensor]]:
    """A call that runs forward and backward, and returns the loss."""

    def step() -> list[Tensor]:
        for leaf in leaves:
            leaf.grad = None
        value = loss()
        value.backward()
        return [value]

    return step


def check_agreement(steps: dict[str, Callable[[], list[Tensor]]], leaves: Sequence[Tensor]) -> None:
    """Raise unless every step gives the first one's values and gradients."""
    expected = None
    for name, step in steps.items():
        found = [x.detach() for x in step()] + [x.grad for x in leaves if x.grad is not None]
        expected = expected or found
        for x, y in zip(found, expected, strict=True):
            # Wide enough for the peers, which cancel in the tails and sum in float32.
            tolerance = max(2e-3, 2 * torch.finfo(y.dtype).eps)
            floor = tolerance / 100 * max(float(y.abs().max()), 1 / y.numel())
            torch.testing.assert_close(
                x,
                y,
                rtol=tolerance,
                atol=max(floor, 6e-8 * (y.dtype == torch.float16)),
                msg=lambda text, name=name: f"{name} disagrees: {text}",  # type: ignore[misc]
            )


def _quick_cell(name: str, size: int, device: str) -> str:
    leaves = [torch.randn(size, device=device, requires_grad=True) for _ in range(2)]
    steps = {
        "fused": with_backward(lambda: fgan_ops.conjugate_loss(leaves[0], leaves[1], name), leaves),
        "eager": with_backward(lambda: EAGER_LOSSES[name](*leaves), leaves),
    }
    check_agreement(steps, leaves)
    fused, eager = time_interleaved(dict(steps), seconds=0.45, device=device).values()
    return f"{fused * 1e6:9.1f}{eager * 1e6:9.1f}{eager / fused:6.1f}x"


def print_quick_table(device: str | None = None, sizes: Sequence[int] = (64, 8192, 2**20)) -> None:
    """Forward plus backward of every critic loss, in about half a minute."""
    device = device or str(default_device())
    torch.manual_seed(0)
    print(f"Critic loss, forward plus backward, float32 on {device}. Times in microseconds.\n")
    print(f"{'logits a side':<16}" + "".join(f"{size:>25,}" for size in sizes))
    print(" " * 16 + f"{'fused':>9}{'eager':>9}{'gain':>7}" * len(sizes))
    for name in EAGER_LOSSES:
        print(f"{name:<16}" + "".join(_quick_cell(name, n, device) for n in sizes), flush=True)
