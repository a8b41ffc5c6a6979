"""Random streams named by a few integers, so that resuming needs no saved generator state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .devices import CPU


def derive_seed(*key: int | str) -> int:
    """A seed unrelated to that of any other key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


@contextmanager
def seeded(*key: int | str, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's own generators, which dropout draws from too, and put them back after."""
    gpus = [device.index] if device.type == "cuda" else []
    # torch.manual_seed would seed every GPU, and take far longer.
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in generators:
            generator.manual_seed(derive_seed(*key))
        yield


def stratified(count: int, *shape: int, device: torch.device = CPU) -> Tensor:
    """Uniform rows with, in each column, one value in each of `count` equal slices of (0, 1).

    A mean over such a Latin hypercube is unbiased, and less noisy than one over independent rows.
    """
    keys, offsets = torch.rand(2, count, *shape, dtype=torch.float64, device=device)
    return (keys.argsort(0) + offsets) / count
