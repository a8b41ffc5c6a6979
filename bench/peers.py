"""The ways to compute each cell: the fused call, and what a careful user would write instead."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss, softplus

import fgan_ops
from cases import LOSSES, Cell, Route
from fgan_train.experiments.benchmark import EAGER_LOSSES, jeffrey_root, widened

Function = Callable[[Tensor], Tensor]
BUILTIN: dict[str, Any] = {"gan": binary_cross_entropy_with_logits, "least_squares": mse_loss}


def _jeffrey_log_ratio(v: Tensor) -> Tensor:
    d = jeffrey_root(v)
    return d + torch.sigmoid(d) * (v - v.detach())


LOG_RATIO: dict[str, Function] = {
    "gan": lambda v: v,
    "kl": lambda v: v - 1,
    "reverse_kl": lambda v: v,
    "pearson": lambda v: torch.log1p(v / 2),
    "neyman": lambda v: v / 2,
    "hellinger": lambda v: 2 * v,
    "jeffrey": _jeffrey_log_ratio,
    "js": lambda v: v,
    "weighted_js:0.3": lambda v: math.log(0.7 / 0.3) - torch.log(torch.expm1(softplus(-v) / 0.3)),
    "alpha:0.5": lambda v: v,
}
# b as a function of the log ratio, which is a `gan` critic's logit.
CONJUGATE_OF_RATIO: dict[str, Function] = {
    "gan": softplus,
    "kl": torch.exp,
    "reverse_kl": lambda d: d - 1,
    "pearson": lambda d: torch.expm1(2 * d),
    "neyman": lambda d: -2 * torch.expm1(-d),
    "hellinger": lambda d: torch.expm1(d / 2),
    "jeffrey": lambda d: torch.expm1(d) + d,
    "js": EAGER_LOSSES["js"].fake,
    "weighted_js:0.3": lambda d: 0.7 * (softplus(d + math.log(0.3 / 0.7)) + math.log(0.7)),
    "alpha:0.5": lambda d: 2 * torch.expm1(d / 2),
}
THRESHOLD = {
    "kl": 1,
    "least_squares": 0.5,
    "weighted_js:0.3": -math.log(0.3**-0.3 - 1),
}


def routes(cell: Cell, like: Tensor) -> dict[str, Route]:
    """Functions of the logits. `eager` is the one to compile."""
    name, eager, builtin = cell.loss, LOSSES[cell.loss], BUILTIN.get(cell.loss)
    ones, zeros = torch.ones_like(widened(like)), torch.zeros_like(widened(like))
    real, fake = eager.real, eager.fake

    def critic(**options: Any) -> Route:
        return lambda r, f: fgan_ops.conjugate_loss(r, f, name, **options)

    def torch_critic(target: Tensor = ones, **options: Any) -> Route | None:
        return builtin and (
            lambda r, f: (
                builtin(widened(r), target, **options) + builtin(widened(f), zeros, **options)
            )
        )

    found: dict[str, Route | None]
    match cell.call:
        case "mean" if cell.layout == "list":
            found = {
                "fused": lambda *x: fgan_ops.conjugate_loss(x[:8], x[8:], name),
                "eager": lambda *x: sum(map(eager, x[1:8], x[9:]), eager(x[0], x[8])),
            }
        case "mean" | "scaled":
            found = {
                "fused": lambda r, f: fgan_ops.conjugate_loss(r, f, name),
                "eager": eager,
                "builtin": torch_critic(),
            }
        case "sum":
            found = {
                "fused": critic(reduction="sum"),
                "eager": lambda r, f: eager.combine(real(r).sum(), fake(f).sum()),
                "builtin": torch_critic(reduction="sum"),
            }
        case "none":
            found = {
                "fused": critic(reduction="none"),
                "eager": lambda r, f: (-real(r) if eager.subtract else real(r), fake(f)),
                "builtin": builtin
                and (
                    lambda r, f: (
                        builtin(r, ones, reduction="none"),
                        builtin(f, zeros, reduction="none"),
                    )
                ),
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
            share = -0.9 if eager.subtract else 0.9
            shortest: dict[str, Route] = {
                "least_squares": lambda r, f: (r - 0.9).square().mean() + f.square().mean(),
                "wasserstein": lambda r, f: f.mean() - 0.8 * r.mean(),
            }
            found = {
                "fused": critic(real_label=0.9),
                "eager": shortest.get(
                    name,
                    lambda r, f: share * real(r).mean() + 0.1 * fake(r).mean() + fake(f).mean(),
                ),
                "builtin": torch_critic(0.9 * ones),
            }
        case "targets" if builtin:
            target = torch.rand_like(ones)
            found = {
                "fused": lambda v: fgan_ops.conjugate_loss(v, None, name, real_label=target),
                "eager": lambda v: builtin(v, target),
            }
        case "generator":
            found = {
                "fused": lambda f: fgan_ops.generator_loss(f, name, mode="minimax"),
                "eager": lambda f: -fake(f).mean(),
            }
        case "other_critic":
            conjugate = CONJUGATE_OF_RATIO[name]
            found = {
                "fused": lambda f: fgan_ops.generator_loss(
                    f, name, mode="minimax", critic_divergence="gan"
                ),
                "eager": lambda f: -conjugate(f).mean(),
            }
        case "module":
            module = fgan_ops.GANLoss(name)
            found = {
                "fused": lambda f: module(f, False),
                "function": lambda f: fgan_ops.conjugate_loss(None, f, name),
                "eager": lambda f: fake(f).mean(),
                "builtin": builtin and (lambda f: builtin(f, zeros)),
            }
        case "activation":
            found = {
                "fused": lambda v: (fgan_ops.activation(v, name),),
                "eager": lambda v: (real(v) if eager.subtract else -real(v),),
            }
        case "conjugate":
            found = {
                "fused": lambda v: (fgan_ops.conjugate(v, name),),
                "eager": lambda v: (fake(v),),
            }
        case "log_ratio":
            log_ratio = LOG_RATIO[name]
            found = {
                "fused": lambda v: (fgan_ops.log_ratio(v, name),),
                "eager": lambda v: (log_ratio(v),),
            }
        case "stats":
            threshold = THRESHOLD.get(name, 0)
            found = {
                "fused": lambda r, f: fgan_ops.critic_stats(r, f, name),
                "eager": lambda r, f: (
                    -eager(r, f),
                    (r > threshold).float().mean(),
                    (f <= threshold).float().mean(),
                    r.mean(),
                    f.mean(),
                ),
            }
    return {key: route for key, route in found.items() if route}
