"""Time the fused losses beside eager torch, torch.compile and torch's own losses.

    python bench/run.py [SUITE ...] [--device cuda] [--threads 1] [--json results.json]

Every cell's values and gradients are checked against its peers' first. All routes of a cell are
then timed in turns, and on a GPU also as replayed CUDA graphs.
Set ATEN_CPU_CAPABILITY=avx2 to hold both sides to AVX2.
"""

import argparse
import hashlib
import json
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import cases
import fgan_ops
import peers
from cases import SUITES, Cell
from fgan_train.experiments.benchmark import check_agreement, time_interleaved
from report import meets_target, summary, variant


def measure(cell: Cell, device: str, seconds: float, compiled: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    leaves = cases.draw_leaves(cell, device)
    routes = peers.routes(cell, leaves[0].detach())
    if compiled:
        routes["compiled"] = torch.compile(routes["eager"], dynamic=False, fullgraph=True)
    steps = {
        name: cases.forward_and_backward(cell, route, leaves) for name, route in routes.items()
    }
    check_agreement(steps, leaves)
    both = time_interleaved(
        {**steps, "floor": cases.floor(cell, leaves)}, seconds=seconds, device=device
    )
    forwards = {name: cases.forward(route, leaves) for name, route in routes.items()}
    forward = time_interleaved(forwards, seconds=seconds / 3, device=device)

    def gain(times: dict[str, float]) -> float:
        return (
            min(times[peer] for peer in ("eager", "compiled", "builtin") if peer in times)
            / times["fused"]
        )

    row = asdict(cell) | {
        "forward": forward,
        "both": both,
        "forward_gain": gain(forward),
        "gain": gain(both),
        "over_floor": both["fused"] / both["floor"],
        "reduced": cell.is_reduced_loss,
    }
    if device == "cuda" and cell.size < 2**27:
        graphs = {name: cases.captured(step) for name, step in steps.items()}
        replayed = time_interleaved(graphs, seconds=seconds / 3, device=device)
        row |= {"replayed": replayed, "replayed_gain": gain(replayed)}
    if cell.size >= 2**27:
        source, target = leaves[0].detach(), torch.empty_like(leaves[0])
        copy = time_interleaved(
            {"copy": lambda: target.copy_(source)}, seconds=seconds, device=device
        )
        # The copy moves one side twice; the loss moves both sides three times.
        row["share_of_copy_bandwidth"] = 3 * copy["copy"] / both["fused"]
    return row


def format_row(row: dict[str, Any]) -> str:
    label = f"{row['loss']} {variant(row)}"
    times = "".join(
        f"{row['both'][name] * 1e6:10.1f}" if name in row["both"] else " " * 10
        for name in ("fused", "eager", "compiled", "builtin", "floor")
    )
    notes = "" if meets_target(row) else "  short"
    if "replayed" in row:
        notes += f"  graph {row['replayed']['fused'] * 1e6:.1f}, gain {row['replayed_gain']:.2f}"
    if "share_of_copy_bandwidth" in row:
        notes += f"  {row['share_of_copy_bandwidth']:.0%} of copy bandwidth"
    return (
        f"{label:<30}{row['size']:>10}{times}{row['gain']:7.2f}{row['over_floor']:7.2f}"
        f"{row['forward']['fused'] * 1e6:10.1f}{row['forward_gain']:7.2f}{notes}"
    )


def environment(device: str) -> dict[str, str]:
    sources = sorted(p for p in (Path(__file__).parent.parent / "csrc").glob("*/*") if p.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return fgan_ops.build_info() | {
        "device": device,
        "machine": platform.machine(),
        "kernel sources": digest[:16],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=["losses"], help=", ".join(SUITES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.6, help="of timing for each cell")
    parser.add_argument("--loss", action="append", help="keep only this loss; may be repeated")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; expected {', '.join(SUITES)}")
    cells = [
        cell
        for suite in options.suites
        for cell in SUITES[suite]
        if cell.loss in (options.loss or cases.LOSSES)
    ]
    if not cells:
        parser.error("those suites have no cell with that loss")
    torch.set_num_threads(options.threads)

    about = environment(options.device)
    print("; ".join(f"{key}: {value}" for key, value in about.items()))
    print("Microseconds, forward plus backward. gain: best peer / fused. /floor: fused / floor.\n")
    names = "".join(
        f"{name:>10}" for name in ("size", "fused", "eager", "compiled", "builtin", "floor")
    )
    print(f"{'':30}{names}{'gain':>7}{'/floor':>7}{'forward':>10}{'gain':>7}")
    rows = []
    for cell in cells:
        rows.append(measure(cell, options.device, options.seconds, not options.no_compile))
        print(format_row(rows[-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps({"environment": about, "cells": rows}, indent=1))

    print("\n" + summary(rows))
    short = sorted((row for row in rows if not meets_target(row)), key=lambda row: row["gain"])
    print(*map(format_row, short), sep="\n")


if __name__ == "__main__":
    main()
