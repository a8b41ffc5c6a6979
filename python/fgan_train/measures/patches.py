"""The sliced Wasserstein distance between the patches of two sets of images, at each scale.

It is the score of Karras et al., "Progressive Growing of GANs" (2018), and needs no trained
network. Unlike theirs, both sets are put in the units of the real one, so lost contrast counts.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .._common.precision import plain_modes
from .._common.seeding import seeded

PATCH = 5
PATCHES = 2**15
DIRECTIONS = 48
SMALLEST_LEVEL = 8


@plain_modes()
def patch_distance(samples: Tensor, real: Tensor) -> float:
    """Between two sets of images, each (count, channels, height, width). 0 is alike."""
    distances = []
    with seeded("patches"):
        for levels in zip(
            _pyramid(samples.float()), _pyramid(real.to(samples).float()), strict=True
        ):
            theirs, ours = map(_patches, levels)
            directions = functional.normalize(torch.randn(DIRECTIONS, ours.shape[1]), dim=1)
            theirs, ours = ((directions.to(x) @ x.T).sort(1).values for x in (theirs, ours))
            distances.append((theirs - ours).abs().mean() / ours.std(1).mean().clamp_min(1e-3))
    return float(torch.stack(distances).mean())


def _pyramid(images: Tensor) -> Iterator[Tensor]:
    """The detail that each halving of the images removes, and then what is left."""
    while min(images.shape[2:]) >= 2 * SMALLEST_LEVEL:
        halved = functional.interpolate(images, scale_factor=0.5, mode="bilinear", antialias=True)
        yield images - functional.interpolate(halved, images.shape[2:], mode="bilinear")
        images = halved
    yield images


def _patches(images: Tensor) -> Tensor:
    side = min(PATCH, *images.shape[2:])
    windows = images.unfold(2, side, 1).unfold(3, side, 1).movedim(1, 3)
    places = [torch.randint(size, (PATCHES,)).to(images.device) for size in windows.shape[:3]]
    return windows[tuple(places)].flatten(1)
