"""Moving weights with any optimiser, so that an update that is not finite changes nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from .gradients import Gradients


def trainable(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def skips_on_device(optimizer: Optimizer) -> bool:
    """Fused SGD could too, but leaves its momentum uninitialised if it skips the first step."""
    return isinstance(optimizer, Adam) and all(group["fused"] for group in optimizer.param_groups)


def total_norm(gradients: Gradients, like: Tensor) -> Tensor:
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return torch.zeros_like(like, dtype=torch.float32)
    if torch.compiler.is_compiling():  # These fuse into the kernels that make the gradients.
        return torch.stack([x.float().square().sum() for x in present]).sum().sqrt()
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(present))).float()


def apply_gradients(
    optimizer: Any,
    parameters: Sequence[Tensor],
    gradients: Gradients,
    divisor: Tensor | None,
    skipped: Tensor,
) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None  # It may have been frozen since the last step.
    taken = set()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            # Fused Adam walks both in memory order, and writes to the gradient.
            if gradient.stride() != parameter.stride() or gradient.data_ptr() in taken:
                gradient = torch.empty_like(parameter).copy_(gradient)
            taken.add(gradient.data_ptr())
            parameter.grad = gradient
    if _is_bare_adam(optimizer) and all(map(optimizer.state.get, parameters)):
        _step_adam(optimizer, divisor, skipped)
    elif skips_on_device(optimizer):
        optimizer.found_inf, optimizer.grad_scale = skipped, divisor  # GradScaler's protocol.
        optimizer.step()
    elif not skipped:
        if divisor is not None:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(divisor)
        optimizer.step()


def _is_bare_adam(optimizer: Optimizer) -> bool:
    """Fused, with the usual rule, and no hook or scheduler waiting to hear of its `step`."""
    if type(optimizer) is not Adam:
        return False
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    watched = hooked or "step" in vars(optimizer)
    groups = optimizer.param_groups
    plain = all(g["fused"] and not (g["amsgrad"] or g["maximize"]) for g in groups)
    return plain and not watched


def _step_adam(adam: Optimizer, divisor: Tensor | None, skipped: Tensor) -> None:
    """The kernels that `adam.step` calls. Its Python is a sixth of a small network's step."""
    for group in adam.param_groups:
        moved = [p for p in group["params"] if p.grad is not None]
        if not moved:
            continue
        states = [adam.state[p] for p in moved]
        steps = [state["step"] for state in states]
        torch._foreach_add_(steps, [skipped.logical_not().float()] * len(steps))
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(
            moved,
            [p.grad for p in moved],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
            found_inf=skipped,
        )


class Buffers:
    """A module's buffers, found without walking it at every step. A layer may replace its own."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [layer for layer in module.modules() if layer._buffers]

    def __call__(self) -> list[Tensor]:
        return [x for layer in self._layers for x in layer._buffers.values() if x is not None]


def restore(tensors: Sequence[Tensor], before: Sequence[Tensor], skipped: Tensor) -> None:
    if tensors:
        undo = skipped.bool()
        # A layer that fills or resizes a cache in this step has nothing to go back to.
        for tensor, old in zip(tensors, before, strict=False):
            if (tensor.shape, tensor.dtype) == (old.shape, old.dtype):
                torch.where(undo, old, tensor, out=tensor)
