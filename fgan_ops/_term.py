"""The term that a call applies to each logit, chosen once, as the first arguments of every op.

They are `names`, "role;divergence;critic's divergence"; `numbers`, the parameters of those two and
the labels of the two sides; and `live`, None or a tensor that replaces the numbers.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ._extension import _C
from .divergences import FAMILIES, Divergence, as_divergence, get_divergence

Term = tuple[str, Sequence[float], Tensor | None]
Named = str | Divergence
_VALID_ANYWHERE = (0.5, 0.5, 1.0, 0.0)


def _name_and_number(loss: Divergence) -> tuple[str, float]:
    if isinstance(loss.parameter, str):
        return f"{loss.name}:{loss.parameter}", 0.0
    return loss.name, 0.0 if loss.parameter is None else loss.parameter


def _resolve(role: str, divergence: Named, critic: Named | None) -> tuple[str, float, float]:
    loss = as_divergence(divergence, "divergence")
    needs_ratio = [("divergence", loss)] if role == "log_ratio" else []
    (name, parameter), (scale, its_parameter) = _name_and_number(loss), ("", 0.0)
    if critic is not None:
        trained = as_divergence(critic, "critic_divergence")
        needs_ratio = [("critic_divergence", trained), ("divergence", loss)]
        scale, its_parameter = _name_and_number(trained)
        if scale == name and its_parameter == parameter:
            scale = ""
    for argument, each in needs_ratio:
        if not each.has_log_ratio:
            raise ValueError(
                f"{argument} '{each.name}' has no log ratio; "
                "use an f-divergence other than total_variation"
            )
    role = loss.default_mode if role == "generator" else role
    return f"{role};{name};{scale}", parameter, its_parameter


_resolve_names = lru_cache(maxsize=256)(_resolve)


def is_constant(x: float) -> bool:
    """False for a number that torch.compile has seen change."""
    if not is_dynamo_compiling():
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(x)


def as_data(x: float, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """A 0-dim tensor. torch.compile keeps a factor symbolic, but makes a fill value a constant."""
    if is_constant(x):
        return torch.full((), x, dtype=dtype, device=device)
    return torch.ones((), dtype=dtype, device=device) * x


def choose(
    role: str,
    divergence: Named,
    critic: Named | None = None,
    real_label: float = 1,
    fake_label: float = 0,
) -> Term:
    """`role` is one of those of reference.term, or "generator" for the default mode."""
    if is_dynamo_compiling():
        names, parameter, its_parameter = _resolve(role, divergence, critic)
        numbers = [parameter, its_parameter, real_label * 1.0, fake_label * 1.0]
        if all([is_constant(x) for x in numbers]):
            return names, numbers, None
        live = torch.stack([as_data(x, torch.float64, "cpu") for x in numbers])
        return names, _VALID_ANYWHERE, live
    hashable = type(divergence) is str and (critic is None or type(critic) is str)
    names, parameter, its_parameter = (_resolve_names if hashable else _resolve)(
        role, divergence, critic
    )
    return names, (parameter, its_parameter, real_label, fake_label), None


def unpack(term: Term) -> tuple[str, Divergence, Divergence | None, list[float]]:
    """The role, the two losses and the two labels."""
    names, numbers, live = term
    role, *losses = names.split(";")
    numbers = numbers if live is None else live.tolist()
    loss, critic = (
        get_divergence(f"{name}:{parameter}" if name in FAMILIES else name) if name else None
        for name, parameter in zip(losses, numbers, strict=False)
    )
    assert loss is not None
    return role, loss, critic, list(numbers[2:])


def op(name: str, term: Term, tensors: Sequence[Any]) -> Any:
    """An op by its quickest route, unless a tracer or a subclass has to see the call."""
    if is_dynamo_compiling() or has_torch_function(tensors) or term[2] is not None:
        return registered(name, term)
    return getattr(_C, name)


def registered(name: str, term: Term) -> Any:
    overloads = getattr(torch.ops.fgan_ops, name)
    return overloads.default if term[2] is None else overloads.live
