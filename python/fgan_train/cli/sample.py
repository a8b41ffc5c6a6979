"""`fgan sample`."""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from .. import pictures
from .._common.devices import require_memory
from .._common.files import atomic_write
from .options import Device, RunFolder, Seed
from .saved_run import load_run

LARGEST_GRID = 10_000


def sample(
    run: RunFolder,
    out: Annotated[Path, Option(help="A .png grid or a .npy array.")],
    count: Annotated[int, Option(min=1)] = 100,
    label: Annotated[str | None, Option(help="One class of a conditional run.")] = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Draw samples from a run's averaged generator."""
    suffix = out.suffix.lower()
    if suffix not in (".png", ".npy"):
        raise ValueError(f"--out must end in .png or .npy, and {out} does not")
    if suffix == ".png" and count > LARGEST_GRID:
        raise ValueError(f"a picture holds at most {LARGEST_GRID} samples; write a .npy file")
    saved, trainer = load_run(run, device)
    # As drawn, joined, decoded in float64 and written.
    require_memory(f"--count {count}", 24 * count * math.prod(saved.encoding.shape))
    samples = saved.draw(trainer, count, seed, label)
    if suffix == ".png":
        pictures.save_png(saved.picture(samples), out)
    else:
        with atomic_write(out) as file:
            np.save(file, (saved.encoding.decode(samples) if saved.from_array else samples).numpy())
    print(f"Wrote {count} samples to {out}")
