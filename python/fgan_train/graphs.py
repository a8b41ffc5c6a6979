"""Replays a whole training step as one CUDA graph: small networks are bound by launches."""

from collections.abc import Callable

import torch
from torch import Tensor

Metrics = dict[str, Tensor]
WARM_UP_STEPS = 3


class GraphedStep:
    """Calls `step` eagerly a few times, which allocates the optimisers' state, then captures it.

    `step` must launch the same work on every call, and its inputs must keep their shapes.
    """

    def __init__(self, step: Callable[..., Metrics]) -> None:
        self._step = step
        self._calls = 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor | None) -> Metrics:
        self._calls += 1
        if self._calls <= WARM_UP_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                metrics = self._step(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return metrics
        if self._calls == WARM_UP_STEPS + 1:
            self._inputs = [None if tensor is None else tensor.clone() for tensor in inputs]
            # A loader's pinning thread may call CUDA during the capture.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._metrics = self._step(*self._inputs)
        for captured, tensor in zip(self._inputs, inputs, strict=True):
            if captured is not None and tensor is not None:
                captured.copy_(tensor)
        self._graph.replay()
        return {name: value.clone() for name, value in self._metrics.items()}
