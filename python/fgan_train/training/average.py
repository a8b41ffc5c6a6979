"""The moving average of a generator, which gives better samples than any one step's."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from .updates import Buffers, restore

SETTLING_ITERATIONS = 200


class Average:
    """`module` follows `live`, over a window that grows so that the random start is forgotten."""

    def __init__(self, live: nn.Module, decay: float, device: torch.device) -> None:
        self.module, self.decay = _copy(live).eval().requires_grad_(False), decay
        self.steps = torch.zeros((), device=device)
        self._live: list[Any] = list(live.parameters())
        self._live_buffers = Buffers(live)
        self._norms = list(_spectral_norms(self.module))
        self._vectors = [vector for norm in self._norms for vector in norm.vectors]
        self._parameters: list[Any] = list(self.module.parameters())
        self._buffers = Buffers(self.module)
        self._all_float32 = all(mean.dtype == torch.float32 for mean in self._parameters)
        # In half precision a thousandth of a small difference rounds to nothing.
        self._wide = {
            id(tensor): tensor.float()
            for tensor in (*self._parameters, *self._buffers())
            if tensor.is_floating_point() and tensor.element_size() < 4
        }

    def update(self, skipped: Tensor) -> None:
        taken = skipped.logical_not()
        window = (self.steps.add_(taken) + 8).div_(9).clamp_(1, 1 / (1 - self.decay))
        weight = taken / window
        if not self._all_float32:
            for mean, tensor in zip(self._parameters, self._live, strict=True):
                self._follow(mean, tensor, weight)
        elif self._live:
            torch._foreach_lerp_(self._parameters, self._live, [weight] * len(self._live))
        for mean, tensor in zip(self._buffers(), self._live_buffers(), strict=True):
            if not mean.is_floating_point():
                mean.copy_(tensor)
            elif not any(mean is vector for vector in self._vectors):
                self._follow(mean, tensor, weight)
                # A buffer may hold infinities, as an attention mask does, which lerp makes NaN.
                torch.where(mean.isnan(), tensor, mean, out=mean)
        # The mean of singular vectors is not the mean weight's: it needs its own power iteration.
        before = [vector.clone() for vector in self._vectors]
        for norm in self._norms:
            norm.iterate()
        restore(self._vectors, before, skipped)

    def _follow(self, mean: Tensor, tensor: Tensor, weight: Tensor) -> None:
        wide = self._wide.get(id(mean), mean)
        mean.copy_(wide.lerp_(tensor.to(wide.dtype), weight.to(wide.dtype)))

    def state_dict(self) -> dict[str, Any]:
        return {
            "averaged": self.module.state_dict(),
            "averaged_steps": self.steps,
            "averaged_in_float32": list(self._wide.values()),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["averaged"])
        self.steps.copy_(state["averaged_steps"])
        narrow = [x for x in (*self._parameters, *self._buffers()) if id(x) in self._wide]
        for tensor, wide in zip(narrow, state.get("averaged_in_float32") or narrow, strict=False):
            self._wide[id(tensor)].copy_(wide)
        if "averaged_in_float32" not in state:  # Such a checkpoint has averaged its vectors.
            for norm in self._norms * SETTLING_ITERATIONS:
                norm.iterate()


class _PowerIteration(NamedTuple):
    iterate: Callable[[], object]
    vectors: list[Tensor]


def _spectral_norms(module: nn.Module) -> Iterator[_PowerIteration]:
    """torch has two kinds, a hook and a parametrisation. Neither iterates in evaluation mode."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                vectors = [getattr(layer, f"{hook.name}_{side}") for side in "uv"]
                yield _PowerIteration(partial(hook.compute_weight, layer, True), vectors)
        if isinstance(layer, ParametrizationList):
            parts = [part for part in layer if isinstance(part, _SpectralNorm)]
            if vectors := [vector for part in parts for vector in part.buffers()]:
                yield _PowerIteration(partial(_compute_as_in_training, layer), vectors)


def _compute_as_in_training(weight: ParametrizationList) -> None:
    weight.train()()
    weight.eval()


def _copy(module: nn.Module) -> nn.Module:
    """`weight_norm` keeps a computed weight as an attribute, which `deepcopy` refuses."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(module, computed)
