"""`fgan compare`: every comparison of two files of samples at once."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

import fgan_ops

from .._common.devices import resolve_device
from ..data.encoding import BYTE_RANGE, UNIT_RANGES
from ..data.sources import Source, open_source
from ..measures.density_ratio import fit_ratio
from ..measures.distances import energy_distance, mmd
from ..measures.divergence import estimate_from_ratio
from ..measures.two_sample import two_sample_test
from .options import Data, Device, Json, Seed
from .output import print_table

DIVERGENCES = (
    "kl",
    "reverse_kl",
    "js",
    "jeffrey",
    "hellinger",
    "total_variation",
    "pearson",
    "neyman",
)
IMAGE_SIZE = 32
MOST_VALUES = 2**24
MOST_ROWS = 100_000
MOST_PAIRWISE_ROWS = 5000


def compare(a: Data, b: Data, seed: Seed = 0, device: Device = None, as_json: Json = False) -> None:
    """Divergences, distances and a p-value between two sets of samples."""
    result = compare_files(a, b, seed=seed, device=device)
    if as_json:
        print(json.dumps(result))
        return
    estimates = result["divergences"]
    print_table(
        ["divergence", "lower bound", "standard error", "scale"],
        [[name, row["value"], row["stderr"], row["scale"]] for name, row in estimates.items()],
    )
    if vague := [name for name, row in estimates.items() if row["barely_overlap"]]:
        print(f"The samples barely overlap, so these may be far larger: {', '.join(vague)}.")
    print(f"\nsquared MMD      {result['mmd']:.4g}")
    print(f"energy distance  {result['energy_distance']:.4g}")
    print(f"p-value          {result['p_value']:.3f} (MMD, by permutation)")
    print(f"P is {result['rows'][0]} samples of {a}, and Q {result['rows'][1]} of {b}.")


def compare_files(a: Path, b: Path, *, seed: int = 0, device: str | None = None) -> dict[str, Any]:
    """Large sets are thinned at random; "rows" and "pairwise_rows" say how many were used."""
    sources = _open_alike(a, b)
    if sources[0].encoding.shape != sources[1].encoding.shape:
        shapes = " and ".join(str(source.encoding.shape) for source in sources)
        raise ValueError(f"{a} and {b} differ in width: their samples have shapes {shapes}")
    own_units = _share_units(*sources)
    p, q = (_rows(source, own_units, seed).to(resolve_device(device)) for source in sources)
    fit = fit_ratio(p, q, None, seed)
    x, y = p[:MOST_PAIRWISE_ROWS], q[:MOST_PAIRWISE_ROWS]
    return {
        "divergences": {
            name: asdict(estimate_from_ratio(fit, fgan_ops.get_divergence(name)))
            for name in DIVERGENCES
        },
        "mmd": float(mmd(x, y)),
        "energy_distance": float(energy_distance(x, y)),
        "p_value": two_sample_test(x, y, seed=seed),
        "rows": [len(p), len(q)],
        "pairwise_rows": [len(x), len(y)],
    }


def _open_alike(*paths: Path) -> list[Source]:
    """Image files are scaled to the other set's shape if that is fixed, else to a small one."""
    sources = [open_source(path) for path in paths]
    shapes = [source.encoding.shape for source in sources]
    fixed = [s.encoding.shape for s in sources if not s.is_image_folder and s.encoding.is_image]
    side = min(IMAGE_SIZE, *(shape[-1] for shape in shapes))
    shape = fixed[0] if fixed else (max(shape[0] for shape in shapes), side, side)
    return [
        open_source(path, image_shape=shape) if source.is_image_folder else source
        for path, source in zip(paths, sources, strict=True)
    ]


def _share_units(a: Source, b: Source) -> bool:
    """Whether to compare the values as they are stored. If not, pixels are brought to [0, 1]."""
    if not (a.is_array and b.is_array):
        return False
    ranges = {(e.offset[0], e.offset[0] + e.scale[0]) for e in (a.encoding, b.encoding)}
    if not a.encoding.is_image or not ranges <= {BYTE_RANGE, *UNIT_RANGES}:
        return True  # Scaling each set by its own range would hide a difference between them.
    only_one_in_bytes = len(ranges) == 2 and BYTE_RANGE in ranges
    return a.encoding.stored_shape == b.encoding.stored_shape and not only_one_in_bytes


def _rows(source: Source, own_units: bool, seed: int) -> Tensor:
    width = math.prod(source.encoding.shape)
    rows = source.choose(min(MOST_ROWS, max(1000, MOST_VALUES // width)), seed)
    return (source.read_in_own_units(rows) if own_units else source.read(rows)).flatten(1)
