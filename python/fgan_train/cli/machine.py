"""`fgan info` and `fgan bench`: the build and its speed on this machine."""

import fgan_ops

from ..experiments.benchmark import print_quick_table
from .options import Device


def info() -> None:
    """Print the torch version, instruction set and GPU architectures in use."""
    for name, value in fgan_ops.build_info().items():
        print(f"{name}: {value}")


def bench(device: Device = None) -> None:
    """Time the fused losses beside eager torch, in half a minute."""
    print_quick_table(device)
