"""Checks of arguments and samples, with errors that name the cause."""

import math
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Samples = Tensor | ArrayLike


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_positive(**values: float | None) -> None:
    """None stands for a default, and passes."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")


def as_rows(name: str, samples: Samples, *, at_least: int) -> Tensor:
    """`samples` as a floating-point matrix with one flattened sample a row."""
    if not isinstance(samples, Tensor):
        array = np.asarray(samples)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
        single = array.dtype.itemsize < 4 or (array.dtype.kind, array.dtype.itemsize) == ("f", 4)
        samples = torch.from_numpy(np.require(array, "f4" if single else "f8", ["C", "W", "E"]))
    if samples.is_complex():
        raise TypeError(f"{name} must hold real numbers, not {samples.dtype}")
    count = len(samples) if samples.dim() else 0
    if count < at_least:
        raise ValueError(f"{name} has too few samples: {count}, and at least {at_least} are needed")
    if math.prod(samples.shape[1:]) == 0:
        raise ValueError(f"{name} has no columns")
    wide = samples.dtype in (torch.float64, torch.int64, torch.int32)
    rows = samples.reshape(count, -1).to(torch.float64 if wide else torch.float32)
    if not (good := rows.detach().isfinite().all(1)).all():
        bad = (~good).nonzero().flatten()
        raise ValueError(
            f"{name} has NaN or infinite values in {len(bad)} of {count} rows, "
            f"first in row {int(bad[0])}, column {int(rows[bad[0]].isfinite().byte().argmin())}; "
            "only a data frame may have missing values"
        )
    return rows


def require_one_layout(**shapes: tuple[int, ...]) -> None:
    """Channels first and channels last are equally wide, but their columns do not match."""
    first, second = (tuple(side for side in shape if side > 1) for shape in shapes.values())
    if first != second and min(len(first), len(second)) > 1:
        raise ValueError(f"{' and '.join(shapes)} differ in layout: {first} and {second} a sample")


def as_two_sets(*, at_least: int, **sets: Samples) -> tuple[Tensor, Tensor]:
    """Two named sets of samples as matrices of one width, dtype and device."""
    first, second = (as_rows(name, samples, at_least=at_least) for name, samples in sets.items())
    if first.shape[1] != second.shape[1]:
        raise ValueError(
            f"{' and '.join(sets)} differ in width: {first.shape[1]} and {second.shape[1]} columns"
        )
    require_one_layout(**{name: np.shape(samples)[1:] for name, samples in sets.items()})
    dtype = torch.promote_types(first.dtype, second.dtype)
    device = second.device if first.is_cpu else first.device
    return first.to(device, dtype), second.to(device, dtype)
