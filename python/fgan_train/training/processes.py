"""The processes of a data-parallel run. Without `torchrun` there is one, and all this is free."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .gradients import Gradients


class Ranks:
    """Joins the process group that `torchrun` describes, unless the caller already has."""

    def __init__(self, device: torch.device) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        # Flags travel between the hosts, so that agreeing on one never waits for a GPU.
        self._hosts: Any = dist.new_group(backend="gloo") if self.count > 1 else None

    def mean(self, value: Tensor) -> Tensor:
        if self.count == 1:
            return value
        total = value.detach().clone()
        dist.all_reduce(total)
        return total / self.count

    def log_mean_exp(self, values: Tensor) -> Tensor:
        """Over all elements on all ranks."""
        local = values.flatten().logsumexp(0, keepdim=True) - math.log(values.numel())
        if self.count == 1:
            return local
        return self._gather(local).logsumexp(0, keepdim=True) - math.log(self.count)

    def largest(self, value: int) -> int:
        """Waits for every rank."""
        if self.count == 1:
            return value
        flag = torch.tensor(value)
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._hosts)
        return int(flag)

    def wait(self) -> None:
        self.largest(0)

    def agree_on_rows(self, count: int) -> None:
        """Before `join`, and outside any compiled graph: batches may differ in length."""
        self._rows = self.largest(count)

    def join(self, rows: Tensor) -> Tensor:
        """Every rank's rows in turn, with NaN for those that a shorter batch lacks."""
        if self.count == 1:
            return rows
        padded = torch.nn.functional.pad(rows, (0, 0, 0, self._rows - len(rows)), value=math.nan)
        return self._gather(padded.contiguous())

    def mean_gradients(self, parameters: list[Tensor], gradients: Gradients) -> Gradients:
        """In one message. A parameter that this rank did not use may have been used by another."""
        if self.count == 1 or not parameters:
            return gradients
        pairs = zip(parameters, gradients, strict=True)
        filled = [torch.zeros_like(p) if gradient is None else gradient for p, gradient in pairs]
        means = self.mean(torch.cat([x.flatten() for x in filled])).split(
            [x.numel() for x in filled]
        )
        return [mean.view_as(x).to(x.dtype) for mean, x in zip(means, filled, strict=True)]

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        if self.count == 1:
            return
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor.detach() for tensor in tensors if tensor.dtype == dtype]
            packed = torch.cat([tensor.flatten() for tensor in alike])
            dist.broadcast(packed, 0)
            for tensor, part in zip(alike, packed.split([x.numel() for x in alike]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def _gather(self, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(self.count)]
        dist.all_gather(parts, rows)
        return torch.cat(parts)
