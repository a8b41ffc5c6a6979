"""Time pairwise_loss beside the plain formula, eager and compiled, and the three bare products.

    python bench/pairwise.py [SUITE ...] [--device cuda] [--json results.json]

Forward plus backward, with the scale and the bias trained too. Values and gradients are compared
first. Peak memory is what torch allocates during one step, less the inputs' gradients.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

import fgan_ops
from fgan_train.experiments.benchmark import peak_bytes, time_interleaved, with_backward
from run import environment


class Cell(NamedTuple):
    rows: int
    columns: int  # where that differs from the rows, each has a bias, and each row a target
    width: int
    dtype: str = "float32"
    has_peers: bool = True  # they need the memory of several matrices


SUITES = {
    "large": [Cell(n, n, d) for n in (4096, 6000) for d in (16, 64, 128, 256, 512)]
    + [Cell(16_384, 16_384, 64)],
    "small": [Cell(n, n, d) for n in (32, 100, 256, 1024) for d in (32, 128, 512)],
    "entities": [Cell(128, 100_000, d) for d in (32, 128, 512)],
    "dtypes": [Cell(3000, 3000, 64, dtype) for dtype in ("float64", "bfloat16")],
    "memory": [Cell(65_536, 65_536, 64, has_peers=False)],
    "gpu": [Cell(32_768, 32_768, d, "bfloat16") for d in (64, 512)],
}


def measure(cell: Cell, device: str, seconds: float) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    dtype = getattr(torch, cell.dtype)
    x, y = (normalize(torch.randn(n, cell.width, device=device)).to(dtype) for n in cell[:2])
    square = cell.rows == cell.columns
    targets = None if square else torch.randint(cell.columns, (cell.rows,), device=device)
    bias = torch.full(() if square else (cell.columns,), -3, device=device, dtype=dtype)
    scale = x.new_tensor(5)
    leaves = [each.requires_grad_() for each in (x, y, scale, bias)]

    def fused() -> Tensor:
        return fgan_ops.pairwise_loss(
            x, y, positives=targets, scale=scale, bias=bias, reduction="sum"
        )

    def plain() -> Tensor:
        # softplus(-v) = softplus(v) - v spares the plain formula a matrix of signs.
        scaled = x * scale
        v = torch.addmm(bias, scaled, y.T)
        if targets is None:
            positive = (scaled * y).sum(dtype=wide) + bias * cell.rows
        else:
            positive = (scaled * y[targets]).sum(dtype=wide) + bias[targets].sum(dtype=wide)
        return softplus(v).sum(dtype=wide) - positive

    wide = torch.promote_types(dtype, torch.float32)
    routes = {"fused": fused}
    if cell.has_peers:
        routes |= {"eager": plain, "compiled": torch.compile(plain, fullgraph=True, dynamic=False)}
    steps: dict[str, Any] = {name: with_backward(route, leaves) for name, route in routes.items()}
    check_values(steps, leaves)
    peaks = {}
    for name, step in steps.items():
        for leaf in leaves:
            leaf.grad = None
        peaks[name] = peak_bytes(step, device) - sum(leaf.nbytes for leaf in leaves)
    if cell.has_peers:
        a, b, scores = x.detach(), y.detach(), x.new_empty(cell[:2])
        steps["products"] = lambda: (torch.mm(a, b.T, out=scores) @ b, scores.T @ a)
    return cell._asdict() | {
        "seconds": time_interleaved(steps, seconds=seconds, device=device),
        "peak": peaks,
    }


def check_values(steps: dict[str, Any], leaves: list[Tensor]) -> None:
    """By norms: each gradient is a long sum that cancels, and the peers round it in their dtype."""
    tolerance = max(1e-4, 4 * torch.finfo(leaves[0].dtype).eps)
    results = {name: step() + [leaf.grad for leaf in leaves] for name, step in steps.items()}
    for name, found in results.items():
        for y, expected in zip(found, results["fused"], strict=True):
            if (y.double() - expected.double()).norm() > tolerance * expected.double().norm():
                raise AssertionError(f"{name} disagrees")


def format_row(row: dict[str, Any]) -> str:
    times, peaks = row["seconds"], row["peak"]
    cells = [f"{row['rows']:,} x {row['columns']:,}", row["width"], row["dtype"]]
    cells += [
        f"{times[name] * 1e3:.3g} ms, {peaks[name] / 1e6:.3g} MB" if name in times else ""
        for name in ("fused", "eager", "compiled")
    ]
    if "eager" in times:
        gain = min(times["eager"], times["compiled"]) / times["fused"]
        cells += [f"{gain:.2f}", f"{times['fused'] / times['products']:.2f}"]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=["large", "small"], help=", ".join(SUITES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.5, help="of timing for each cell")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; expected {', '.join(SUITES)}")
    print(
        "| N x M | D | dtype | fused | eager | compiled | gain | over the products |"
        + "\n|"
        + "---|" * 8
    )
    rows = []
    for cell in (cell for suite in options.suites for cell in SUITES[suite]):
        rows.append(measure(cell, options.device, options.seconds))
        print(format_row(rows[-1]), flush=True)
    if options.json:
        options.json.write_text(
            json.dumps({"environment": environment(options.device), "cells": rows}, indent=1)
        )


if __name__ == "__main__":
    main()
