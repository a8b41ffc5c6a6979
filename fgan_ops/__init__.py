"""Fused, numerically stable f-GAN losses for PyTorch."""

from pkgutil import extend_path

# Started in a source checkout, Python finds this folder first; the built extension is then in
# the installed copy.
__path__ = extend_path(__path__, __name__)

from . import _batching, _exported, _plain  # noqa: F401  (they register kernels)
from ._extension import build_info
from .divergences import DIVERGENCES, Divergence, alpha, get_divergence, weighted_js
from .losses import (
    CriticStats,
    activation,
    conjugate,
    conjugate_loss,
    critic_stats,
    generator_loss,
    log_ratio,
)
from .module import GANLoss
from .pairwise import pairwise_loss

__all__ = [
    "DIVERGENCES",
    "CriticStats",
    "Divergence",
    "GANLoss",
    "activation",
    "alpha",
    "build_info",
    "conjugate",
    "conjugate_loss",
    "critic_stats",
    "generator_loss",
    "get_divergence",
    "log_ratio",
    "pairwise_loss",
    "weighted_js",
]
