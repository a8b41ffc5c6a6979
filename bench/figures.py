"""Draw the manual's pictures of the losses into docs/images."""

from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import fgan_ops
from fgan_ops import reference

IMAGES = Path(__file__).parent.parent / "docs" / "images"
# f*(g_f(v)) in two steps, as the paper's table prints it.
NAIVE: dict[str, Callable[[Tensor], Tensor]] = {
    "gan": lambda v: -torch.log(1 - torch.exp(-torch.log(1 + torch.exp(-v)))),
    "js": lambda v: -torch.log(2 - torch.exp(torch.log(2 / (1 + torch.exp(-v))))),
    "hellinger": lambda v: (1 - torch.exp(-v)) / (1 - (1 - torch.exp(-v))),
}


def draw_stability() -> None:
    v = torch.linspace(-30, 30, 1200)
    figure, panels = plt.subplots(1, 3, figsize=(9, 2.6), sharey=True, layout="constrained")
    for panel, (name, naive) in zip(panels, NAIVE.items(), strict=True):
        exact = reference.formulas(name).b(v.double())
        routes = [
            ("naive f*(g(v))", naive(v), "C3"),
            ("fgan_ops", fgan_ops.conjugate(v, name), "C0"),
        ]
        for label, found, colour in routes:
            error = (found / exact - 1).abs().nan_to_num(1, 1).clamp(1e-9, 1)
            panel.semilogy(v, error, ".", markersize=2, color=colour, label=label)
        panel.set(title=name, xlabel="logit v")
    panels[0].set_ylabel("relative error in float32")
    panels[0].set_yticks([1e-9, 1e-6, 1e-3, 1], ["≤1e-9", "1e-6", "1e-3", "≥1 or inf"])
    panels[2].legend(loc="upper left", markerscale=5, frameon=False)
    figure.savefig(IMAGES / "stability.png", dpi=100)


def draw_divergences() -> None:
    v = torch.linspace(-4, 4, 401)
    names = [*fgan_ops.DIVERGENCES, "weighted_js:0.3", "alpha:0.5", "alpha:3"]
    figure, panels = plt.subplots(
        3, 5, figsize=(10, 5.6), sharex=True, sharey=True, layout="constrained"
    )
    for panel, name in zip(panels.flat, names, strict=True):
        panel.plot(v, fgan_ops.activation(v, name), label="a(v), on real")
        panel.plot(v, -fgan_ops.conjugate(v, name), label="-b(v), on fake")
        panel.set(title=name, ylim=(-5, 4))
        panel.grid(alpha=0.3)
    figure.supxlabel("logit v")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(IMAGES / "divergences.png", dpi=90)


if __name__ == "__main__":
    draw_stability()
    draw_divergences()
