"""Telling images from other samples by their shape."""

from collections.abc import Sequence

SMALLEST_SIDE = 8
MOST_CHANNELS_LAST = 4


def has_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] not in (1, 3) and shape[2] <= MOST_CHANNELS_LAST


def image_shape(shape: Sequence[int]) -> tuple[int, ...] | None:
    """(channels, height, width) if one sample of `shape` is an image, in any usual layout."""
    if len(shape) not in (2, 3):
        return None
    *channels, height, width = (shape[2], *shape[:2]) if has_channels_last(shape) else shape
    return (*(channels or [1]), height, width) if min(height, width) >= SMALLEST_SIDE else None
