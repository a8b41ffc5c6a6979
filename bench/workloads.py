"""The training jobs of bench/steps.py. Each loss is written twice: plainly, and with fgan_ops."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import linear, normalize, softplus

from fgan_ops import conjugate_loss, generator_loss, pairwise_loss


class Update(NamedTuple):
    """One forward pass, backward pass and optimiser step."""

    parameters: list[Tensor]
    network: Callable[[], tuple[Tensor, ...]]  # everything before the loss
    plain: Callable[..., Tensor]
    fused: Callable[..., Tensor]


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ELU())]
    return nn.Sequential(*layers[:-1])


def two_towers(batch: int) -> list[Update]:
    towers = nn.ModuleList([mlp(392, 256, 64), mlp(392, 256, 64)])
    log_scale, bias = nn.Parameter(torch.tensor(2.3)), nn.Parameter(torch.tensor(-10.0))
    left, right = torch.randn(2, batch, 392)

    def network() -> tuple[Tensor, ...]:
        return normalize(towers[0](left)), normalize(towers[1](right)), log_scale.exp(), bias

    def plain(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        # softplus(-v) = softplus(v) - v spares it the usual matrix of signs.
        x = x * scale
        return (softplus(linear(x, y, bias)).sum() - (x * y).sum()) / batch - bias

    def fused(x: Tensor, y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return pairwise_loss(x, y, scale=scale, bias=bias, reduction="sum") / batch

    return [Update([*towers.parameters(), log_scale, bias], network, plain, fused)]


def knowledge_graph(batch: int, count: int, width: int) -> list[Update]:
    """DistMult, with four true tails a query. The plain version's targets are made beforehand."""
    entities, relations = (nn.Parameter(torch.randn(n, width) / 3) for n in (count, 237))
    bias = nn.Parameter(torch.zeros(count))
    heads, kinds = torch.randint(count, (batch,)), torch.randint(237, (batch,))
    tails = torch.stack([torch.arange(batch).repeat(4), torch.randint(count, (4 * batch,))])
    low, high = 1 / count, 0.9 + 1 / count
    targets = torch.full((batch, count), low).index_put_(tuple(tails), torch.tensor(high))

    def fused(x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
        total = pairwise_loss(
            x, y, positives=tails, bias=bias, reduction="sum", real_label=high, fake_label=low
        )
        return total / (batch * count)

    return [
        Update(
            [entities, relations, bias],
            lambda: (entities[heads] * relations[kinds], entities, bias),
            lambda x, y, bias: bce(linear(x, y, bias), targets),
            fused,
        )
    ]


def multi_label(batch: int, count: int, width: int, soft: bool) -> list[Update]:
    """Soft targets need the logits. For those of 0 and 1, the last layer is part of the loss."""
    body, head, features = mlp(256, 256, width), nn.Linear(width, count), torch.randn(batch, 256)
    parameters: list[Tensor] = [*body.parameters(), *head.parameters()]
    targets = torch.rand(batch, count) if soft else (torch.rand(batch, count) < 0.002).float()
    if soft:
        return [
            Update(
                parameters,
                lambda: (head(body(features)),),
                lambda v: bce(v, targets),
                lambda v: conjugate_loss(v, None, real_label=targets),
            )
        ]
    ones = targets.nonzero().T

    def fused(x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
        return pairwise_loss(x, y, positives=ones, bias=bias, reduction="sum") / targets.numel()

    return [
        Update(
            parameters,
            lambda: (body(features), head.weight, head.bias),
            lambda x, y, bias: bce(linear(x, y, bias), targets),
            fused,
        )
    ]


def gan(generator: nn.Module, critic: nn.Module, noise: Tensor, real: Tensor) -> list[Update]:
    def both_sides() -> tuple[Tensor, ...]:
        with torch.no_grad():
            fake = generator(noise)
        return critic(real), critic(fake)

    return [
        Update(
            list(critic.parameters()),
            both_sides,
            lambda real, fake: softplus(-real).mean() + softplus(fake).mean(),
            conjugate_loss,
        ),
        Update(
            list(generator.parameters()),
            lambda: (critic(generator(noise)),),
            lambda fake: softplus(-fake).mean(),
            generator_loss,
        ),
    ]


def mlp_gan() -> list[Update]:
    return gan(mlp(8, 64, 64, 2), mlp(2, 64, 64, 1), torch.randn(128, 8), torch.randn(128, 2))


def dcgan() -> list[Update]:
    up = partial(nn.ConvTranspose2d, kernel_size=4, stride=2, padding=1)
    down = partial(nn.Conv2d, kernel_size=4, stride=2, padding=1)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(100, 128, 4, bias=False), nn.BatchNorm2d(128), nn.ReLU()),
        *(up(128, 64, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        *(up(64, 32, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(up(32, 3), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(down(3, 32), nn.ELU(), down(32, 64), nn.ELU(), down(64, 128), nn.ELU()),
        nn.Conv2d(128, 1, 4),
    )
    return gan(generator, critic, torch.randn(64, 100, 1, 1), torch.randn(64, 3, 32, 32))


WORKLOADS: dict[str, Callable[[], list[Update]]] = {
    "two towers, 1,024 pairs": partial(two_towers, 1024),
    "two towers, 8,192 pairs": partial(two_towers, 8192),
    "knowledge graph, 512 x 14,541, D = 200": partial(knowledge_graph, 512, 14_541, 200),
    "knowledge graph, 128 x 123,182, D = 64": partial(knowledge_graph, 128, 123_182, 64),
    "multi-label, soft targets": partial(multi_label, 512, 8192, 64, soft=True),
    "multi-label, 0/1 targets": partial(multi_label, 512, 8192, 64, soft=False),
    "MLP GAN": mlp_gan,
    "DCGAN": dcgan,
}
