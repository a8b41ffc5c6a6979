"""What bench/run.py times: the cells, their inputs, and the floor."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fgan_ops
from fgan_train.experiments.benchmark import EAGER_LOSSES, EagerLoss, widened, with_backward

Step = Callable[[], list[Tensor]]
Route = Callable[..., Any]
# HiFi-GAN's eight critics at batch 16 give about these shares of 8,192 logits.
LIST_SHARES = (0.2, 0.2, 0.205, 0.205, 0.215, 0.25, 0.125, 0.065)
TWO_SIDED = ("sum", "scaled", "weighted", "masked", "labelled", "none", "stats")
ONE_SIDED = ("generator", "other_critic", "module", "activation", "conjugate", "log_ratio")
# Two divergences that are not built in, Le Cam's and the perimeter of the risk set, solved by hand.
FORMULAS = {
    "f:(u-1)^2/(u+1)": EagerLoss(
        lambda v: 4 * torch.sigmoid(-v).square() - 1, lambda v: 4 * v.sigmoid().square() - 1
    ),
    "f:sqrt(1+u^2)-(1+u)/sqrt(2)": EagerLoss(
        lambda v: 0.5**0.5 - torch.sigmoid(2 * v).sqrt(),
        lambda v: 0.5**0.5 - torch.sigmoid(-2 * v).sqrt(),
    ),
}
LOSSES = EAGER_LOSSES | FORMULAS


@dataclass(frozen=True)
class Cell:
    loss: str
    size: int  # logits a side
    call: str = "mean"
    dtype: str = "float32"
    layout: str = "dense"
    saturated: bool = False

    @property
    def is_reduced_loss(self) -> bool:
        return self.call not in ("none", "activation", "conjugate", "log_ratio", "stats")


def every_loss(sizes: Iterable[int], **axis: Any) -> list[Cell]:
    needs_ratio = axis.get("call") in ("other_critic", "log_ratio")
    return [
        Cell(loss, size, **axis)
        for loss in EAGER_LOSSES
        for size in sizes
        if not needs_ratio or fgan_ops.get_divergence(loss).has_log_ratio
    ]


# Each cell differs from the plain critic's loss in one respect.
SUITES = {
    "losses": every_loss((64, 1000, 8192, 32_768, 65_537, 2**20)),
    "sizes": every_loss((1, 7, 262_147, 2**22, 2**24)),
    "calls": [
        cell for call in TWO_SIDED + ONE_SIDED for cell in every_loss((64, 8192, 2**20), call=call)
    ],
    "inputs": [
        *every_loss((1000, 786_433), dtype="float64"),
        *every_loss((1000, 786_433), dtype="bfloat16"),
        *every_loss((1000, 786_433), dtype="float16"),
        *every_loss((1024, 786_432), layout="offset"),
        *every_loss((1024, 786_432), layout="channels_last"),
        *every_loss((1024, 786_432), layout="strided"),
        *every_loss((1024, 12_000), layout="list"),
        *every_loss((65_537,), saturated=True),
    ],
    "targets": [
        Cell(loss, size, call="targets")
        for loss in ("gan", "least_squares")
        for size in (64, 1000, 8192, 65_536, 300_007, 2**20, 2**24)
    ],
    "formulas": [
        Cell(loss, size) for loss in FORMULAS for size in (64, 1000, 8192, 65_537, 2**20, 2**23)
    ],
    "huge": every_loss((2**27,)) + every_loss((2**27,), dtype="bfloat16"),
}


def draw_logits(cell: Cell, size: int, real: bool, device: str) -> Tensor:
    def draw(*shape: int) -> Tensor:
        v = torch.randn(shape, device=device)
        if cell.saturated:  # a critic so sure that e^-|v| and its square are subnormal or zero
            v = (70 + 15 * v) * (1 if real else -1)
        if (cell.loss, cell.call) == ("pearson", "log_ratio"):  # where the ratio is positive
            v = v.abs() - 1
        return v.to(getattr(torch, cell.dtype))

    match cell.layout:
        case "offset":
            return draw(size + 3)[3:]
        case "strided":
            return draw(size, 2)[:, 0]
        case "channels_last":
            return draw(size // 64, 4, 4, 4).contiguous(memory_format=torch.channels_last)
    return draw(16, size // 16) if cell.call == "weighted" else draw(size)


def draw_leaves(cell: Cell, device: str) -> list[Tensor]:
    if cell.layout == "list":
        sizes = [round(cell.size * share / sum(LIST_SHARES)) for share in LIST_SHARES] * 2
    else:
        sizes = [cell.size] * (1 if cell.call in (*ONE_SIDED, "targets") else 2)
    logits = [draw_logits(cell, size, i < len(sizes) // 2, device) for i, size in enumerate(sizes)]
    return [v.detach().requires_grad_(cell.call != "stats") for v in logits]


def forward(route: Route, leaves: list[Tensor]) -> Callable[[], object]:
    return lambda: route(*leaves)


def forward_and_backward(cell: Cell, route: Route, leaves: list[Tensor]) -> Step:
    if cell.call == "stats":
        return lambda: list(route(*leaves))
    if cell.call == "scaled":
        return with_backward(lambda: 0.3 * route(*leaves), leaves)
    if cell.is_reduced_loss:
        return with_backward(lambda: route(*leaves), leaves)
    upstream = [torch.ones_like(widened(leaf)) for leaf in leaves]

    def step() -> list[Tensor]:
        for leaf in leaves:
            leaf.grad = None
        outputs = route(*leaves)
        torch.autograd.backward(outputs, upstream)
        return list(outputs)

    return step


def captured(step: Callable[[], object]) -> Callable[[], object]:
    """The replay of a CUDA graph of the step: its kernels' time, without Python's."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def floor(cell: Cell, leaves: list[Tensor]) -> Callable[[], object]:
    """One autograd node that computes nothing, and the least that moves the same bytes.

    A reduced loss reads its logits twice and writes once: a sum, and a mul into a new tensor. An
    unreduced one is two muls, the second of two tensors.
    """
    scalars = [leaf.new_zeros(()).requires_grad_() for leaf in leaves[:2]]
    nothing = with_backward(
        lambda: scalars[0] + scalars[1] if scalars[1:] else -scalars[0], scalars
    )
    data = [leaf.detach() for leaf in leaves]
    if cell.call == "stats":
        return lambda: [x.sum() for x in data]
    two, others = torch.tensor(2.0), [x.clone() for x in data]
    if cell.is_reduced_loss:
        return lambda: (nothing(), [x.sum() for x in data], [x * two for x in data])
    return lambda: (nothing(), [x * two for x in data], list(map(torch.mul, data, others)))
