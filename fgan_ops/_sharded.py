"""The ops on DTensors. Each rank runs the kernels on its shard, and only scalars are exchanged."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from ._plain import Arguments
from ._term import registered


class _Shard:
    """This rank's part of one tensor of logits, and of its weight and label."""

    def __init__(self, call: Arguments, index: int, mesh: Any) -> None:
        v = call.logits[index]
        given = v.placements if isinstance(v, DTensor) else [Replicate()] * mesh.ndim
        # A loss is not linear, so partial logits are added up first.
        self.placements = [each if each.is_shard() else Replicate() for each in given]
        self.mesh, self.shape = mesh, v.shape
        self.is_real = index < call.real_count
        self.call = call._replace(
            logits=[self._local(v)],
            weights=[self._local(x) for x in call.weights[index : index + 1]],
            labels=[self._local(x) for x in call.labels[index : index + 1]],
            real_count=int(self.is_real),
        )
        self.size, self.whole_size = self.call.logits[0].numel(), v.numel()

    def _local(self, x: Any) -> Any:
        """A plain tensor counts as replicated."""
        if x is None:
            return None
        if not isinstance(x, DTensor):
            if x.dim() == 0 and not x.requires_grad:
                return x
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        return x.expand(self.shape).redistribute(self.mesh, self.placements).to_local()

    def share(self, result: Tensor) -> Tensor:
        """This rank's share of the whole tensor's result."""
        return result * (self.size / self.whole_size) if self.call.mean and self.size else result

    def reduce(self, name: str) -> Any:
        # An empty shard adds nothing, where its mean would be NaN.
        mean = self.call.mean and (self.size > 0 or self.whole_size == 0)
        return registered(name, self.call.term)(*self.call._replace(mean=mean)[:8])

    def summed(self, share: Tensor) -> Tensor:
        parts = [Partial() if each.is_shard() else each for each in self.placements]
        whole = DTensor.from_local(share, self.mesh, parts)
        return whole.redistribute(self.mesh, [Replicate()] * self.mesh.ndim)

    def terms(self) -> Tensor:
        (local,) = registered("terms_of", self.call.term)(*self.call)
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(
            local.contiguous(), self.mesh, self.placements, shape=self.shape, stride=stride
        )

    def stats(self) -> Tensor:
        """The objective, and the accuracy and mean logit of this tensor's side."""
        fields = self.reduce("stats_of")
        own = fields[1::2] if self.is_real else fields[2::2]
        return self.summed(self.share(torch.stack([fields[0], *own])))


def run(name: str, *given: Any) -> Any:
    call = Arguments(*given)
    tensors = [*call.logits, *call.weights, *call.labels]
    mesh = next(x.device_mesh for x in tensors if isinstance(x, DTensor))
    shards = [_Shard(call, i, mesh) for i in range(len(call.logits))]
    if name == "terms_of":
        return [shard.terms() for shard in shards]
    if name == "total_of":
        totals = [shard.summed(shard.share(shard.reduce(name))) for shard in shards]
        return sum(totals[1:], totals[0])
    rows = [shard.stats() for shard in shards]
    real, fake = (
        torch.stack(side).mean(0) if side else rows[0] * math.nan
        for side in (rows[: call.real_count], rows[call.real_count :])
    )
    return [torch.stack(rows).sum(0)[0], real[1], fake[1], real[2], fake[2]]
