"""Time a small critic step under torch.compile, with the fused loss and with the plain formula."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fgan_ops
from fgan_train.experiments.benchmark import (
    EAGER_LOSSES,
    check_agreement,
    time_interleaved,
    with_backward,
)


def compare(batch: int, width: int, device: str) -> dict[str, float]:
    layers = [nn.Linear(width, width), nn.ELU(), nn.Linear(width, width), nn.ELU()]
    critic = nn.Sequential(*layers, nn.Linear(width, 1)).to(device)
    real, fake = torch.randn(2, batch, width, device=device)
    parameters: list[Tensor] = list(critic.parameters())

    def step(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], list[Tensor]]:
        compiled = torch.compile(
            lambda: loss(critic(real), critic(fake)), fullgraph=True, dynamic=False
        )
        return with_backward(compiled, parameters)

    steps = {"fused": step(fgan_ops.conjugate_loss), "plain": step(EAGER_LOSSES["gan"])}
    check_agreement(steps, parameters)
    return time_interleaved(dict(steps), seconds=3, device=device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    for batch, width in [(64, 64), (128, 256), (4096, 32)]:
        fused, plain = compare(batch, width, device).values()
        print(
            f"batch {batch:4}, width {width:3}: fused {fused * 1e6:7.1f} us, "
            f"plain {plain * 1e6:7.1f} us, ratio {fused / plain:.3f}"
        )
