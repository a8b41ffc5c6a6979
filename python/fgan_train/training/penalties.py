"""Gradient penalties on a critic. A sample with several logits counts by their mean."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fgan_ops

from .processes import Ranks

Score = Callable[[Tensor], Tensor]
PENALTIES = ("r1", "r2", "r1+r2", "roth", "wgan_gp")
# A penalty's weight in squared gaps: wide while a generator finds the modes, and then fine.
FIRST_BLUR, LAST_BLUR, BLUR_HALF_LIFE = 8.0, 0.25, 400
PROBES = 64
MOST_COLUMNS = 4096


def default_penalty(divergence: str) -> str:
    return "wgan_gp" if divergence == "wasserstein" else "r1"


def fades_by_default(divergence: fgan_ops.Divergence, penalty: str | None) -> bool:
    """WGAN-GP defines its distance, and a loss with no log ratio has none to be sharp about."""
    return divergence.has_log_ratio and penalty not in (None, "wgan_gp")


def largest_harmless_weight(real: Tensor, fake: Tensor, steps: Tensor, ranks: Ranks) -> Tensor:
    """The largest weight of a penalty that blurs little more than the gaps between samples.

    A weight w acts like noise of variance 2w on both laws (Roth et al., 2017). The gap from a
    fake to its nearest real sample is wide while the two are apart, and always in many
    dimensions; it closes where the samples fill their space. The lower quartile of the gaps
    ignores the fakes that a covering generator must put between modes.
    """
    stride = -(-real[0].numel() // MOST_COLUMNS)
    real, fake = (ranks.join(x.reshape(len(x), -1)[:, ::stride].float()) for x in (real, fake))
    probes = fake[:: -(-len(fake) // PROBES)]
    # In float32 the matrix product would cancel at the small gaps that matter.
    gaps = torch.cdist(probes.double(), real.double()).float().nan_to_num(torch.inf).amin(1)
    blur = (FIRST_BLUR * torch.exp2(-steps / BLUR_HALF_LIFE)).clamp_min(LAST_BLUR)
    return gaps.sort().values[len(gaps) // 4].square() * stride * blur


@contextmanager
def twice_differentiable(critic: nn.Module) -> Iterator[None]:
    """Fused attention and cuDNN's recurrent layers have no second derivative."""
    cudnn = torch.backends.cudnn
    enabled = cudnn.enabled
    cudnn.enabled = enabled and not any(isinstance(x, nn.RNNBase) for x in critic.modules())
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    except RuntimeError as error:
        if not re.search("derivative for .* not implemented", str(error)):
            raise
        raise ValueError(
            f"a penalty needs the critic's second derivative, but the {error}; "
            "change that layer, or pass penalty=None"
        ) from error
    finally:
        cudnn.enabled = enabled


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
