"""Replays whole training steps as CUDA graphs: small networks are bound by launches."""

import gc
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .gradients import Metrics
from .updates import skips_on_device

Inputs = tuple[Tensor | None, ...]
WARM_UP_STEPS = 3


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    metrics: Metrics


class StepGraphs:
    """Runs each kind of step eagerly a few times, which allocates its state, then captures it.

    The graphs share one memory pool: none reads what another has left there.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._constants: list[dict[str, Any]] = []

    def run(
        self,
        step: Callable[..., Metrics],
        variant: Hashable,
        inputs: Inputs,
        optimizers: Collection[Optimizer],
    ) -> Metrics:
        """`step` must launch the same work whenever `variant` and the inputs' shapes are equal."""
        if not all(map(skips_on_device, optimizers)):
            raise ValueError("cuda_graph needs Adam or AdamW with fused=True")
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        # A graph reads its learning rates from memory, but has the other settings built in.
        constants = [{**group, "lr": None, "params": id(group["params"])} for group in groups]
        if constants != self._constants:
            self._start_again(constants, groups[0]["params"][0].device)
        kind = (variant, *(None if tensor is None else tensor.shape for tensor in inputs))
        self._calls[kind] += 1
        if self._calls[kind] <= WARM_UP_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                metrics = step(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return metrics
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        if kind not in self._captured:
            self._captured[kind] = self._capture(step, inputs, groups)
        captured = self._captured[kind]
        for place, tensor in zip(captured.inputs, inputs, strict=True):
            if place is not None and tensor is not None:
                place.copy_(tensor)
        captured.graph.replay()
        return {name: value.clone() for name, value in captured.metrics.items()}

    def _start_again(self, constants: list[dict[str, Any]], device: torch.device) -> None:
        self._constants = constants
        self._rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in constants]
        self._calls: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, _Captured] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def _capture(
        self, step: Callable[..., Metrics], inputs: Inputs, groups: list[dict[str, Any]]
    ) -> _Captured:
        inputs = tuple(None if tensor is None else tensor.clone() for tensor in inputs)
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # Freeing another trainer's graph in the middle would spoil the capture.
        settings = [dict(group) for group in groups]
        try:
            for group, rate in zip(groups, self._rates, strict=True):
                group.update(lr=rate, capturable=True)
            # A loader's pinning thread may call CUDA during the capture.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                return _Captured(graph, inputs, step(*inputs))
        finally:
            for group, before in zip(groups, settings, strict=True):
                group.clear()
                group.update(before)
