"""Shields an estimate from the modes of torch that its caller has set."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def no_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextmanager
def plain_modes() -> Iterator[None]:
    """Full precision and no gradients, but with `enable_grad` working even in inference mode."""
    with torch.inference_mode(False), torch.no_grad(), no_autocast():
        yield
