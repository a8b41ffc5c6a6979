"""Between samples as they are stored and as the networks see them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._common.columns import MOST_COLUMNS
from .._common.image_layout import has_channels_last, image_shape

CHUNK_VALUES = 2**22
BYTE_RANGE = (0, 255)
UNIT_RANGES = [(0, 1), (-1, 1)]


@dataclass
class Encoding:
    """How stored samples map to the networks': images to (channels, height, width) in [0, 1],
    anything else to standardised columns. A stored value is `offset + scale * encoded`."""

    stored_shape: list[int]
    is_image: bool
    channels_last: bool
    offset: list[float]
    scale: list[float]

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.stored_shape
        if not self.is_image:
            return (math.prod(stored),)
        if len(stored) == 2:
            return (1, *stored)
        return (stored[2], *stored[:2]) if self.channels_last else tuple(stored)

    @property
    def is_table(self) -> bool:
        """Few enough columns to treat each by itself."""
        return len(self.stored_shape) <= 1 and self.shape[0] <= MOST_COLUMNS

    def encode(self, stored: Tensor) -> Tensor:
        rows = self._rows(stored)
        offset, scale = rows.new_tensor(self.offset), rows.new_tensor(self.scale)
        return self.arrange(((rows - offset) / scale.where(scale > 0, 1)).float())

    def arrange(self, stored: Tensor) -> Tensor:
        """In the networks' shape, with the values left as they are."""
        if self.channels_last:
            return stored.reshape(-1, *self.stored_shape).permute(0, 3, 1, 2)
        return stored.reshape(-1, *self.shape)

    def decode(self, encoded: Tensor) -> Tensor:
        rows = self._rows(encoded.permute(0, 2, 3, 1) if self.channels_last else encoded)
        rows = rows.new_tensor(self.offset) + rows.new_tensor(self.scale) * rows
        return rows.reshape(-1, *self.stored_shape)

    def _rows(self, samples: Tensor) -> Tensor:
        # Columns far from zero need float64 until they are centred.
        dtype = torch.float32 if self.is_image else torch.float64
        return samples.reshape(len(samples), -1).to(dtype)


def choose_encoding(path: Path, array: np.ndarray) -> Encoding:
    """In one pass over the array, in chunks, as it may be larger than memory."""
    shape, width = list(array.shape[1:]), math.prod(array.shape[1:])
    first = array[:1].reshape(width).astype(np.float64)
    total, squares, low, high = np.zeros(width), np.zeros(width), math.inf, -math.inf
    chunk = max(1, CHUNK_VALUES // width)
    for start in range(0, len(array), chunk):
        rows = array[start : start + chunk].reshape(-1, width).astype(np.float64)
        if not (finite := np.isfinite(rows).all(1)).all():
            raise ValueError(f"{path} has NaN or infinite values in row {start + finite.argmin()}")
        low, high = min(low, rows.min()), max(high, rows.max())
        rows -= first
        total += rows.sum(0)
        squares += np.square(rows).sum(0)

    if image_shape(shape):
        usual = [BYTE_RANGE] if array.dtype == np.uint8 and high > 1 else UNIT_RANGES
        low, high = next(((a, b) for a, b in usual if a <= low and high <= b), (low, high))
        return Encoding(shape, True, has_channels_last(shape), [float(low)], [float(high - low)])
    mean = total / len(array)
    deviation = np.sqrt(np.maximum(squares / len(array) - mean**2, 0))
    return Encoding(shape, False, False, (first + mean).tolist(), deviation.tolist())
