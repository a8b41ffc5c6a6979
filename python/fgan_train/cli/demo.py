"""`fgan demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .. import pictures
from ..experiments.demo import MODES, STEPS, WEAK_STEPS, fit_one_gaussian, run_demo
from .options import DIVERGENCE_HELP, Device, Seed


def demo(
    divergence: Annotated[str, Option(help=DIVERGENCE_HELP)] = "gan",
    steps: Annotated[int, Option(min=1)] = STEPS,
    seed: Seed = 0,
    device: Device = None,
    out: Annotated[Path, Option(help="The picture.")] = Path("fgan-demo.png"),
) -> None:
    """Fit a small GAN to a ring of Gaussians, and show how kl and reverse_kl differ."""
    result = run_demo(divergence, steps, seed, device)
    panels: pictures.Panels = {"data": (result.data, None), "samples": (None, result.samples)}
    for name in ("kl", "reverse_kl"):
        fit = fit_one_gaussian(name, min(steps, WEAK_STEPS), seed, device)
        panels[f"one Gaussian under {name}"] = fit
    pictures.save_png(pictures.scatter(panels), out)
    print(
        f"Found {result.modes_found} of {MODES} modes; {result.share_on_a_mode:.0%} of the "
        f"samples are within 3 standard deviations of one. Wrote {out}"
    )
