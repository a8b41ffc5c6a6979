"""Time whole training steps, with the plain loss and with fgan_ops, eager and compiled.

    python bench/steps.py [WORD ...] [--device cuda]

A step is forward, backward and Adam. Words choose the jobs whose names contain them. Each version
trains its own copy of the networks, and their losses are compared over the first three steps. Peak
memory is what torch allocates during a step. The loss's share is of the plain eager step.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from fgan_train.experiments.benchmark import peak_bytes, time_interleaved, with_backward
from workloads import WORKLOADS, Update

Workload = Callable[[], list[Update]]


def fresh(workload: Workload, device: str) -> list[Update]:
    torch.manual_seed(0)
    with torch.device(device):
        return workload()


def training_step(updates: list[Update], version: str, compiled: bool) -> Callable[[], Tensor]:
    def prepare(update: Update) -> Callable[[], Tensor]:
        loss_of, adam = getattr(update, version), torch.optim.Adam(update.parameters, fused=True)
        forward = torch.compile(
            lambda: loss_of(*update.network()), fullgraph=True, dynamic=False, disable=not compiled
        )

        def run() -> Tensor:
            loss = forward()
            loss.backward(inputs=update.parameters)
            adam.step()
            adam.zero_grad()
            return loss.detach()

        return run

    runs = [prepare(update) for update in updates]
    return lambda: [run() for run in runs][-1]


def parts_of_plain_step(workload: Workload, device: str) -> dict[str, Callable[[], object]]:
    """The plain loss alone, and the step with sums in its place."""

    def alone(update: Update) -> Callable[[], object]:
        leaves = [x.detach().requires_grad_() for x in update.network()]
        return with_backward(lambda: update.plain(*leaves), leaves)

    losses = [alone(update) for update in fresh(workload, device)]
    rest = [
        update._replace(plain=lambda *outputs: 0 * torch.stack([x.sum() for x in outputs]).sum())
        for update in fresh(workload, device)
    ]
    return {
        "loss": lambda: [run() for run in losses],
        "rest": training_step(rest, "plain", compiled=False),
    }


def check_losses(steps: dict[str, Callable[[], Tensor]]) -> None:
    first, *others = ([step() for _ in range(3)] for step in steps.values())
    for losses in others:
        torch.testing.assert_close(losses, first, rtol=1e-3, atol=0)


def measure(name: str, device: str, seconds: float) -> str:
    torch.compiler.reset()
    steps = {
        f"{version} {compiled}": training_step(fresh(WORKLOADS[name], device), version, compiled)
        for version in ("plain", "fused")
        for compiled in (False, True)
    }
    check_losses(steps)
    peaks = [peak_bytes(step, device) for step in steps.values()]
    parts = parts_of_plain_step(WORKLOADS[name], device)
    *times, loss, rest = time_interleaved(steps | parts, seconds=seconds, device=device).values()
    cells = [f"{t * 1e3:.4g} ms, {peak / 1e6:.3g} MB" for t, peak in zip(times, peaks, strict=True)]
    gain = min(times[:2]) / min(times[2:])
    return f"| {name} | {loss / (loss + rest):.0%} | {' | '.join(cells)} | {gain:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=6, help="of timing for each job")
    options = parser.parse_args()
    print(
        "| job | loss's share | plain | compiled | fgan_ops | compiled | gain |\n"
        + "|---" * 7
        + "|"
    )
    for name in WORKLOADS:
        if any(word in name for word in options.words):
            print(measure(name, options.device, options.seconds), flush=True)
