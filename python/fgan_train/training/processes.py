"""The processes of a data-parallel run. Without `torchrun` there is one, and all this is free."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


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
        everyone = local.new_empty(self.count)
        dist.all_gather(list(everyone.split(1)), local)
        return everyone.logsumexp(0, keepdim=True) - math.log(self.count)

    def largest(self, value: int) -> int:
        """Waits for every rank."""
        if self.count == 1:
            return value
        flag = torch.tensor(value)
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._hosts)
        return int(flag)

    def wait(self) -> None:
        self.largest(0)

    def copy_from_first(self, module: torch.nn.Module) -> None:
        if self.count > 1:
            for tensor in (*module.parameters(), *module.buffers()):
                packed = tensor.detach().contiguous()
                dist.broadcast(packed, 0)
                tensor.detach().copy_(packed)
