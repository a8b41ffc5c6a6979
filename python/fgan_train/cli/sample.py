"""`fgan sample`."""

import math
import os
from pathlib import Path
from typing import Annotated

import numpy as np
from torch import Tensor
from typer import Option

from .. import pictures
from .._common.devices import require_memory
from .._common.files import atomic_write, naming_failures
from .._common.progress import with_progress
from ..data.column_laws import TableEncoding
from ..data.table_files import is_table, require_libraries, write_table
from .options import Device, RunFolder, Seed
from .saved_run import Run, load_run

LARGEST_GRID = 10_000
# For each value: as drawn, joined, decoded in float64 and written.
BYTES = {"folder": 8, ".png": 24, ".npy": 24, "table": 100}


def sample(
    run: RunFolder,
    out: Annotated[
        str,
        Option(help="A .csv, .tsv, .parquet or .npy file, a .png grid, or a folder/ of images."),
    ],
    count: Annotated[int, Option(min=1)] = 100,
    label: Annotated[str | None, Option(help="One class of a conditional run.")] = None,
    overwrite: Annotated[bool, Option(help="Replace a table that exists.")] = False,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Draw samples from a run's averaged generator."""
    path, form = Path(out), _form(out)
    if form == ".png" and count > LARGEST_GRID:
        raise ValueError(f"a picture holds at most {LARGEST_GRID} samples; write a .npy file")
    if form == "table" and path.exists() and not overwrite:  # it may be the real one
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    saved, trainer = load_run(run, device)
    _require_fit(saved, form, path)
    require_memory(f"--count {count}", BYTES[form] * count * math.prod(saved.encoding.shape))
    samples = saved.draw(trainer, count, seed, label)
    if form == "folder":
        _write_images(samples, path)
    elif form == "table":
        write_table(saved.frame(samples), path)
    elif form == ".png":
        pictures.save_png(saved.picture(samples), path)
    else:
        as_stored = saved.from_array or not saved.encoding.is_image
        with atomic_write(path) as file:
            np.save(file, (saved.encoding.decode(samples) if as_stored else samples).numpy())
    print(f"Wrote {count} samples to {out}")


def _form(out: str) -> str:
    path = Path(out)
    if out.endswith(os.sep) or path.is_dir() or not path.suffix:
        return "folder"
    if is_table(path):
        return "table"
    if path.suffix.lower() not in BYTES:
        raise ValueError(f"--out must end in .csv, .tsv, .parquet, /, .png or .npy, not as {out}")
    return path.suffix.lower()


def _require_fit(run: Run, form: str, path: Path) -> None:
    encoding = run.encoding
    if form == "folder":
        if not encoding.is_image:
            raise ValueError("the run makes no images; let --out end in .csv, .parquet or .npy")
        # Images of two runs in one folder would be scored as one set.
        if path.is_file() or any(path.glob("[!.]*")):
            raise FileExistsError(f"{path} exists, and is not an empty folder")
    elif form == "table":
        if encoding.is_image:
            raise ValueError("the run makes images; let --out end in /, .png or .npy")
        require_libraries(path)
    elif form == ".npy" and isinstance(encoding, TableEncoding):
        for law in encoding.columns:
            if law.kind != "numbers":
                raise ValueError(f"column {law.name!r} holds {law.kind}; write .csv or .parquet")


def _write_images(images: Tensor, folder: Path) -> None:
    digits = max(5, len(str(len(images) - 1)))
    with naming_failures(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for index in with_progress(range(len(images)), "writing"):
            pictures.image_grid(images[index : index + 1]).save(folder / f"{index:0{digits}}.png")
