"""Gradient penalties on a critic. A sample with several logits counts by their mean."""

from collections.abc import Callable

import torch
from torch import Tensor

import fgan_ops

Score = Callable[[Tensor], Tensor]
PENALTIES = ("r1", "r2", "r1+r2", "roth", "wgan_gp")


def default_penalty(divergence: str) -> str:
    return "wgan_gp" if divergence == "wasserstein" else "r1"


def gradient_penalty(
    name: str, score: Score, real: Tensor, fake: Tensor, divergence: str | fgan_ops.Divergence
) -> Tensor:
    """The penalty at weight 1. `score` gives one logit a sample, trained under `divergence`."""
    if name == "wgan_gp":
        mix = real.new_empty(len(real), *[1] * (real.dim() - 1)).uniform_()
        _, slope = _logits_and_slope(score, real.lerp(fake, mix))
        return (torch.linalg.vector_norm(slope, dim=1) - 1).square().mean()
    if name == "roth":
        logits, slope = _logits_and_slope(score, fake)
        return (_roth_weight(logits, divergence) * slope.square().sum(1)).mean() / 2
    sides = {"r1": [real], "r2": [fake], "r1+r2": [real, fake]}[name]
    slopes = torch.cat([_logits_and_slope(score, side)[1] for side in sides])
    return slopes.square().sum() / (2 * len(real))


def _logits_and_slope(score: Score, samples: Tensor) -> tuple[Tensor, Tensor]:
    samples = samples.detach().requires_grad_()
    logits = score(samples)
    return logits, _derivative(logits, samples).reshape(len(samples), -1)


def _roth_weight(logits: Tensor, divergence: str | fgan_ops.Divergence) -> Tensor:
    """h(u) d'(v)^2, as b'' - b' a'' / a': that stays finite where the ratio u is zero."""
    a1 = _derivative(fgan_ops.activation(logits, divergence), logits)
    b1 = _derivative(fgan_ops.conjugate(logits, divergence), logits)
    return _derivative(b1, logits) - b1 * _derivative(a1, logits) / a1


def _derivative(values: Tensor, inputs: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(inputs)
    return torch.autograd.grad(values.sum(), inputs, create_graph=True, materialize_grads=True)[0]
