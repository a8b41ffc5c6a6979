"""Weights move by about the learning rate a step, so a generator cannot change its units."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

REACH = 100


def too_large(real: Tensor, generate: Callable[[], Tensor]) -> str | None:
    size, _ = _size_and_spread(real)
    if REACH < size < math.inf and REACH * (made := _size_and_spread(generate())[0]) < size:
        return (
            f"the data has values near {size:.4g}, and the generator's are near {made:.2g}; "
            "scale the data to about mean 0 and deviation 1, or scale the generator's output"
        )
    return None


def too_narrow(real: Tensor, generate: Callable[[], Tensor]) -> str | None:
    _, spread = _size_and_spread(real)
    if 0 < REACH * spread < 1 and REACH * spread < _size_and_spread(generate())[1]:
        return f"the data's deviation is only {spread:.2g}; scale it to about 1"
    return None


def _size_and_spread(samples: Tensor) -> list[float]:
    """The largest that any column has."""
    rows = samples.detach().double().reshape(len(samples), -1)
    return torch.stack([rows.abs().median(0).values, rows.std(0, correction=0)]).amax(1).tolist()
