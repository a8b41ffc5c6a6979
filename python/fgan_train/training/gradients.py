"""Taking gradients, eagerly or as one compiled graph."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Metrics = dict[str, Tensor]
Gradients = list[Tensor | None]
COMPILATIONS = 64  # torch's own limit of 8 would be shared by all the trainers of a process.


def gradients(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    slopes: Sequence[Tensor | None] | None = None,
    *,
    again: bool = False,
) -> list[Any]:
    """None for an input that plays no part. `again` keeps the graph for another pass."""
    pairs = zip(outputs, slopes or [None] * len(outputs), strict=False)
    live = [(output, slope) for output, slope in pairs if output.requires_grad]
    if not (inputs and live):
        return [None] * len(inputs)
    ends, given = zip(*live, strict=True)
    # A layer may keep a tensor of the graph, as spectral_norm does. Tracing must not free that.
    again = again or torch.compiler.is_compiling()
    return list(torch.autograd.grad(ends, inputs, given, retain_graph=again, allow_unused=True))


class Compiled:
    """`function` as one graph, backward passes included.

    A part that is compiled alone can be differentiated only once, so it is all or nothing.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._eager = function
        options: Any = {"size_asserts": False}  # They are a tenth of a small network's step.
        self._call = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        self._tracing = torch._dynamo.config.patch(
            trace_autograd_ops=True, recompile_limit=COMPILATIONS
        )

    def __call__(self, *arguments: Any) -> Any:
        dynamo = torch._dynamo
        try:
            with self._tracing:
                return self._call(*arguments)
        except (dynamo.exc.TorchDynamoException, dynamo.exc.FailOnRecompileLimitHit) as error:
            self._call, cause = self._eager, str(error).partition("\n")[0]
        result = self._eager(*arguments)  # A mistake in a network is raised here, plainly.
        warnings.warn(f"the step is not compiled: {cause}", RuntimeWarning, stacklevel=2)
        return result
