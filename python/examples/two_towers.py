"""Two towers learn to match the upper halves of MNIST digits to the lower, under SigLIP's loss.

They are trained twice from the same start: with pairwise_loss, and with the plain formula.

python two_towers.py MNIST_FOLDER [--batch 4096] [--steps 150]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize

from fgan_ops import pairwise_loss
from fgan_train import default_device
from fgan_train.data import open_source
from fgan_train.experiments.benchmark import peak_bytes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mnist", type=Path, help="the folder of MNIST's idx files")
parser.add_argument("--batch", type=int, default=4096)
parser.add_argument("--steps", type=int, default=150)
options = parser.parse_args()

device = default_device()
source = open_source(options.mnist)
halves = source.read(range(len(source))).reshape(len(source), 2, -1).to(device)
# What all images share would pull every embedding to one point.
held_out, training = (halves - halves.mean(0)).tensor_split([min(1000, len(halves) // 4)])


def fused(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return pairwise_loss(x, y, scale=scale, bias=bias, reduction="sum") / len(x)


def plain(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    signs = 2 * torch.eye(len(x), device=device) - 1
    return -logsigmoid(signs * (scale * x @ y.T + bias)).sum() / len(x)


def train(loss: Callable[..., Tensor]) -> str:
    torch.manual_seed(0)
    towers = nn.ModuleList(
        nn.Sequential(nn.Linear(halves.shape[2], 256), nn.GELU(), nn.Linear(256, 64))
        for _ in range(2)
    ).to(device)
    log_scale, bias = (nn.Parameter(torch.tensor(x, device=device)) for x in (2.3, -10.0))
    adam = torch.optim.Adam([*towers.parameters(), log_scale, bias], 3e-3, (0.9, 0.95), fused=True)

    def embed(pairs: Tensor) -> list[Tensor]:
        return [normalize(tower(pairs[:, half])) for half, tower in enumerate(towers)]

    def step() -> None:
        rows = torch.randperm(len(training), device=device)[: options.batch]
        loss(*embed(training[rows]), log_scale.exp(), bias).backward()
        adam.step()
        adam.zero_grad()

    peak, start = peak_bytes(step, device.type), time.perf_counter()
    for _ in range(options.steps):
        step()
    upper, lower = embed(held_out)
    found = (upper @ lower.T).argmax(1) == torch.arange(len(held_out), device=device)
    accuracy = found.float().mean().item()
    milliseconds = (time.perf_counter() - start) / options.steps * 1e3
    return (
        f"finds {accuracy:.1%} of {len(held_out):,} held-out lower halves; "
        f"{milliseconds:.1f} ms a step; peak {peak / 1e6:.0f} MB"
    )


print("pairwise_loss:", train(fused), flush=True)
print("plain formula:", train(plain))
