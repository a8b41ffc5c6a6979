"""Random streams named by a few integers, so that resuming needs no saved generator state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


def derive_seed(*key: int | str) -> int:
    """A seed unrelated to that of any other key."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


@contextmanager
def seeded(*key: int | str, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's own generators, which dropout draws from too, and put them back after."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(derive_seed(*key))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
