"""Shields an estimate from the modes of torch that its caller has set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 inside float32 matrix products."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        _exact_products(torch.backends.cuda.matmul),
        _exact_products(torch.backends.mkldnn.matmul),  # type: ignore[attr-defined]
    ):
        yield


@contextmanager
def plain_modes() -> Iterator[None]:
    """Full precision and no gradients, but with `enable_grad` working even in inference mode."""
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        yield


@contextmanager
def _exact_products(backend: Any) -> Iterator[None]:
    before, backend.fp32_precision = backend.fp32_precision, "ieee"
    try:
        yield
    finally:
        backend.fp32_precision = "none"  # Follows torch.backends again, if that is where it was.
        if backend.fp32_precision != before:
            backend.fp32_precision = before
