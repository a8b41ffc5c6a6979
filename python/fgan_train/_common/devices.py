"""Choosing a device that works, and sending tensors to it without waiting."""

import os
import warnings

import torch
from torch import Tensor

import fgan_ops


def default_device() -> torch.device:
    """This process's GPU if the losses run on it, else the CPU."""
    if torch.cuda.is_available():
        try:
            return resolve_device("cuda")
        except ValueError as error:
            warnings.warn(f"using the CPU: {error}", RuntimeWarning, stacklevel=2)
    return torch.device("cpu")


def resolve_device(device: str | torch.device | None) -> torch.device:
    """A plain "cuda" is the GPU that torchrun gave this process, or else the current one."""
    if device is None:
        return default_device()
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"unknown device {device!r}; use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise ValueError(f"training runs on cpu and cuda devices, not on {device}")
    try:
        if device.index is None:
            rank = os.environ.get("LOCAL_RANK")
            device = torch.device("cuda", int(rank) if rank else torch.cuda.current_device())
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"no device {device}: torch sees {torch.cuda.device_count()} GPUs")
        _run_a_loss(device)
    except (RuntimeError, AssertionError) as error:  # A CPU build of torch asserts.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"the losses do not run on {device}; see `fgan info` ({cause})") from error
    return device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all the GPU's work, as would a CPU index."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _run_a_loss(device: torch.device) -> None:
    """One trial finds an old driver, a CPU-only build, and a build for other GPUs alike."""
    fgan_ops.conjugate(torch.zeros((), device=device)).item()
