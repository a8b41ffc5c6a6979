"""Figures that need matplotlib, from the `train` extra."""

import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.distributions import Normal

from .._common.files import atomic_write
from ..experiments.mixture import Fit, mixture_log_density

CURVE_PANELS = (
    ("divergence", "objective", "loss", "reconstruction"),
    ("real_accuracy", "fake_accuracy"),
    ("penalty", "kl", "extra_loss"),
)


def plot_curves(rows: list[dict[str, str]], path: Path) -> None:
    panels = [names for group in CURVE_PANELS if (names := [n for n in group if n in rows[0]])]
    steps = [float(row["step"]) for row in rows]
    figure = Figure(figsize=(4 * len(panels), 3), layout="constrained")
    for axes, names in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name in names:
            axes.plot(steps, [_number(row[name]) for row in rows], label=name)
        axes.set_xlabel("step")
        axes.legend()
    _save(figure, path)


def plot_mixture(learned: dict[str, Fit], exact: dict[str, Fit], path: Path) -> None:
    x = torch.linspace(-4, 7, 600)
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(x, mixture_log_density(x).exp(), color="0.85", label="mixture")
    for name, fit in learned.items():
        axes.plot(x, Normal(fit.mu, fit.sigma).log_prob(x).exp(), label=name)
    for index, fit in enumerate(exact.values()):
        density = Normal(fit.mu, fit.sigma).log_prob(x).exp()
        axes.plot(x, density, "k:", linewidth=1, label=None if index else "exact fits")
    axes.set(xlabel="x", ylabel="density")
    axes.legend()
    _save(figure, path)


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan  # A gap in the curve.


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=90)
