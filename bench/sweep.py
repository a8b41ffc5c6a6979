"""The worst float32 error of every loss's values and first derivatives, and where it occurs.

    python bench/sweep.py [--device cuda] [--loss NAME] [--json worst.json]

The closed forms are swept over all 2^32 inputs, and the other three over 2^26 spread evenly
through the bit patterns. The yardstick is the float64 kernel, which the tests hold to mpmath and
which shares no polynomial with float32; each worst input is then judged again by the independent
float64 formulas, and that is the error printed.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fgan_ops
from fgan_ops import reference
from fgan_ops._term import choose

INEXACT = ["jeffrey", *(f"weighted_js:{w}" for w in (0.1, 0.3, 0.5, 0.9))]
INEXACT += [f"alpha:{k}" for k in (-1, 0.5, 1.5, 3)]
CLOSED = [name for name in fgan_ops.DIVERGENCES if name not in INEXACT]
FLOAT = torch.finfo(torch.float32)
CEILING = 2.0**128  # infinity counts as one step past the largest number


def kernel(v: Tensor, name: str, role: str, order: int) -> Tensor:
    term = choose(role, name)
    return torch.ops.fgan_ops.terms_of(*term, [v], [], [], 0, False, [], order, 0, False)[0]


def errors(found: Tensor, exact: Tensor, slope_term: Tensor | None) -> Tensor:
    """In ULP, or with `slope_term` = v y' in units of eps (|y| + |v y'|)."""
    exact = exact.clamp(-CEILING, CEILING)
    size = exact.abs()
    if slope_term is None:
        unit = (size.view(torch.int64) & 0x7FF0_0000_0000_0000).view(torch.float64)
    else:
        unit = size + slope_term.nan_to_num(0).abs()
    gap = (found.double().clamp(-CEILING, CEILING) - exact).abs()
    gap = torch.where(found == 0, (size - FLOAT.tiny).clamp(min=0), gap)
    return (gap / (unit.clamp(min=FLOAT.tiny) * FLOAT.eps)).nan_to_num(torch.inf)


@torch.compile(dynamic=False)
def largest_error(found: Tensor, exact: Tensor, slope_term: Tensor | None) -> Tensor:
    return errors(found, exact, slope_term).max()


def sweep(name: str, device: str) -> list[dict[str, Any]]:
    step, chunk = (1 if name in CLOSED else 61), 2**23 if device == "cuda" else 2**16
    offsets = torch.arange(chunk, dtype=torch.int32, device=device) * step
    worst = {(role, order): (-1.0, 0.0) for role in ("activation", "conjugate") for order in (0, 1)}
    infinity = 0x7F80_0000
    for start in range(0, infinity, chunk * step):
        positive = (offsets + start).clamp(0, infinity - 1).view(torch.float32)
        for v in (positive, -positive):
            wide = v.double()
            for (role, order), (record, _) in worst.items():
                slope_term = None if step == 1 else wide * kernel(wide, name, role, order + 1)
                results = kernel(v, name, role, order), kernel(wide, name, role, order), slope_term
                if (error := largest_error(*results).item()) > record:
                    worst[role, order] = error, v[errors(*results).argmax()].item()

    divergence = fgan_ops.get_divergence(name)
    a, b, *_ = reference.formulas(divergence.name, divergence.parameter)
    rows = []
    for (role, order), (_, logit) in worst.items():
        v = torch.tensor([logit])
        exact, slope = (
            reference.derivative(a if role == "activation" else b, v.double(), k)
            for k in (order, order + 1)
        )
        found = kernel(v.to(device), name, role, order).cpu()
        error = errors(found, exact, None if step == 1 else v * slope).item()
        rows.append({"loss": name, "role": role, "order": order, "error": error, "logit": logit})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--loss", action="append", choices=CLOSED + INEXACT)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    print("| loss | a | a' | b | b' |\n|---|---|---|---|---|")
    everything = []
    for name in options.loss or CLOSED + INEXACT:
        rows = sweep(name, options.device)
        cells = [
            f"{row['error']:.2f} at {row['logit']:.9g}" if row["error"] else "exact" for row in rows
        ]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        everything += rows
        if options.json:
            options.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
