"""Estimates of f-divergences: the variational bound of a fitted critic, on held-out samples."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import fgan_ops

from .._common.checks import Samples
from .._common.precision import plain_modes
from .density_ratio import FittedRatio, fit_ratio

# Conventions differ for these. Any other divergence is described by its spelling.
SCALES = {
    "kl": "KL(P || Q) in nats",
    "reverse_kl": "KL(Q || P) in nats",
    "js": "twice the usual Jensen-Shannon divergence, in nats, at most log 4",
    "jeffrey": "KL(P || Q) + KL(Q || P) in nats",
    "hellinger": "the integral of (sqrt p - sqrt q)^2, at most 2",
    "pearson": "the integral of (p - q)^2 / q",
    "neyman": "the integral of (p - q)^2 / p",
    "total_variation": "half the integral of |p - q|, at most 1",
    "weighted_js": "w KL(P || M) + (1 - w) KL(Q || M) in nats, with M = w P + (1 - w) Q",
    "alpha": "(the integral of p^k q^(1 - k), less 1) / (k (k - 1))",
}
LITTLE_OVERLAP = 0.1
CLIPS = (2.0, 4.0, 6.0, 9.0, 14.0, 60.0)

# A bound is a function of the means of some terms over P, and of others over Q.
Bound = tuple[list[Tensor], list[Tensor], Callable[[Tensor, Tensor], Tensor]]


@dataclass(frozen=True)
class Estimate:
    """A lower bound on a divergence. `stderr` covers sampling, not the gap to the true value."""

    value: float
    stderr: float
    divergence: str
    scale: str
    barely_overlap: bool
    is_lower_bound: bool = True

    def __str__(self) -> str:
        if self.barely_overlap:
            return (
                f"{self.divergence} is at least about {self.value:.2g} ({self.scale}). The samples "
                "barely overlap, so the true value may be far above this lower bound"
            )
        return (
            f"{self.divergence} >= {self.value:.4f} +- {self.stderr:.4f} "
            f"(a lower bound on {self.scale})"
        )

    def warn_if_vague(self) -> "Estimate":
        if self.barely_overlap:
            warnings.warn(str(self), RuntimeWarning, stacklevel=3)
        return self


def is_f_divergence(divergence: fgan_ops.Divergence) -> bool:
    """Total variation's critic encodes only the sign of the log ratio."""
    return divergence.has_log_ratio or divergence.name == "total_variation"


def is_measurable(divergence: fgan_ops.Divergence) -> bool:
    """`gan` is `js` less a constant, and so is not zero between equal laws."""
    return is_f_divergence(divergence) and divergence.name != "gan"


def measurable(divergence: str | fgan_ops.Divergence) -> fgan_ops.Divergence:
    chosen = fgan_ops.get_divergence(divergence)
    if not is_measurable(chosen):
        raise ValueError(
            f"{chosen} is a training loss, with no divergence to estimate on its scale; use "
            "'js' (which is gan + log 4), 'total_variation', or energy_distance or mmd"
        )
    return chosen


def estimate_divergence(
    p: Samples,
    q: Samples,
    divergence: str | fgan_ops.Divergence = "kl",
    *,
    critic: nn.Module | None = None,
    seed: int = 0,
) -> Estimate:
    """A lower bound on D_f(P || Q) from samples of each: rows, data frames or images.

    `critic` replaces the default network. It gets samples in their own shape and units, and
    gives one logit each. Copies of it are trained; it is left as it was.
    """
    chosen = measurable(divergence)
    return estimate_from_ratio(fit_ratio(p, q, critic, seed), chosen).warn_if_vague()


@plain_modes()
def estimate_from_ratio(fit: FittedRatio, divergence: fgan_ops.Divergence) -> Estimate:
    _, on_p, on_q = fit
    if not (on_p.isfinite().all() and on_q.isfinite().all()):
        raise FloatingPointError("the critic's logits are not finite; scale its inputs")
    reach = math.log(min(len(on_p), len(on_q)))
    barely_overlap = _barely_overlap(on_p, on_q, reach, divergence)
    # Any critic gives a bound, a clipped one too, and clipping tames a stray huge ratio.
    # Without overlap, nothing in n samples vouches for a ratio beyond n.
    clips = (reach,) if barely_overlap else CLIPS
    candidates = [
        _evaluate(_bound(divergence, on_p.clamp(-clip, clip), on_q.clamp(-clip, clip)))
        for clip in clips
    ]
    value, stderr = max(candidates, key=lambda candidate: candidate[0] - 2 * candidate[1])
    # Near equal laws the first-order error vanishes, and this second-order one remains.
    second_order = 2 * (1 / len(on_p) + 1 / len(on_q))
    stderr = math.hypot(stderr, second_order)
    scale = SCALES.get(divergence.name, f"the integral of q f(p / q), for {divergence}")
    return Estimate(max(value, 0.0), stderr, str(divergence), scale, barely_overlap)


def _barely_overlap(
    d_p: Tensor, d_q: Tensor, reach: float, divergence: fgan_ops.Divergence
) -> bool:
    """Little mass is shared, or much lies where the other law has no samples and f no limit."""

    def share(rows: Tensor) -> float:
        return float(rows.double().mean())

    grows_on_p, grows_on_q = _has_no_limit(divergence)
    return (
        share(d_p <= 0) + share(d_q > 0) < LITTLE_OVERLAP
        or (grows_on_p and share(d_p > reach) > LITTLE_OVERLAP)
        or (grows_on_q and share(d_q < -reach) > LITTLE_OVERLAP)
    )


def _has_no_limit(divergence: fgan_ops.Divergence) -> tuple[bool, bool]:
    """Whether the bound's terms still grow far out: where only P has mass, and where only Q has."""
    if not divergence.has_log_ratio:
        return False, False
    far = torch.tensor([40.0, 80.0], dtype=torch.float64)
    on_p, on_q = activation_at(far, divergence).diff(), -conjugate_at(-far, divergence).diff()
    return not on_p < 1, not on_q < 1  # An overflow gives NaN.


def _bound(divergence: fgan_ops.Divergence, d_p: Tensor, d_q: Tensor) -> Bound:
    """F at log ratios d, at its best shift (for `pearson`, and scale) where that is known."""
    match divergence.name:
        case "kl":
            return [d_p], [d_q.exp()], lambda p, q: p - q.log()
        case "reverse_kl":
            return [(-d_p).exp()], [d_q], lambda p, q: -q - p.log()
        case "hellinger":
            return [(-d_p / 2).exp()], [(d_q / 2).exp()], lambda p, q: 2 - 2 * (p * q).sqrt()
        case "neyman":
            return [(-2 * d_p).exp()], [(-d_q).exp()], lambda p, q: q.square() / p - 1
        case "pearson":
            v_p, v_q = d_p.expm1(), d_q.expm1()
            return [v_p], [v_q, v_q.square()], lambda p, q: (p - q[0]) ** 2 / (q[1] - q[0] ** 2)
        case "total_variation":
            return [d_p.sign() / 2], [d_q.sign() / 2], torch.sub
    return [activation_at(d_p, divergence)], [conjugate_at(d_q, divergence)], torch.sub


def activation_at(log_ratio: Tensor, divergence: str | fgan_ops.Divergence) -> Tensor:
    """a of the optimal critic, from the log ratio."""
    return fgan_ops.activation(log_ratio, divergence, critic_divergence="gan")


def conjugate_at(log_ratio: Tensor, divergence: str | fgan_ops.Divergence) -> Tensor:
    """b of the optimal critic, from the log ratio."""
    return fgan_ops.conjugate(log_ratio, divergence, critic_divergence="gan")


@torch.enable_grad()
def _evaluate(bound: Bound) -> tuple[float, float]:
    """The value, and its standard error by the delta method."""
    sides = [torch.stack(terms, dim=1) for terms in bound[:2]]
    means = [side.mean(0).requires_grad_() for side in sides]
    value = bound[2](*means).sum()
    slopes = torch.autograd.grad(value, means)
    variance = sum(
        float((s @ slope).var()) / len(s) for s, slope in zip(sides, slopes, strict=True)
    )
    if not math.isfinite(value.item() + variance):
        return 0.0, 0.0  # That of a constant critic.
    return value.item(), math.sqrt(variance)
