"""`fgan demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .. import pictures
from ..experiments.demo import MODES, STEPS, run_demo
from .options import Device, Seed


def demo(
    divergence: Annotated[str, Option(help="Any loss of fgan_ops.")] = "gan",
    steps: Annotated[int, Option(min=1)] = STEPS,
    seed: Seed = 0,
    device: Device = None,
    out: Annotated[Path, Option(help="The picture.")] = Path("fgan-demo.png"),
) -> None:
    """Fit a small GAN to a ring of Gaussians, and draw the result."""
    result = run_demo(divergence, steps, seed, device)
    pictures.save_png(pictures.scatter({"data": result.data, "samples": result.samples}), out)
    print(
        f"Found {result.modes_found} of {MODES} modes; {result.share_on_a_mode:.0%} of the "
        f"samples are within 3 standard deviations of one. Wrote {out}"
    )
