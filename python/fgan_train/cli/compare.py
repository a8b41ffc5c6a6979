"""`fgan compare`: every comparison of two files of samples at once."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor
from typer import Option

from .._common.devices import resolve_device
from ..data.encoding import BYTE_RANGE, UNIT_RANGES
from ..data.sources import Source, open_source
from ..data.table_files import is_table
from ..measures.comparison import compare_sets
from ..measures.divergence import measurable
from ..measures.frames import Matched
from ..measures.samples import TwoSets, matched_sets
from .options import Data, Device, Json, Seed
from .output import print_table, print_verdict
from .table_pairs import match_tables, most_rows, shuffled_table

IMAGE_SIZE = 32


def compare(
    a: Data,
    b: Data,
    divergence: Annotated[
        list[str] | None, Option(help="One more to estimate, such as 'f:(u-1)^2/(u+1)'.")
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Whether two sets of samples differ, in which columns, and by how much."""
    result = compare_files(a, b, divergence or (), seed=seed, device=device)
    if as_json:
        print(json.dumps(result))
        return
    print_verdict(result)
    estimates = result["divergences"]
    print()
    print_table(
        ["divergence", "lower bound", "standard error", "scale"],
        [[name, row["value"], row["stderr"], row["scale"]] for name, row in estimates.items()],
    )
    if vague := [name for name, row in estimates.items() if row["barely_overlap"]]:
        print(f"The samples barely overlap, so these may be far larger: {', '.join(vague)}.")
    print(f"\nsquared MMD      {result['mmd']:.4g}")
    print(f"energy distance  {result['energy_distance']:.4g}")
    print(f"P is {result['rows'][0]} samples of {a}, and Q {result['rows'][1]} of {b}.")
    if any(copies := result["copies"]):
        print(f"Of those, {copies[0]} and {copies[1]} are copies, and do not count.")


def compare_files(
    a: Path, b: Path, divergences: Sequence[str] = (), *, seed: int = 0, device: str | None = None
) -> dict[str, Any]:
    """Large sets are thinned at random; "rows" and "pairwise_rows" say how many were used."""
    further, place = list(map(measurable, divergences)), resolve_device(device)
    sources = [] if is_table(a) or is_table(b) else _open_alike(a, b)
    matched: Matched = []
    left_out: dict[str, str] = {}
    if all(source.encoding.is_table for source in sources):
        matched, left_out = match_tables(shuffled_table(a, seed), shuffled_table(b, seed))
        sets = matched_sets(matched)
    else:
        own_units = _share_units(*sources)
        p, q = (_rows(source, own_units, seed) for source in sources)
        dtype = torch.promote_types(p.dtype, q.dtype)
        sets = TwoSets(p.to(dtype), q.to(dtype), sources[0].encoding.shape)
    return {**compare_sets(sets.to(place), matched, further, seed), "left_out": left_out}


def _open_alike(a: Path, b: Path) -> list[Source]:
    """Image files are scaled to the other set's shape if that is fixed, else to a small one."""
    sources = [open_source(path) for path in (a, b)]
    shapes = [source.encoding.shape for source in sources]
    fixed = [s.encoding.shape for s in sources if not s.is_image_folder and s.encoding.is_image]
    side = min(IMAGE_SIZE, *(shape[-1] for shape in shapes))
    shape = fixed[0] if fixed else (max(shape[0] for shape in shapes), side, side)
    sources = [
        open_source(path, image_shape=shape) if source.is_image_folder else source
        for path, source in zip((a, b), sources, strict=True)
    ]
    first, second = (source.encoding.shape for source in sources)
    if first != second:
        raise ValueError(
            f"{a} and {b} differ in width: their samples have shapes {first} and {second}"
        )
    return sources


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
    rows = source.choose(most_rows(math.prod(source.encoding.shape)), seed)
    return (source.read_in_own_units(rows) if own_units else source.read(rows)).flatten(1)
