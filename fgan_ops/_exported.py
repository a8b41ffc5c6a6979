"""The ops that programs exported with 0.1.0 name, so that those files still load."""

from typing import Any

import torch
from torch import Tensor

from ._term import choose, registered
from .divergences import get_divergence

_SPEC = (
    "str divergence, str role, int real_count, bool mean=True, float real_label=1., "
    "float fake_label=0., str critic=''"
)


def _call(
    name: str,
    logits: list[Tensor],
    weights: list[Tensor | None],
    more: tuple[Any, ...],
    divergence: str,
    role: str,
    real_count: int,
    mean: bool = True,
    real_label: float = 1,
    fake_label: float = 0,
    critic: str = "",
) -> Any:
    scale = get_divergence(critic or divergence)
    if scale.name == "alpha" and isinstance(scale.parameter, float) and scale.parameter < 1:
        raise RuntimeError(
            f"this program was exported with fgan-ops 0.1.0, whose logits under {scale} had "
            "another scale; convert them as the changelog says, and export it again"
        )
    term = choose(role, divergence, critic or None, real_label, fake_label)
    return registered(name, term)(*term, logits, weights, [], real_count, mean, *more)


_library = torch.library.Library("fgan_ops", "FRAGMENT")
for _schema, _kernel in {
    f"total(Tensor[] logits, Tensor?[] weights, {_SPEC}) -> Tensor": (
        lambda logits, weights, *spec: _call("total_of", logits, weights, (), *spec)
    ),
    "terms(Tensor[] logits, Tensor?[] weights, Tensor[] upstream, int order, bool narrow, "
    f"{_SPEC}) -> Tensor[]": (
        lambda logits, weights, upstream, order, narrow, *spec: _call(
            "terms_of", logits, weights, (upstream, order, 0, narrow), *spec
        )
    ),
    "stats(Tensor[] logits, str divergence, int real_count) -> Tensor[]": (
        lambda logits, name, real: _call("stats_of", logits, [], (), name, "critic", real)
    ),
}.items():
    _library.impl(_library.define(_schema), _kernel, "CompositeImplicitAutograd")
