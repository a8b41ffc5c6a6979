"""What bench/run.py times: a cell, its inputs, and the competing ways to compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import mse_loss

import fgan_ops
from fgan_train.benchmark import EAGER_LOSSES, widened, with_backward

Step = Callable[[], list[Tensor]]
Route = Callable[..., Any]
# HiFi-GAN's eight critics at batch 16 give about these shares of 8,192 logits.
LIST_SHARES = (0.2, 0.2, 0.205, 0.205, 0.215, 0.25, 0.125, 0.065)


@dataclass(frozen=True)
class Cell:
    loss: str
    size: int  # logits a side
    call: str = "mean"
    dtype: str = "float32"
    layout: str = "dense"
    saturated: bool = False

    @property
    def is_reduced_loss(self) -> bool:
        return self.call not in ("none", "activation", "conjugate", "log_ratio", "stats")


def draw_logits(cell: Cell, size: int, device: str) -> Tensor:
    def draw(*shape: int) -> Tensor:
        v = torch.randn(shape, device=device)
        if cell.saturated:  # e^-|v| and its square are subnormal or zero
            v = -70 - 15 * v
        return v.to(getattr(torch, cell.dtype))

    match cell.layout:
        case "offset":
            return draw(size + 3)[3:]
        case "strided":
            return draw(size, 2)[:, 0]
        case "channels_last":
            return draw(size // 64, 4, 4, 4).contiguous(memory_format=torch.channels_last)
    return draw(16, size // 16) if cell.call == "weighted" else draw(size)


def routes(cell: Cell, like: Tensor) -> dict[str, Route]:
    """The fused call and its peers, as functions of the logits. `eager` is the one to compile."""
    name, eager = cell.loss, EAGER_LOSSES[cell.loss]
    sign = -1 if eager.subtract else 1
    ones, zeros = torch.ones_like(widened(like)), torch.zeros_like(widened(like))
    builtin: Any = {"gan": bce, "least_squares": mse_loss}.get(name)

    def real(v: Tensor) -> Tensor:
        return eager.real(widened(v))

    def fake(v: Tensor) -> Tensor:
        return eager.fake(widened(v))

    def critic(**options: Any) -> Route:
        return lambda r, f: fgan_ops.conjugate_loss(r, f, name, **options)

    def torch_critic(target: Tensor = ones, **options: Any) -> Route:
        return lambda r, f: (
            builtin(widened(r), target, **options) + builtin(widened(f), zeros, **options)
        )

    found: dict[str, Route | None]
    match cell.call:
        case "mean" if cell.layout == "list":
            found = {
                "fused": lambda *x: fgan_ops.conjugate_loss(x[:8], x[8:], name),
                "eager": lambda *x: sum(map(eager, x[1:8], x[9:]), eager(x[0], x[8])),
            }
        case "mean":
            found = {
                "fused": lambda r, f: fgan_ops.conjugate_loss(r, f, name),
                "eager": eager,
                "builtin": builtin and torch_critic(),
            }
        case "sum":
            found = {
                "fused": critic(reduction="sum"),
                "eager": lambda r, f: eager.combine(real(r).sum(), fake(f).sum()),
            }
        case "none":
            found = {
                "fused": critic(reduction="none"),
                "eager": lambda r, f: (-real(r) if sign < 0 else real(r), fake(f)),
            }
        case "weighted":
            weight = torch.rand(16, 1, device=like.device)
            found = {
                "fused": critic(real_weight=weight, fake_weight=weight),
                "eager": lambda r, f: eager.combine(
                    (real(r) * weight).mean(), (fake(f) * weight).mean()
                ),
                "builtin": torch_critic(weight=weight) if name == "gan" else None,
            }
        case "masked":
            mask = torch.rand_like(ones) < 0.7
            found = {
                "fused": critic(real_weight=mask, fake_weight=mask),
                "eager": lambda r, f: eager.combine(
                    real(r).where(mask, 0).mean(), fake(f).where(mask, 0).mean()
                ),
            }
        case "labelled":
            found = {
                "fused": critic(real_label=0.9),
                "eager": lambda r, f: (
                    sign * 0.9 * real(r).mean() + 0.1 * fake(r).mean() + fake(f).mean()
                ),
                "builtin": torch_critic(0.9 * ones) if name == "gan" else None,
            }
        case "generator":
            found = {
                "fused": lambda f: fgan_ops.generator_loss(f, name, mode="minimax"),
                "eager": lambda f: -fake(f).mean(),
            }
        case "other_critic":
            found = {
                "fused": lambda f: fgan_ops.generator_loss(f, "hellinger", critic_divergence=name),
                "eager": lambda f: -torch.expm1(widened(f) / 2).mean(),
            }
        case "module":
            module = fgan_ops.GANLoss(name)
            found = {
                "fused": lambda f: module(f, False),
                "function": lambda f: fgan_ops.conjugate_loss(None, f, name),
                "eager": lambda f: fake(f).mean(),
            }
        case "activation":
            found = {
                "fused": lambda v: (fgan_ops.activation(v, name),),
                "eager": lambda v: (-real(v),),
            }
        case "conjugate":
            found = {
                "fused": lambda v: (fgan_ops.conjugate(v, name),),
                "eager": lambda v: (fake(v),),
            }
        case "log_ratio":  # of alpha:0.5
            found = {
                "fused": lambda v: (fgan_ops.log_ratio(v, name),),
                "eager": lambda v: (-2 * torch.log(torch.nn.functional.softplus(-v) / 2),),
            }
        case "stats":
            found = {
                "fused": lambda r, f: fgan_ops.critic_stats(r, f, name),
                "eager": lambda r, f: (
                    -eager(r, f),
                    (r > 0).float().mean(),
                    (f <= 0).float().mean(),
                    r.mean(),
                    f.mean(),
                ),
            }
    return {key: route for key, route in found.items() if route}


def draw_leaves(cell: Cell, device: str) -> list[Tensor]:
    if cell.layout == "list":
        sizes = [round(cell.size * share / sum(LIST_SHARES)) for share in LIST_SHARES] * 2
    else:
        two_sided = cell.call in ("mean", "sum", "none", "weighted", "masked", "labelled", "stats")
        sizes = [cell.size] * (1 + two_sided)
    return [
        draw_logits(cell, size, device).detach().requires_grad_(cell.call != "stats")
        for size in sizes
    ]


def forward(route: Route, leaves: list[Tensor]) -> Callable[[], object]:
    return lambda: route(*leaves)


def forward_and_backward(cell: Cell, route: Route, leaves: list[Tensor]) -> Step:
    if cell.call == "stats":
        return lambda: list(route(*leaves))
    if cell.is_reduced_loss:
        return with_backward(lambda: route(*leaves), leaves)
    upstream = [torch.ones_like(widened(leaf)) for leaf in leaves]

    def step() -> list[Tensor]:
        for leaf in leaves:
            leaf.grad = None
        outputs = route(*leaves)
        torch.autograd.backward(outputs, upstream)
        return list(outputs)

    return step


def floor(cell: Cell, leaves: list[Tensor]) -> Callable[[], object]:
    """One autograd node that computes nothing, and the least that moves the same bytes.

    A reduced loss reads its logits twice and writes once: a sum, and a mul into a new tensor. An
    unreduced one is two muls, the second of two tensors.
    """
    scalars = [leaf.new_zeros(()).requires_grad_() for leaf in leaves[:2]]
    nothing = with_backward(
        lambda: scalars[0] + scalars[1] if scalars[1:] else -scalars[0], scalars
    )
    data = [leaf.detach() for leaf in leaves]
    if cell.call == "stats":
        return lambda: [x.sum() for x in data]
    two, others = torch.tensor(2.0), [x.clone() for x in data]
    if cell.is_reduced_loss:
        return lambda: (nothing(), [x.sum() for x in data], [x * two for x in data])
    return lambda: (nothing(), [x * two for x in data], list(map(torch.mul, data, others)))
